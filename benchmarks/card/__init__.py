"""One command that gets everything from a card, in stages that resume: see docs/benchmarks.md."""
