"""The GPU that the tests have, if any."""

import os
from contextlib import contextmanager

import pytest
import torch
import triton

from tests.virtual_gpu import is_virtual

HAS_GPU = torch.cuda.is_available()
VIRTUAL = is_virtual()
# A card takes real models' sizes. The virtual GPU takes narrow ones that reach the same code.
ON_CARD = HAS_GPU and not VIRTUAL
# To find whether graphs are the cause of a failure.
EAGER = os.environ.get("ENFORCE_EAGER") == "true"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def slow(*values):
    """A case that a GPU runs only with --everything."""
    return pytest.param(*values, marks=pytest.mark.slow)


def large(*values):
    """A case that the twins run, and of GPUs only a card."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.card])


@contextmanager
def launches():
    """The set of compiled kernels that are launched or captured meanwhile, as (name, handle)."""
    seen = set()

    def note(metadata):
        described = metadata.get()
        seen.add((described["name"], described["function"]))

    triton.knobs.runtime.launch_enter_hook.add(note)
    try:
        yield seen
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(note)


@contextmanager
def memory_left(size):
    """Lets torch take only `size` more bytes of the GPU's memory."""
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
