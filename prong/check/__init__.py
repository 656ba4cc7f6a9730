"""`prong check`, which tries the bit-exact promise."""
