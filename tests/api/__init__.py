"""The public functions' arguments, errors, limits and helpers."""
