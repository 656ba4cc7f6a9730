"""Counts of the kernels' work on the virtual GPU, for this tree or for any commit."""
