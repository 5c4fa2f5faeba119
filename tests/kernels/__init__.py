"""Each implementation's numbers against the reference."""
