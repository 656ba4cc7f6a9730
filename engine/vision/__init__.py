"""Images to features, by transformers' processors and vision towers."""
