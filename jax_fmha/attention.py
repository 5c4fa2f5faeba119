"""Dense attention."""

from typing import Any, Literal, overload

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Form, Window
from jax_fmha._frontend.dense import checked_inputs, dense_attention
from jax_fmha._frontend.functions import Function
from jax_fmha._frontend.options import Given, KeyRanges
from jax_fmha._jax.operation import Implementation
from jax_fmha._quantized import Quantized
from jax_fmha.block_mask import BlockMask


@overload
def dot_product_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    return_lse: Literal[False] = False,
    return_max_logit: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


@overload
def dot_product_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_lse: Literal[True],
    return_max_logit: Literal[False] = False,
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


@overload
def dot_product_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    **options: Any,
) -> Any: ...


def dot_product_attention(  # type: ignore[misc]
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: Integers | None = None,
    key_value_seq_lengths: Integers | None = None,
    local_window_size: Window = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    first_query_position: Integers = 0,
    segment_ids: Integers | tuple[Integers, Integers] | None = None,
    key_ranges: KeyRanges | None = None,
    global_keys: Integers | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    reproducible: bool = False,
    precision: PrecisionLike = None,
    return_max_logit: bool = False,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
    block_mask: BlockMask | None = None,
) -> jax.Array | tuple[jax.Array, ...]:
    """Computes `softmax(scale * query @ key.T) @ value` for each head, without the score matrix.

    Query row `i` has position `p = i + first_query_position`. With `is_causal=True`,
    `local_window_size=(2, 0)` and `first_query_position=2`, three queries see five keys like this:

        key    0 1 2 3 4
        p = 2  x x x . .
        p = 3  . x x x .
        p = 4  . . x x x

    A row sees a key only if every mask option allows it. One that sees none gives `out = 0` and
    `lse = -inf`, or the sink. Whatever lies past a length, NaN included, has no effect. With all
    score options, the logit of key `j` is `cap * tanh(scale * q·k / cap) + bias - slope * |p - j|`,
    or what `score_mod` makes of that.

    Args:
      query: `[*B, T, N, D]`, with any number of batch axes `*B`.
      key: `[*B, S, K, D]`. `K` divides `N`, and query head `n` uses KV head `n // (N // K)`,
        as in GQA and MQA.
      value: `[*B, S, K, Dv]`. These three may be `Quantized` (FP8 or INT8), which has no gradient.
      bias: Numbers that broadcast to `[*B, N, T, S]`. `-inf` hides a key, and True counts as 1.
      mask: Booleans that broadcast to `[*B, N, T, S]`. True is visible.
      scale: A scalar of any sign, which may be traced. The default is `D ** -0.5`.
      is_causal: Whether a query sees only the keys up to its position.
      query_seq_lengths: `int[*B]`. Rows from here on see nothing.
      key_value_seq_lengths: `int[*B]`. Keys from here on are hidden.
      local_window_size: `(left, right)`: a query sees the keys from `p - left` to `p + right`.
        Either side may be None, and one int stands for both.
      implementation: `"cuda"` for the kernels or an error, `"xla"` for plain JAX, or None for the
        kernels on an NVIDIA GPU and plain JAX elsewhere.
      return_residual: Also return `lse` as `jax.nn` does: in the query's dtype, without a gradient.
      first_query_position: An int or `int[*B]`. `S - T` makes the queries the last tokens.
      segment_ids: `int[*B, T]`, or a tuple `(int[*B, T], int[*B, S])`. A query sees only the keys
        with its own id. A tuple that could also be the two rows of one array raises.
      key_ranges: `(start, end)`, each `int[*B, T]`. Row `i` sees only `start[i] <= j < end[i]`.
      global_keys: An int or `int[*B]`. So many first keys are exempt from `key_ranges` and from the
        window's left side.
      logits_soft_cap: A positive float.
      alibi_slopes: `float[N]`, such as `jax_fmha.alibi_slopes(N)`.
      sinks: `float[N]`: one more logit for each head, whose value is zero.
      dropout_rate: The share of probabilities that are dropped. `lse` stays as it is.
      dropout_rng: A key from `jax.random`, which may be traced.
      broadcast_dropout: Whether all batch elements and heads drop the same pairs.
      return_lse: Also return the natural logarithm of each row's sum of `exp(logit)`, in float32.
      out_dtype: The default is the query's, or bfloat16 if that has 8 bits. float32 skips the last
        rounding, and float8_e4m3fn saturates.
      out_scale: A scalar or `float[N]`, which divides the output before it is rounded.
      reproducible: On the kernels, makes gradients repeat bit for bit, and a batch element's output
        independent of the others. Outputs repeat on the same inputs in any case.
      precision: As in `jnp.einsum`, for float32 inputs. On a GPU the default is as exact as TF32,
        and "highest" as float32. None follows `jax.default_matmul_precision`.
      return_max_logit: Also return each head's largest visible logit, or `-inf`, in float32 and
        without a gradient. Sinks do not count.
      score_mod: `(score, b, h, q_idx, kv_idx) -> score`, a JAX function of scalars, as in
        FlexAttention. `b` counts through the batch axes, `h` is the query head and `q_idx` is `p`.
        `-inf` hides a key. It may close over arrays and index them: new values in those cause no
        new compilation, and float ones get gradients.
      mask_mod: `(b, h, q_idx, kv_idx) -> bool`, likewise. True is visible. The kernels skip the
        blocks that it hides.
      block_mask: A mask that `create_block_mask` or `BlockMask` has built, once for many calls.

    Returns:
      `out [*B, T, N, Dv]`, or a tuple of that and any `lse [*B, T, N]` and `max_logit [*B, N]`.
    """
    given = Given.among(locals())
    return dense_attention(checked_inputs(query, key, value), Form(), given)
