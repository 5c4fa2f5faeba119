"""The operations: their result types and derivatives, over the kernels and plain JAX."""
