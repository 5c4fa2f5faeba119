"""Attention to one key that all queries see, as in conditioning on a single embedding.

The output is that key's value, so there is no GEMM for a kernel to run, and XLA fuses the rest with
what is around it.
"""

import jax
import jax.numpy as jnp

from jax_fmha._problem import Inputs, Options, working_dtype


def applies(inputs: Inputs, options: Options) -> bool:
    has_other_inputs = len(jax.tree.leaves(inputs._replace(packed=None))) > 3
    if has_other_inputs or inputs.keys != 1 or inputs.has_8_bit_keys:
        return False
    if options.mask_mod is not None or options.has_max_logit or options.has_low_parts:
        return False
    if options.reproducible:
        return False  # The same sequence must get the same bits when it is padded.
    is_seen = options.right is None or options.first_query_position + options.right >= 0
    return is_seen and options.left is None and options.score_mod.is_identity


def attention(inputs: Inputs, options: Options) -> tuple[jax.Array, jax.Array]:
    dtype = working_dtype(inputs.query.dtype)
    key, value = (each[..., None, :].astype(dtype) for each in (inputs.key, inputs.value))
    logits = (inputs.query.astype(dtype) * key).sum(-1) * options.scale
    # P is 1, but a logit that is not finite must show in the output and the gradients.
    out = value * jnp.exp(0 * logits)[..., None]
    lse = jnp.broadcast_to(logits, out.shape[:-1])
    return out.astype(options.out_dtype), lse.astype(jnp.float32)
