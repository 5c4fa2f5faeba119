"""Lists of keys, and the accuracy rules for them. A key listed `n` times has a bias of `log(n)`."""

import functools

import jax
import numpy as np

from jax_fmha import sparse_attention
from tests.support.batches import Batch
from tests.support.inputs import attention_inputs, cotangents_for
from tests.support.reference import (
    GRADIENTS,
    Naive,
    allowance,
    assert_as_accurate,
    assert_attention,
    assert_gradients,
    assert_within_rule,
)


def random_lists(shape, keys, block_size=1, seed=0):
    """Distinct entries in any order, as far as there are any. About an eighth list nothing."""
    rng, blocks = np.random.default_rng(seed), -(-keys // block_size)
    entries = rng.random((*shape[:-1], max(blocks + 1, shape[-1]))).argsort(-1)[..., : shape[-1]]
    return np.where(rng.random(shape) < 0.125, -1, entries).astype(np.int32)


def bias_of(lists, heads, keys, block_size=1):
    """`[*B, N, T, S]` from `[*B, T, K | 1, M]`."""
    lists, blocks = np.asarray(lists, np.int64), -(-keys // block_size)
    counts = np.zeros((*lists.shape[:-1], blocks + 1))
    rows = np.indices(lists.shape)[:-1]
    np.add.at(counts, (*rows, np.where((lists >= 0) & (lists < blocks), lists, blocks)), 1)
    counts = counts[..., np.arange(keys) // block_size].swapaxes(-2, -3)
    with np.errstate(divide="ignore"):
        return np.log(np.repeat(counts, heads // lists.shape[-2], -3))


def latent_inputs(batch, queries, keys, heads, size=576, **others):
    query, key, _ = attention_inputs(batch, queries, keys, heads, (size, 1), **others)
    return query, key, None


def as_dense(inputs, lists, block_size=1, value_dim=None, **options):
    """The inputs and options of the same attention, as `Naive` takes them."""
    query, key, value = inputs
    bias = bias_of(lists, query.shape[-2], key.shape[-3], block_size)
    for name in ("reproducible", "out_dtype"):
        options.pop(name, None)
    return (query, key, key[..., :value_dim] if value is None else value), options | {"bias": bias}


def with_nan_where_unseen(inputs, cotangents, lists, **options):
    """In the rows that see no key and their cotangents, and in the keys that no row sees."""
    dense, options = as_dense(inputs, lists, **options)
    query, key, value, dout, dlse = jax.tree.map(np.copy, (*inputs, *cotangents))
    visible = Naive(*dense, **options).visible
    is_empty = ~visible.any(-1).mT
    is_unseen = ~visible.any(-2)[..., :: query.shape[-2] // key.shape[-2], :].mT
    query[is_empty] = dout[is_empty] = key[is_unseen] = np.nan
    if value is not None:
        value[is_unseen] = np.nan
    if "sinks" not in options:
        dlse[is_empty] = np.nan
    return (query, key, value), (dout, dlse)


def both_passes(inputs, lists, cotangents, **options):
    """The results, the inputs' gradients, and by name those of any sinks and traced scale."""
    learned = {
        name: options.pop(name)
        for name in ("sinks", "scale")
        if isinstance(options.get(name), np.ndarray)
    }

    @jax.jit
    def run(inputs, learned, lists, cotangents):
        attend = functools.partial(sparse_attention, return_lse=True, **options)
        results, pull_back = jax.vjp(lambda *own: attend(*own[0], lists, **own[1]), inputs, learned)
        return results, *pull_back((cotangents[0].astype(results[0].dtype), cotangents[1]))

    return run(tuple(inputs), learned, lists, cotangents)


def sparse_cotangents(inputs, value_dim=None):
    query, key, value = inputs
    return cotangents_for(query, key, key[..., :value_dim] if value is None else value)


def assert_sparse(results, inputs, lists, **options):
    dense, options = as_dense(inputs, lists, **options)
    assert_attention(results, *dense, **options)


def assert_sparse_gradients(gradients, inputs, lists, cotangents, learned=None, **options):
    dense, options = as_dense(inputs, lists, **options)
    if inputs[2] is not None:
        return assert_gradients(gradients, dense, cotangents, learned, **options)
    dtype, actual = inputs[0].dtype, dict(zip(GRADIENTS[:2], gradients, strict=False))
    exact, rounded, recipe = (
        _of_latents(Naive(*dense, **rounding, **options), cotangents)
        for rounding in ({}, {"dtype": dtype}, {"recipe": dtype})
    )
    for name, gradient in (actual | (learned or {})).items():
        title, times = f"the gradient of {name}", allowance(options)
        assert_within_rule(title, gradient, exact[name], rounded[name], absolute=1e-3, times=times)
        if exact[name].any():
            assert_as_accurate(title, gradient, exact[name], recipe[name], dtype)
    visible = Naive(*dense, **options).visible
    assert not np.asarray(actual["query"])[~visible.any(-1).mT].any()
    assert not np.asarray(actual["key"])[~visible.any((-3, -2))].any()


def _of_latents(naive, cotangents):
    """The gradients by name, with the value's added to the key's."""
    gradients = dict(zip(GRADIENTS, naive.gradients(*cotangents), strict=True))
    key, value = gradients["key"].copy(), gradients["value"]
    key[..., : value.shape[-1]] += value
    return gradients | {"key": naive.narrow(key)}


def check_sparse(implementation, inputs, lists, cotangents=None, **options):
    """Both passes against the reference, with NaN in all that must not matter."""
    cotangents = cotangents or sparse_cotangents(inputs, options.get("value_dim"))
    inputs, cotangents = with_nan_where_unseen(inputs, cotangents, lists, **options)
    results, gradients, learned = both_passes(
        inputs, lists, cotangents, implementation=implementation, **options
    )
    assert_sparse(results, inputs, lists, **options)
    assert_sparse_gradients(gradients, inputs, lists, cotangents, learned, **options)
    return results, gradients


class ListedBatch(Batch):
    """A batch whose rows have `count` entries each, and whose unlisted keys are NaN."""

    def __init__(self, lengths, count, *sizes, block_size=1, is_shared=False, **others):
        super().__init__(lengths, *sizes, **others)
        heads, self.block_size = self.key.shape[1], block_size
        self.lists = np.zeros((len(self.query), 1 if is_shared else heads, count), np.int32)
        for index, (rows, keys) in enumerate(self.sequences()):
            length = keys.stop - keys.start
            self.lists[rows] = random_lists(self.lists[rows].shape, length, block_size, index)
            is_unlisted = (bias_of(self.lists[rows], heads, length, block_size) < 0).all(1).T
            self.key[keys][is_unlisted] = self.value[keys][is_unlisted] = np.nan

    def _alone(self, index, rows, keys, options):
        inputs, options = super()._alone(index, rows, keys, options)
        return as_dense(inputs, self.lists[rows], self.block_size, **options)
