"""What the forward pass and sampling both need of the device."""
