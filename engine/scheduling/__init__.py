"""Which tokens run in a step, and where their keys and values live."""
