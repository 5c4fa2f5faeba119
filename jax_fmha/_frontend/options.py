"""The attention functions' options, and the checks of those that hide keys or change scores."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Array, Integers, describe
from jax_fmha._problem import Dropout, ScoreMod
from jax_fmha.block_mask import BlockMask

Shape = tuple[int, ...]
KeyRanges = tuple[Integers, Integers]
_SOFT_CAPS = 1e-18, 1e18  # A scale divided by one of these still fits float32.


class Given(NamedTuple):
    """The options of a call, still unchecked. A function that lacks one leaves its default."""

    # Their shapes depend on the form of attention, which checks them.
    bias: Any = None
    mask: Any = None
    query_seq_lengths: Any = None
    key_value_seq_lengths: Any = None
    first_query_position: Any = 0
    segment_ids: Any = None
    key_ranges: Any = None
    global_keys: Any = None
    return_lse: Any = False
    return_residual: Any = False

    # `attend` checks these for all forms.
    scale: Any = None
    is_causal: Any = False
    local_window_size: Any = None
    logits_soft_cap: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    dropout_rate: Any = 0.0
    dropout_rng: Any = None
    broadcast_dropout: Any = False
    score_mod: Any = None
    mask_mod: Any = None
    block_mask: Any = None
    out_dtype: Any = None
    out_scale: Any = None
    reproducible: Any = False
    precision: Any = None
    return_max_logit: Any = False
    implementation: Any = None

    @classmethod
    def among(cls, parameters: Mapping[str, Any]) -> "Given":
        """Picks them from a public function's `locals()`, so that only its signature lists them."""
        return cls(**{name: parameters[name] for name in cls._fields if name in parameters})

    @classmethod
    def of_keywords(cls, keywords: Mapping[str, Any]) -> "Given":
        if unknown := keywords.keys() - cls._fields:
            raise TypeError(f"{min(unknown)} is not an option of dot_product_attention")
        return cls(**keywords)


def with_shape(name: str, array: Array, shape: Shape, axes: str) -> Array:
    """Gives `array` the rank of `shape`, to which it must broadcast."""
    extra = max(array.ndim - len(shape), 0)  # jax.nn takes a batch of 1 for inputs without one.
    own = (1,) * (len(shape) - array.ndim) + array.shape
    if any(size not in (1, full) for size, full in zip(own, (1,) * extra + shape, strict=True)):
        raise ValueError(f"{name} must broadcast to {axes} = {shape}, but has shape {array.shape}")
    return array.reshape(own[extra:])


def _booleans(name: str, value: Any) -> jax.Array:
    if callable(value) or isinstance(value, BlockMask):
        keyword = "mask_mod" if callable(value) else "block_mask"
        raise TypeError(f"{name} must be an array, but is {describe(value)}; pass it as {keyword}=")
    array = arguments.as_array(name, value)
    if array.dtype != bool:
        raise TypeError(f"{name} must be boolean, with True for visible, but is {array.dtype}")
    return array


def dense_bias(bias: Any, shape: Shape) -> jax.Array | None:
    if bias is None:
        return None
    if isinstance(bias, np.ndarray) and bias.dtype.kind in "iu":
        bias = bias.astype(float)  # JAX would wrap 64-bit integers.
    array = arguments.as_array("bias", bias)
    if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.integer):
        array = array.astype(float)  # As in jax.nn, True adds 1 and hides nothing.
    array = arguments.floating_array("bias", array, ())
    return with_shape("bias", array, shape, "[*B, N, T, S]")


def dense_mask(mask: Any, shape: Shape) -> jax.Array | None:
    if mask is None:
        return None
    return with_shape("mask", _booleans("mask", mask), shape, "[*B, N, T, S]")


def _last_keys_mask(mask: Any, rows: Shape) -> jax.Array | None:
    if mask is None:
        return None
    array = _booleans("mask", mask)
    if array.ndim == 0:
        raise ValueError(f"mask must have shape [query rows, W], but has {array.shape}")
    shape = (*rows, array.shape[-1])
    if array.shape[:-1] == (math.prod(rows),):
        array = array.reshape(shape)
    array = with_shape("mask", array, shape, "[query rows, W]")
    array = jnp.broadcast_to(array, (*array.shape[:-2], *shape[-2:]))
    return array[..., None, :, :] if shape[-1] else None


def _per_token(name: str, array: jax.Array, shape: Shape) -> jax.Array:
    array = with_shape(name, array, shape, "the tokens' shape")
    if array.shape[-1] != shape[-1]:
        raise ValueError(f"{name} must have {shape[-1]} tokens, but has shape {array.shape}")
    return array


def key_range_bounds(ranges: Any) -> list[Any]:
    """The start and the end, each of which stays on the host if it is there."""
    if not isinstance(ranges, tuple | list) or len(ranges) != 2:
        raise TypeError(f"key_ranges must be a pair (start, end), but is {describe(ranges)}")
    return [arguments.saturated(f"key_ranges[{i}]", each) for i, each in enumerate(ranges)]


def per_row(name: str, array: Array, rows: Shape) -> Array:
    """Takes one axis of all rows too. The result has the rank of `rows`, and broadcasts to it."""
    if array.shape == (math.prod(rows),):
        return array.reshape(rows)
    return with_shape(name, array, rows, "the query rows' shape")


def key_ranges(ranges: Any, rows: Shape) -> tuple[jax.Array | None, jax.Array | None]:
    if ranges is None:
        return None, None

    def checked(index: int, bound: Any) -> jax.Array:
        array = per_row(f"key_ranges[{index}]", jnp.asarray(bound), rows)
        return jnp.broadcast_to(array, (*array.shape[:-1], rows[-1]))

    start, end = key_range_bounds(ranges)
    return checked(0, start), checked(1, end)


def segment_ids(
    ids: Any,
    rows: Shape,
    columns: Shape,
    all_keys: Callable[[jax.Array], jax.Array] = lambda ids: ids,
) -> tuple[jax.Array | None, jax.Array | None]:
    """`all_keys` gives the ids of all keys, if those here are a shard."""
    if ids is None:
        return None, None
    is_pair = _is_pair_of_ids(ids, rows, columns)
    if not is_pair and rows != columns:
        raise ValueError(
            f"segment_ids must be a pair (query ids, key ids), as there are {rows[-1]} queries and "
            f"{columns[-1]} keys, but is {describe(ids)}"
        )
    names = ("segment_ids[0]", "segment_ids[1]") if is_pair else ("segment_ids",) * 2
    ids = ids if is_pair else (ids, ids)
    if not arguments.is_on_device(ids):
        ids = _relabelled(*map(arguments.any_host_integers, names, ids))
    sides = zip(names, ids, (rows, columns), strict=True)
    query_ids, key_ids = (
        _per_token(name, _labels(name, each), shape) for name, each, shape in sides
    )
    return _as_int32_labels(query_ids, key_ids, all_keys)


def _is_pair_of_ids(ids: Any, rows: Shape, columns: Shape) -> bool:
    """Whether `ids` are (query ids, key ids), rather than the two rows of one array."""
    if not isinstance(ids, tuple | list) or len(ids) != 2:
        return False
    shape, other = map(_nested_shape, ids)
    if len(shape) >= len(rows):
        return True
    if isinstance(ids, list) or not shape:
        return False
    stacked = (2, *shape)
    fits = all(own in (1, size) for own, size in zip(stacked[::-1], rows[::-1], strict=False))
    if fits and shape == other and rows == columns:
        index = "None, " * (len(rows) - len(shape))
        raise ValueError(
            f"segment_ids is a tuple (a, b) of shape {shape} each, which for tokens {rows} could "
            f"be the two rows of one array {stacked}, or the pair (query ids, key ids). For one "
            f"array, pass jnp.array([a, b]). For the pair, give each all batch axes, as in "
            f"(a[{index}...], b[{index}...])"
        )
    return True


def _nested_shape(value: Any) -> Shape:
    """`np.shape` cannot look into lists of tracers."""
    if isinstance(value, tuple | list) and value:
        return (len(value), *_nested_shape(value[0]))
    return np.shape(value)


def _relabelled(query_ids: Any, key_ids: Any) -> tuple[Any, Any]:
    """Host ids beyond int32, such as hashes, become their ranks among those of both sides."""
    sides = query_ids, key_ids
    if all(((each >= -(2**31)) & (each < 2**31)).all() for each in sides):
        return query_ids.astype(np.int32), key_ids.astype(np.int32)
    # NumPy would join int64 and uint64 as floats.
    dtype = query_ids.dtype if query_ids.dtype == key_ids.dtype else object
    ranks = np.unique(np.concatenate(sides, None, dtype=dtype), return_inverse=True)[1]
    first, second = np.split(ranks, [query_ids.size])
    return first.reshape(query_ids.shape), second.reshape(key_ids.shape)


def _labels(name: str, value: Any) -> jax.Array:
    """Integers that are only compared, and so must not be clamped."""
    if not arguments.is_on_device(value):
        array = arguments.any_host_integers(name, value)
        if array.dtype != np.uint32 and not jax.config.jax_enable_x64:
            array = arguments.host_integers(name, value)
        return jnp.asarray(array if array.size else array.astype(np.int32))
    labels = arguments.as_array(name, value)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but holds {labels.dtype}")
    return labels


def _as_int32_labels(
    query_ids: jax.Array, key_ids: jax.Array, all_keys: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    dtype = jnp.int32 if max(query_ids.itemsize, key_ids.itemsize) <= 4 else jnp.int64
    differ_in_sign = query_ids.dtype.kind != key_ids.dtype.kind
    query_ids, key_ids = query_ids.astype(dtype), key_ids.astype(dtype)
    if differ_in_sign:  # Then no negative id has an equal, not even one that the cast wrapped.
        query_ids, key_ids = jnp.maximum(query_ids, -1), jnp.where(key_ids < 0, -2, key_ids)
    if dtype == jnp.int32:
        return query_ids, key_ids

    # 64-bit ids become their places among the sorted keys' ids, or -1 if no key has them.
    def places(ids: jax.Array, ordered: jax.Array) -> jax.Array:
        place = jnp.searchsorted(ordered, ids).astype(jnp.int32)
        return jnp.where(ordered.at[place].get(mode="clip") == ids, place, -1)

    if key_ids.size == 0:
        return query_ids.astype(jnp.int32), key_ids.astype(jnp.int32)
    find, ordered = jnp.vectorize(places, signature="(t),(s)->(t)"), jnp.sort(all_keys(key_ids))
    return find(query_ids, ordered), find(key_ids, ordered)


def global_keys(counts: Any, sequences: Shape) -> jax.Array | None:
    """One count for all sequences, or one for each. The result has the rank of `sequences`."""
    if counts is None:
        return None
    array = arguments.integers("global_keys", counts, 0)
    return arguments.per_batch("global_keys", array, sequences)


def of_sequences(given: Given, rows: Shape, sequences: int) -> dict[str, Any]:
    """The mask options of a ragged or paged call, as fields of `Inputs`.

    `rows` is `[Tq]`, or `[B, T]` where the sequences are a batch axis.
    """
    range_starts, range_ends = key_ranges(given.key_ranges, rows)
    counts = global_keys(given.global_keys, (sequences,))
    return {
        "range_starts": range_starts,
        "range_ends": range_ends,
        "global_keys": counts[:, None] if counts is not None and len(rows) == 2 else counts,
        "mask": _last_keys_mask(given.mask, rows),
    }


def per_head(name: str, value: Any, heads: int) -> jax.Array | None:
    if value is None:
        return None
    array = arguments.real_array(name, value)
    if array.shape != (heads,):
        raise ValueError(
            f"{name} must have shape ({heads},), one for each query head, but has {array.shape}"
        )
    return array


def static_number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a number, and static under jit, but is {describe(value)}")
    return float(arguments.real_scalar(name, value))


def soft_cap(value: Any) -> float | None:
    if value is None:
        return None
    cap, (low, high) = static_number("logits_soft_cap", value), _SOFT_CAPS
    if not low <= cap <= high:
        raise ValueError(
            f"logits_soft_cap must be positive, from {low} to {high}, but is {value}; use None "
            "for no cap"
        )
    return cap


def score_mod(given: Given) -> ScoreMod:
    return ScoreMod(soft_cap=soft_cap(given.logits_soft_cap))


def dropout(given: Given) -> tuple[Dropout | None, jax.Array | None]:
    """The settings and a typed key, or None for both if nothing is dropped."""
    rate, rng = static_number("dropout_rate", given.dropout_rate), given.dropout_rng
    is_broadcast = arguments.flag("broadcast_dropout", given.broadcast_dropout)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate must lie from 0 to 1, but is {rate}")
    if rate == 0:
        return None, None
    if rng is None:
        raise ValueError(
            f"dropout_rng must be a random key when dropout_rate is {rate}, but is None"
        )
    complaint = f"dropout_rng must be one key from jax.random, but is {describe(rng)}"
    if not (isinstance(rng, jax.Array) and jnp.issubdtype(rng.dtype, jax.dtypes.prng_key)):
        try:
            rng = jax.random.wrap_key_data(jnp.asarray(rng))
        except (TypeError, ValueError) as error:
            raise TypeError(complaint) from error
    if rng.shape != ():
        raise ValueError(complaint)
    return Dropout(rate, is_broadcast), rng
