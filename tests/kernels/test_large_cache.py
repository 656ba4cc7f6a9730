import numpy as np
import torch

from prong.kernels.attention import Partials, attend
from prong.kernels.attention_items import plan_items
from prong.kernels.rotary import rotate_and_cache
from prong.kernels.tables import TOKEN, pack


def test_slots_past_element_two_to_the_31(gpu):
    """On the virtual GPU, the untouched gigabytes take no memory."""
    options = {"dtype": torch.float16, "device": gpu}
    head_dim, count = 64, 3
    slots = 2**31 // head_dim + np.array([40, 7, 19])
    keys, values = (torch.empty(slots.max() + 1, 1, head_dim, **options) for _ in range(2))
    qkv = torch.randn(count, 3, head_dim, generator=torch.Generator().manual_seed(0)).to(**options)
    unturned = torch.tensor([1.0, 0.0]).repeat_interleave(head_dim // 2).repeat(count, 1)

    tokens = np.zeros(count, TOKEN)
    tokens["position"], tokens["slot"] = range(count), slots
    items = plan_items(tokens, np.array([count]), np.array([0]), 1, 64, 1)
    table = torch.from_numpy(pack(tokens, items, [])).to(gpu)
    slot_table = torch.tensor(slots[None], device=gpu).int()
    partials = Partials(*(torch.empty(1, 1, n, device=gpu) for n in (head_dim, 2)))
    out = torch.empty(count, 1, head_dim, **options)
    rotate_and_cache(qkv, keys, values, unturned.to(gpu), None, None, table, 1e-5)
    attend(out, qkv, keys, values, slot_table, table, partials, 0, 64)

    assert torch.equal(values[slots, 0], qkv[:, 2])
    exact = torch.nn.functional.scaled_dot_product_attention(
        *qkv.double().unbind(1), is_causal=True
    )
    torch.testing.assert_close(out[:, 0].double(), exact, atol=5e-3, rtol=0)
