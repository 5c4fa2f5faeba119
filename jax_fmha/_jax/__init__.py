"""What makes an operation a JAX primitive: lowering, vmap, meshes and derivative rules."""
