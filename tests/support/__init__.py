"""References, inputs and helpers that the tests share."""
