"""The parts of which the decoder's layers are built."""
