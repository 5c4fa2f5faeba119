"""The CUDA back end: each FFI target's operands, attributes, results and scratch."""
