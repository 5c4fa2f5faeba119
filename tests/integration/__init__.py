"""Whole programs: Flax, the examples, exports and random combinations."""
