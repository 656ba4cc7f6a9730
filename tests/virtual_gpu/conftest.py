import pytest
import torch
import triton

from tests.virtual_gpu import ptx


@pytest.fixture
def next_fault(capfd):
    """Waits for the device, which must fail, and returns what it printed."""

    def wait():
        with pytest.raises(RuntimeError, match="launch failure"):
            torch.cuda.synchronize()
        return capfd.readouterr().err

    return wait


@pytest.fixture
def edited(monkeypatch):
    """A copy of a kernel whose PTX has one text replaced: for faults that Triton never compiles."""
    parse = ptx.parse

    def edit(kernel, old, new):
        def parse_edited(text):
            assert old in text
            return parse(text.replace(old, new))

        monkeypatch.setattr(ptx, "parse", parse_edited)
        return triton.jit(kernel.fn)

    return edit
