"""LoRA adapters: their files, and their place on the device."""
