"""From hidden states to tokens, on the device."""
