"""Allocates weights in the kernels' formats, and fills them from a checkpoint's."""
