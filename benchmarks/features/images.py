"""Chats about photos, on a Qwen3-VL whose text model has the shape."""

import base64
import io
import random
import string
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from PIL import Image

from benchmarks.features.feature import Feature, Setup
from benchmarks.workloads import WORKLOADS, Job, Workload

# A token stands for a square of this side.
_SQUARE = 32
_MOST_PHOTOS = 2


@dataclass(frozen=True)
class _PhotoChats(Workload):
    """Its prompts' tokens are a question's, which follows the photos."""

    # In squares, so that neither system resizes it.
    photo: tuple[int, int] = (40, 30)
    # All its jobs show one photo, in place of one and two fresh ones by turns.
    is_repeated: bool = False

    def inputs(self, attempt: str) -> list[Job]:
        rng, jobs = random.Random(attempt), super().inputs(attempt)
        repeated = [_photo(self.photo, rng)] if self.is_repeated else []
        for index, job in enumerate(jobs):
            urls = repeated or [_photo(self.photo, rng) for _ in range(1 + index % _MOST_PHOTOS)]
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            # The tokenizer has a token for each word of three letters.
            words = ("".join(rng.choices(string.ascii_lowercase, k=3)) for _ in job.pop("prompt"))
            question = {"type": "text", "text": " ".join(words)}
            job["messages"] = [{"role": "user", "content": [*parts, question]}]
        return jobs

    def varied(self, seed: int, scale: float) -> Self:
        width, height = (max(2, round(side * scale**0.5)) for side in self.photo)
        return replace(super().varied(seed, scale), photo=(width, height))


def _photo(squares: tuple[int, int], rng: random.Random) -> str:
    """A JPEG's data URL. It is blurred noise, whose file is about as large as a photo's."""
    size = width, height = 4 * squares[0], 4 * squares[1]
    noise, file = Image.frombytes("RGB", size, rng.randbytes(3 * width * height)), io.BytesIO()
    noise.resize((_SQUARE * squares[0], _SQUARE * squares[1])).save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


_FRESH = _PhotoChats(48, 16, (20, 100), (100, 400), WORKLOADS["chat"].sampling, stream=True)
_WORKLOADS = {"photos": _FRESH, "same_photo": replace(_FRESH, is_repeated=True)}


class Images(Feature):
    name = "images"

    def absent(self, system: str) -> str:
        is_plain_qwen3 = (self.shape.family, self.shape.bits) == ("qwen3", 16)
        return "" if is_plain_qwen3 else "only a dense Qwen3 in bfloat16 has a vision model"

    def write(self, folder: Path) -> None:
        from benchmarks.synthetic_vision import write_vision_model

        write_vision_model(self.shape, folder)

    def prong(self) -> list[Setup]:
        return [Setup(self.folder, {"speculation": False}, _WORKLOADS)]

    def vllm(self) -> Setup:
        # It would otherwise keep memory for a video.
        settings = {"limit_mm_per_prompt": {"image": _MOST_PHOTOS, "video": 0}}
        return Setup(self.folder, settings, _WORKLOADS)
