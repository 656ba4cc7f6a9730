"""What a model is, read from its config files with neither torch nor transformers."""
