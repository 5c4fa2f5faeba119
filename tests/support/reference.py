"""Naive attention in NumPy, and the accuracy rules. It shares no code with the library.

Against float64, a result must meet both:
- Its relative L2 error is at most twice that of `jax.nn`'s recipe, or the dtype's epsilon.
- Its largest error is at most twice that of the formula with every step in the inputs' dtype
  (three times with a soft cap), plus one rounding step.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.dropout_reference import kept_pairs
from tests.support.memory import remembered

TF32 = "tf32"
NEW_AXES = (None,) * 3
LEARNED = ("bias", "alibi_slopes", "sinks")
GRADIENTS = ("query", "key", "value", "scale", *LEARNED)


def visible_pairs(
    batch_shape,
    queries,
    keys,
    *,
    is_causal=False,
    local_window_size=None,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    first_query_position=0,
    segment_ids=None,
    key_ranges=None,
    global_keys=0,
):
    """bool[*B, T, S]"""

    def per_batch(values):
        return np.asarray(values, np.int64)[..., None, None]

    row, column = np.arange(queries)[:, None], np.arange(keys)
    position = row + per_batch(first_query_position)
    visible = np.ones((*batch_shape, queries, keys), bool)
    if query_seq_lengths is not None:
        visible &= row < per_batch(query_seq_lengths)
    if key_value_seq_lengths is not None:
        visible &= column < per_batch(key_value_seq_lengths)
    if is_causal:
        visible &= column <= position
    left, right = np.broadcast_to(np.array(local_window_size, object), 2)
    is_global = column < per_batch(global_keys)
    if left is not None:
        visible &= is_global | (column >= position - left)
    if key_ranges is not None:
        start, end = (np.asarray(bound)[..., None] for bound in key_ranges)
        visible &= is_global | ((start <= column) & (column < end))
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        visible &= np.asarray(pair[0])[..., None] == np.asarray(pair[1])[..., None, :]
    if right is not None:
        visible &= column <= position + right
    return visible


class Pairs:
    """Calls score and mask functions, which JAX evaluates, on the pairs where `where` is true.

    A function is a `jax.tree_util.Partial` of the arrays that it captures.
    """

    def __init__(self, where, first_query_position=0, first_element=0, work=np.float64):
        self.where, self.work, self.count = where, work, where.sum()
        *batch, heads, queries, keys = where.shape
        b, h, row, key = np.nonzero(where.reshape(math.prod(batch), heads, queries, keys))
        position = row + np.broadcast_to(first_query_position, batch).ravel()[b]
        self.indices = [
            self._padded(each).astype(np.int32) for each in (b + first_element, h, position, key)
        ]

    def of(self, function, *logits, elsewhere=False):
        if not self.count:
            return np.full(self.where.shape, elsewhere)
        flat = (self._padded(each[self.where]) for each in logits)
        return self._spread(self._run(_on_each, function, *flat, *self.indices), elsewhere)

    def pull_back(self, function, logits, cotangent):
        """The gradients of the captured arrays, and of the logits."""
        if not self.count:
            return jax.tree.map(np.zeros_like, function), np.zeros_like(logits)
        logits, cotangent = (self._padded(each[self.where]) for each in (logits, cotangent))
        cotangent[self.count :] = 0
        of_arrays, of_logits = self._run(_pull_back, function, logits, cotangent, *self.indices)
        return of_arrays, self._spread(of_logits, 0)

    def _padded(self, flat):
        """Few lengths need few compilations."""
        return np.resize(flat, 4 ** math.ceil(math.log(max(self.count, 4096), 4)))

    def _spread(self, flat, elsewhere):
        result = np.full(self.where.shape, elsewhere, flat.dtype)
        result[self.where] = flat[: self.count]
        return result

    def _run(self, program, *arguments):
        def widened(array):
            array = np.asarray(array)
            return array.astype(self.work) if jnp.issubdtype(array.dtype, jnp.floating) else array

        with jax.enable_x64(self.work is np.float64), jax.default_device(jax.devices("cpu")[0]):
            return jax.tree.map(np.asarray, program(*jax.tree.map(widened, arguments)))


@jax.jit
def _on_each(function, *arguments):
    return jax.vmap(function)(*arguments)


@jax.jit
def _pull_back(function, logits, cotangent, *indices):
    return jax.vjp(lambda *inputs: _on_each(*inputs, *indices), function, logits)[1](cotangent)


@remembered
class Naive:
    """Attention with the whole score matrix, in float64. With `dtype`, every step is rounded to it.

    With `recipe`, it works as `jax.nn` does on a GPU: in float32, with only P, dS and the results
    rounded to that dtype. Which pairs `score_mod` hides must not depend on their scores.

    With `precision="default"`, both round float32 as a GPU's matmuls do: their operands, to TF32.
    """

    def __init__(
        self,
        query,
        key,
        value,
        *,
        dtype=None,
        recipe=None,
        scale=None,
        mask=True,
        bias=0.0,
        logits_soft_cap=None,
        alibi_slopes=None,
        sinks=None,
        dropout_rate=0.0,
        dropout_rng=None,
        broadcast_dropout=False,
        first_element=0,
        score_mod=None,
        mask_mod=None,
        precision=None,
        **masks,
    ):
        self.work = np.float64 if recipe is None else np.float32
        is_tf32 = precision == "default" and (dtype or recipe) == np.float32
        self.round = functools.partial(rounded_to, TF32 if is_tf32 and dtype else dtype, self.work)
        self.narrow = functools.partial(rounded_to, dtype or recipe, self.work)
        self.narrow = self.round if dtype else self.narrow
        self.operand = functools.partial(rounded_to, TF32 if is_tf32 else None, self.work)
        *batch, queries, heads, _ = query.shape
        keys, self.group = key.shape[-3], heads // key.shape[-2]
        self.scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
        bias = np.asarray(bias).astype(np.float64)
        self.bias_shape = bias.shape
        visible = visible_pairs(batch, queries, keys, **masks)[..., None, :, :]
        self.visible = visible & np.asarray(mask) & (bias != -np.inf)
        shape, self.score_mod = (*batch, heads, queries, keys), score_mod

        def pairs():
            where = np.broadcast_to(self.visible, shape)
            return Pairs(where, masks.get("first_query_position", 0), first_element, self.work)

        if mask_mod:
            self.visible = pairs().of(mask_mod)
        if score_mod:
            self.visible = pairs().of(score_mod, np.ones(shape), elsewhere=-np.inf) != -np.inf
            self.pairs = pairs()
        self.live_rows = self.visible.any(-1)[..., None]
        self.live_keys = self.visible.any(-2)[..., None]
        rows = np.arange(queries)[:, None]
        self.is_padding = (
            rows >= np.asarray(masks.get("query_seq_lengths", queries))[..., *NEW_AXES]
        )
        position = rows + np.asarray(masks.get("first_query_position", 0))[..., *NEW_AXES]
        self.distances = np.abs(position - np.arange(keys))
        self.factors = 1.0
        if dropout_rate:
            kept = kept_pairs(dropout_rng, dropout_rate, shape, broadcast_dropout, first_element)
            self.factors = np.where(kept, 1 / max(1 - dropout_rate, 1e-9), 0)

        self.query, self.key, self.value = self._operands(query, key, value)
        with np.errstate(all="ignore"):
            self.scores = self.round(self.query @ self.key.mT)
            logits, self.cap_slope = self.round(self.scores * self.scale), 1.0
            if logits_soft_cap is not None:
                tanh = self.round(np.tanh(logits / logits_soft_cap))
                logits, self.cap_slope = self.round(logits_soft_cap * tanh), 1 - tanh**2
            logits = self.round(logits + bias)
            if alibi_slopes is not None:
                logits = self.round(logits - per_head(alibi_slopes) * self.distances)
            if score_mod:
                self.unmodified = logits
                logits = self.round(self.pairs.of(score_mod, logits))
            logits = np.where(self.visible, logits, -np.inf)
            self.max_logit = logits.max((-2, -1), initial=-np.inf)
            sink = -np.inf if sinks is None else per_head(sinks).astype(self.work)
            row_max = np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sink)
            row_max = np.where(row_max == -np.inf, 0, row_max)
            probs = np.exp(logits - row_max)
            row_sum = probs.sum(-1, keepdims=True) + np.exp(sink - row_max)
            self.probabilities = self.round(probs / np.where(row_sum > 0, row_sum, 1))
            self.sink_probability = np.exp(sink - row_max) / np.where(row_sum > 0, row_sum, 1)
            self.dropped = self.operand(self.narrow(self.probabilities * self.factors))
            self.out = self.narrow(self.dropped @ self.value).swapaxes(-2, -3)
            self.lse = (row_max + np.log(row_sum))[..., 0].mT

    def _operands(self, query, key, value):
        def of_keys(array):
            return np.where(
                self.live_keys, np.repeat(heads_first(array, self.work), self.group, -3), 0
            )

        query = np.where(self.live_rows, heads_first(query, self.work), 0)
        return map(self.operand, (query, of_keys(key), of_keys(value)))

    def tangents(self, query, key, value):
        """Those of `out` and `lse`, from those of the inputs."""
        query, key, value = self._operands(query, key, value)
        with np.errstate(all="ignore"):
            scores = self.round(query @ self.key.mT + self.query @ key.mT)
            logits = np.where(self.visible, scores * self.scale * self.cap_slope, 0)
            if self.score_mod:
                logits = self.pairs.pull_back(self.score_mod, self.unmodified, logits)[1]
            lse = (self.probabilities * logits).sum(-1, keepdims=True)
            probs = self.operand(self.narrow(self.probabilities * (logits - lse) * self.factors))
            out = self.narrow(probs @ self.value + self.dropped @ value)
        return out.swapaxes(-2, -3), lse[..., 0].mT

    def gradients_with_other_roundings(self, index, cotangents):
        """One of them, from multiples of the cotangents. A few numbers' error is mostly luck."""
        for factor in 2 ** np.linspace(0, 1, 9, dtype=np.float32)[1:-1]:
            multiples = (factor * np.asarray(each, np.float32) for each in cotangents)
            yield self.gradients(*multiples)[index] / factor

    def gradients(self, dout, dlse):
        """Those of `GRADIENTS`."""
        return self._all_gradients(dout, dlse)[:-1]

    def captured_gradients(self, dout, dlse):
        """Those of the arrays that `score_mod` captures."""
        return self._all_gradients(dout, dlse)[-1]

    @remembered
    def _all_gradients(self, dout, dlse):
        dout = self.operand(np.where(self.live_rows, heads_first(dout, self.work), 0))
        has_sink = (self.sink_probability > 0) & ~self.is_padding
        dlse = np.where(self.live_rows | has_sink, np.asarray(dlse).mT[..., None], 0)

        def over_group(array):
            *batch, heads, keys, size = array.shape
            grouped = array.reshape(*batch, heads // self.group, self.group, keys, size)
            return self.narrow(grouped.sum(-3)).swapaxes(-2, -3)

        def by_head(array):
            return np.moveaxis(array, -3, 0).reshape(array.shape[-3], -1).sum(1)

        with np.errstate(all="ignore"):
            dp = self.round(self.round(dout @ self.value.mT) * self.factors)
            delta = self.round((dp * self.probabilities).sum(-1, keepdims=True))
            logits = self.round(self.probabilities * (dp - delta + dlse))
            captured = []
            if self.score_mod:
                pull_back = functools.partial(self.pairs.pull_back, self.score_mod, self.unmodified)
                captured = jax.tree.leaves(pull_back(self.narrow(logits))[0])
                logits = self.round(pull_back(logits)[1])
            scaled = self.narrow(logits * self.cap_slope)
            scores = self.operand(self.round(scaled * self.scale))
            shape = (1,) * (logits.ndim - len(self.bias_shape)) + self.bias_shape
            shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
            return (
                self.narrow(scores @ self.key).swapaxes(-2, -3),
                over_group(scores.mT @ self.query),
                over_group(self.dropped.mT @ dout),
                np.asarray((scaled * self.scores).sum()),
                self.narrow(logits.sum(shared).reshape(self.bias_shape)),
                self.round(by_head(self.round(-logits * self.distances))),
                self.round(by_head(self.narrow(self.sink_probability * (dlse - delta)))),
                captured,
            )


def rounded_to(dtype, work, array):
    if dtype is TF32:
        fraction, exponent = np.frexp(array)
        return np.asarray(np.ldexp(np.rint(fraction * 2**11), exponent - 11), work)
    return np.asarray(array if dtype is None else array.astype(dtype), work)


def per_head(values):
    return np.asarray(values).astype(np.float64)[:, None, None]


def heads_first(array, dtype):
    return np.asarray(array).astype(dtype).swapaxes(-2, -3)


def distance(one, other=0.0):
    return np.linalg.norm(np.asarray(one).astype(np.float64) - other)


def assert_as_accurate(name, actual, exact, peer, dtype, more_peers=()):
    """The first rule. `peer` is `jax.nn`'s result or its recipe's, and `dtype` the inputs'."""
    epsilon = max(float(jnp.finfo(each).eps) for each in (dtype, actual.dtype))
    size, error = distance(exact), distance(actual, exact)
    allowed = epsilon * size
    for each in itertools.chain([peer], more_peers):
        # Where the peer overflows, it earns no allowance.
        allowed = max(allowed, 2 * np.nan_to_num(distance(each, exact), posinf=0))
        if error <= allowed:
            return
    raise AssertionError(f"{name}, of norm {size:.3g}, is off by {error:.3g}, not {allowed:.3g}")


def assert_all_as_accurate(out, gradients, learned, cotangents, exact, recipe, dtype):
    """The first rule alone, for both passes. `exact` and `recipe` are of `Naive`."""
    assert_as_accurate("out", out, exact.out, recipe.out, dtype)
    actual = dict(zip(GRADIENTS, gradients, strict=False)) | learned
    expected = zip(exact.gradients(*cotangents), recipe.gradients(*cotangents), strict=True)
    for name, pair in zip(GRADIENTS, expected, strict=True):
        if name in actual:
            assert_as_accurate(name, actual[name], *pair, dtype)


def assert_within_rule(name, actual, exact, rounded, *, absolute=0.0, times=2):
    """The second rule."""
    assert actual.shape == exact.shape, name
    step = float(jnp.finfo(actual.dtype).eps) * np.abs(exact).max(initial=0)
    if actual.dtype == np.float32:
        step *= 16  # Here the sums round as much as the operands, and `rounded` leaves them exact.
    # Where the naive formula overflows, it earns no allowance.
    naive_error = np.nan_to_num(np.abs(rounded - exact), posinf=0).max(initial=0)
    error = np.abs(np.asarray(actual).astype(np.float64) - exact).max(initial=0)
    allowed = times * naive_error + step + absolute
    assert error <= allowed, f"{name} is off by {error:.3g}, and may be by {allowed:.3g}"


def assert_lse_close(actual, exact, peer=None):
    """With TF32's rounding of the inputs, the bound is beyond twice the error of a `peer`."""
    assert actual.dtype == np.float32
    assert actual.shape == exact.shape
    actual, empty = np.asarray(actual), exact == -np.inf
    np.testing.assert_array_equal(actual == -np.inf, empty)
    error = np.abs(actual[~empty] - exact[~empty])
    if peer is not None:
        error -= 2 * np.abs(peer[~empty] - exact[~empty]).max(initial=0)
    assert (error <= np.maximum(1e-3, 1e-5 * np.abs(exact[~empty]))).all(), error.max()


def allowance(options):
    return 3 if options.get("logits_soft_cap") else 2


def assert_attention(results, query, key, value, **options):
    out, lse = results
    exact = Naive(query, key, value, **options)
    rounded = Naive(query, key, value, dtype=query.dtype, **options)
    assert_within_rule("out", out, exact.out, rounded.out, times=allowance(options))
    recipe = Naive(query, key, value, recipe=query.dtype, **options)
    assert_as_accurate("out", out, exact.out, recipe.out, query.dtype)
    assert_lse_close(lse, exact.lse, recipe.lse if options.get("precision") == "default" else None)
    assert not np.asarray(out)[exact.lse == -np.inf].any()


def assert_gradients(gradients, inputs, cotangents, learned=None, **options):
    """`learned` has the gradients of some of the options, by name."""
    exact = Naive(*inputs, **options)
    rounded = Naive(*inputs, dtype=inputs[0].dtype, **options).gradients(*cotangents)
    recipe = Naive(*inputs, recipe=inputs[0].dtype, **options)
    expected, peer = exact.gradients(*cotangents), recipe.gradients(*cotangents)
    given = dict(zip(GRADIENTS[:3], inputs, strict=True)) | options
    actual = dict(zip(GRADIENTS[:3], gradients, strict=False)) | (learned or {})
    for name, gradient in actual.items():
        assert gradient.dtype == given[name].dtype
        index, title = GRADIENTS.index(name), f"the gradient of {name}"
        assert_within_rule(
            title,
            gradient,
            expected[index],
            rounded[index],
            absolute=1e-3,
            times=allowance(options),
        )
        if not expected[index].any():
            continue  # Zero has no relative error.
        again = (
            recipe.gradients_with_other_roundings(index, cotangents) if gradient.size <= 16 else ()
        )
        assert_as_accurate(title, gradient, expected[index], peer[index], inputs[0].dtype, again)
    query, key, value = map(np.asarray, gradients[:3])
    assert not query[~exact.visible.any((-3, -1))].any()
    assert not key[~exact.visible.any((-3, -2))].any()
    assert not value[~exact.visible.any((-3, -2))].any()


def assert_tangents(changes, inputs, tangents, **options):
    exact = Naive(*inputs, **options)
    recipe = Naive(*inputs, recipe=inputs[0].dtype, **options)
    (out, lse), (exact_out, exact_lse) = changes, exact.tangents(*tangents)
    peer_out, peer_lse = recipe.tangents(*tangents)
    assert (out.dtype, lse.dtype) == (inputs[0].dtype, np.float32)
    assert_as_accurate("the tangent of out", out, exact_out, peer_out, out.dtype)
    # It is summed in float32, so it has the bound of lse, for the size of the logits' tangents.
    allowed = 2 * distance(peer_lse, exact_lse) + 1e-4 * distance(exact_lse)
    assert distance(lse, exact_lse) <= allowed
    is_empty = ~np.broadcast_to(exact.live_rows[..., 0], exact.lse.mT.shape).mT
    assert not np.asarray(out)[is_empty].any()
    assert not np.asarray(lse)[is_empty].any()


def assert_rounded(actual, exact):
    """For results that are computed in float32 and rounded once."""
    assert_within_rule("out", actual, exact, exact)


def assert_merged(results, outs, lses):
    outs, lses = np.asarray(outs).astype(np.float64), np.asarray(lses, np.float64)
    lse = np.logaddexp.reduce(lses, 0, initial=-np.inf)
    is_live = lses > -np.inf
    weights = np.exp(np.subtract(lses, lse, out=lses.copy(), where=is_live))
    assert_rounded(results[0], (weights[..., None] * np.where(is_live[..., None], outs, 0)).sum(0))
    assert_lse_close(results[1], lse)
