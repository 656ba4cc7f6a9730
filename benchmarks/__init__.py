"""Timings of Prong and its peers: see docs/benchmarks.md."""
