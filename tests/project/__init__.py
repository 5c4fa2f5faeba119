"""The repository's own structure, docs and benchmarks."""
