"""Makes the arguments that depend on tokens' positions."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Integers
from jax_fmha._xla.offsets import sequence_of


def alibi_slopes(num_heads: int) -> jax.Array:
    """The slopes of ALiBi (Press et al., 2022) for any number of heads: `float32[num_heads]`."""
    if not arguments.is_integer(num_heads):
        given = arguments.describe(num_heads)
        raise TypeError(f"num_heads must be an int, and static under jit, but is {given}")
    if num_heads < 1:
        raise ValueError(f"num_heads must be at least 1, but is {num_heads}")
    power = 1 << int(num_heads).bit_length() - 1
    head = np.arange(num_heads)
    exponents = np.where(head < power, 8 * (head + 1), 4 * (2 * (head - power) + 1)) / power
    return jnp.asarray(2.0**-exponents, jnp.float32)


def multi_item_ranges(
    position_in_item: Integers,
    *,
    first_query_position: Integers = 0,
    query_offsets: Integers | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The `key_ranges` that score many items after one prompt, each as if it were alone.

    Pass them with `is_causal=True, global_keys=prompt_length`. With a prompt of 2 tokens:

        position_in_item    key 0 1 2 3 4 5 6
        0  prompt               x . . . . . .
        0  prompt               x x . . . . .
        0  delimiter            x x . . . . .
        1  first item           x x . x . . .
        2                       x x . x x . .
        0  delimiter            x x . . . . .
        1  second item          x x . . . . x

    Args:
      position_in_item: `int[*B, T]`: 0 for the prompt and delimiters, and 1, 2, ... in an item.
      first_query_position: The tokens that are already cached: an int, or one for each sequence.
      query_offsets: `int[B + 1]`, for a ragged batch `int[Tq]` whose rows count from 0 in each
        sequence. They are read as in `ragged_attention`.

    Returns:
      `(start, end)`, each shaped like `position_in_item`.
    """
    in_item = arguments.integers("position_in_item", position_in_item, 0)
    if in_item.ndim == 0 or (query_offsets is not None and in_item.ndim != 1):
        shape = "[*B, T]" if query_offsets is None else "[Tq] with query_offsets"
        raise ValueError(f"position_in_item must have shape {shape}, but has {in_item.shape}")
    first = arguments.integers("first_query_position", first_query_position)
    rows = jnp.arange(in_item.shape[-1], dtype=jnp.int32)
    if query_offsets is None:
        first = arguments.per_batch("first_query_position", first, in_item.shape[:-1])
        positions = first[..., None] + rows.reshape(*[1] * first.ndim, len(rows))
    else:
        offsets = jnp.asarray(arguments.offsets("query_offsets", query_offsets, len(rows)))
        first = arguments.per_batch("first_query_position", first, (len(offsets) - 1,))
        shifts = jnp.append(first - offsets[:-1], 0)  # One more, as there may be no sequence.
        positions = rows + shifts[sequence_of(offsets, rows)]
    end = positions + jnp.ones_like(in_item)
    return end - in_item, end
