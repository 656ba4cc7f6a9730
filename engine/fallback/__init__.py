"""Runs transformers' own code for a model that the decoder does not know, on the paged cache."""
