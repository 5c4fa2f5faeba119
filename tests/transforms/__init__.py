"""Differentiation, vmap, meshes, and what XLA compiles."""
