"""The machine code that ptxas makes of attention, with the image's Triton."""

import re
import subprocess

import pytest
import torch
import triton

from prong.kernels.attention import Partials, _attend, attend
from prong.kernels.launch import capability

pytestmark = [pytest.mark.gpu, pytest.mark.virtual]

# For heads of 128, by target: the instructions of an unmasked loop over contiguous keys, and the
# factor by which paging may lengthen it.
UNPAGED = {80: (708, 1.1), 86: (714, 1.1), 89: (714, 1.1), 90: (369, 1.1), 120: (724, 1.15)}


def disassembled(head_dim, folder):
    """The instructions of the plain bfloat16 kernel, and the bytes of its stack."""
    out, qkv, cache = (
        torch.empty(1, heads, head_dim, dtype=torch.bfloat16, device="meta") for heads in (1, 3, 1)
    )
    table = torch.empty(1, 64, dtype=torch.int32, device="meta")
    attend(out, qkv, cache, cache, table, table, Partials(out.float(), out.float()), 0, 512)

    def is_wanted(kernel):
        constants = {kernel.src.fn.arg_names[at]: v for (at,), v in kernel.src.constants.items()}
        return (
            kernel.src.signature["keys"] == "*bf16"
            and constants["HEAD_DIM"] == head_dim
            and {"sinks", "cap"} <= constants.keys()
        )

    kernels = _attend.device_caches[torch.cuda.current_device()][0].values()
    cubin = folder / "attend.cubin"
    cubin.write_bytes(next(filter(is_wanted, kernels)).asm["cubin"])
    text = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin], text=True
    )
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", text), int(re.search(r"STACK:(\d+)", text)[1])


def tile_loops(code):
    """The innermost loops that multiply: over unmasked, masked and forked tiles of keys."""
    jumps = [(re.search(r"BRA.*0x([0-9a-f]+)", line), end) for end, line in enumerate(code)]
    spans = [(int(jump[1], 16) // 16, end) for jump, end in jumps if jump]
    loops = [(start, end) for start, end in spans if "MMA" in "".join(code[start:end])]
    return [
        code[start : end + 1]
        for start, end in loops
        if not any(start <= other < other_end < end for other, other_end in loops)
    ]


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_no_loop_over_tiles_spills_or_waits_for_each_product(head_dim, tmp_path):
    code, stack = disassembled(head_dim, tmp_path)
    loops = ["\n".join(loop) for loop in tile_loops(code)]
    assert len(loops) == 3 and stack <= 96
    for loop in loops:
        assert not re.search(r"\b(LDL|STL)\b", loop)
        # One wait for each of the two dots; serialised, every wgmma would have its own.
        assert loop.count("WARPGROUP.DEPBAR") <= 2


def test_paging_adds_little_to_the_unmasked_loop(tmp_path):
    unpaged, factor = UNPAGED[capability()]
    assert len(tile_loops(disassembled(128, tmp_path)[0])[0]) <= factor * unpaged
