"""Copies that use their host memory again still deliver what each was given."""

import random

import numpy as np
import torch

from prong.engine.device.transfer import Fence, Mirror, Uploader


def test_uploads_far_ahead_of_the_device_each_arrive(device):
    rng, target = random.Random(0), torch.zeros(70_001, dtype=torch.int32, device=device)
    sizes = [rng.choice([1, 17, 300, 301, 5000, 65_536, 70_001]) for _ in range(40)]
    upload, arrived = Uploader(target), []
    for at, size in enumerate(sizes):
        upload(np.arange(size, dtype=np.int32) + at)
        arrived.append(target[:size].clone())
    for at, (size, found) in enumerate(zip(sizes, arrived, strict=True)):
        assert np.array_equal(found.cpu().numpy(), np.arange(size) + at)


def test_a_mirror_downloads_any_number_of_rows(device):
    source = torch.zeros(1001, 3, dtype=torch.int32, device=device)
    mirror = Mirror(source)
    for rows in (5, 700, 16, 1001, 17):
        source.copy_(torch.arange(3003).view(-1, 3) + rows)
        found = mirror.download(rows)
        Fence(source.device).wait()
        assert np.array_equal(found, np.arange(3 * rows).reshape(-1, 3) + rows)
