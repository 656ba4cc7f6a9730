"""A search over products of the limits, for a call that hurts the others."""

# What benchmarks.host_only logs when a step holds a second sequence, and the one before did not.
SHARED_STEP = "Steps are now shared"
