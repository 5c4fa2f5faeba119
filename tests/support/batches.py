"""Batches of sequences in ragged and paged form, with NaN in everything that is dead."""

import jax.numpy as jnp
import numpy as np

from tests.support.inputs import normal
from tests.support.reference import (
    Naive,
    allowance,
    assert_as_accurate,
    assert_attention,
    assert_gradients,
    assert_within_rule,
)


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths, dtype=int)]).astype(np.int32)


class Batch:
    """`lengths` has a pair (queries, keys) for each sequence. `spare` rows follow the last."""

    def __init__(
        self,
        lengths,
        heads=(4, 2),
        sizes=(64, 64),
        dtype=jnp.bfloat16,
        *,
        spare=0,
        spread=1.0,
        seed=0,
    ):
        queries, self.lengths = np.array(lengths, np.int32).reshape(-1, 2).T
        self.query_offsets, self.key_offsets = offsets_of(queries), offsets_of(self.lengths)

        def rows(count, heads, size, index):
            array = normal((count + spare, heads, size), dtype, seed=seed + index, spread=spread)
            array[count:] = np.nan
            return array

        self.query = rows(queries.sum(), heads[0], sizes[0], 1)
        self.key = rows(self.lengths.sum(), heads[1], sizes[0], 2)
        self.value = rows(self.lengths.sum(), heads[1], sizes[1], 3)
        self.spoilt = None

    def spoil(self, index):
        """Fills a sequence with NaN. Only the others are checked."""
        rows, keys = list(self.sequences())[index]
        self.query[rows] = self.key[keys] = self.value[keys] = np.nan
        self.spoilt = index

    def ragged(self):
        return self.query, self.key, self.value, self.query_offsets, self.key_offsets

    def sequences(self):
        """Slices of each one's rows and keys."""
        for index in range(len(self.lengths)):
            yield (
                slice(*self.query_offsets[index : index + 2]),
                slice(*self.key_offsets[index : index + 2]),
            )

    def paged(self, page_size, layout="NHD", left=None, global_keys=0):
        """Pools, table and lengths. Pages are shuffled, and those left of the window are gone."""
        counts = -(-self.lengths // page_size)
        free = iter(np.random.default_rng(0).permutation(counts.sum() + 3))
        table = np.full((len(counts), counts.max(initial=0) + 1), 10**6, np.int32)
        pools = [
            np.full((counts.sum() + 3, page_size, *array.shape[1:]), np.nan, array.dtype)
            for array in (self.key, self.value)
        ]
        for index, (rows, keys) in enumerate(self.sequences()):
            length = self.lengths[index]
            first = 0 if left is None else max(length - (rows.stop - rows.start) - left, 0)
            tokens = np.arange(length)
            is_global = tokens < np.broadcast_to(global_keys, counts.shape)[index]
            tokens = tokens[is_global | (tokens >= first)]
            used = np.unique(tokens // page_size)
            table[index, used] = [next(free) for _ in used]
            for pool, array in zip(pools, (self.key, self.value), strict=True):
                pool[table[index, tokens // page_size], tokens % page_size] = array[keys][tokens]
        if layout == "HND":
            pools = [np.ascontiguousarray(pool.swapaxes(1, 2)) for pool in pools]
        return *pools, table, self.lengths

    def _alone(self, index, rows, keys, options):
        """One sequence's inputs, and the options as dense attention takes them."""
        queries, length = rows.stop - rows.start, keys.stop - keys.start
        options = {"first_query_position": length - queries, "first_element": index, **options}
        if "key_ranges" in options:
            options["key_ranges"] = [np.reshape(bound, -1)[rows] for bound in options["key_ranges"]]
        if "global_keys" in options:
            options["global_keys"] = np.broadcast_to(options["global_keys"], len(self.lengths))[
                index
            ]
        if "mask" in options:
            last = options["mask"].reshape(-1, options["mask"].shape[-1])[rows]
            options["mask"] = np.hstack([np.ones((queries, length), bool), last])[
                :, last.shape[1] :
            ]
        return (self.query[rows], self.key[keys], self.value[keys]), options

    def _each_alone(self, options):
        for index, (rows, keys) in enumerate(self.sequences()):
            if index != self.spoilt:
                yield rows, keys, *self._alone(index, rows, keys, options)

    def assert_attention(self, results, **options):
        out, lse = map(np.asarray, results)
        out, lse = out.reshape(-1, *out.shape[-2:]), lse.reshape(-1, lse.shape[-1])
        for rows, _, inputs, own_options in self._each_alone(options):
            assert_attention((out[rows], lse[rows]), *inputs, **own_options)
        assert not out[self.query_offsets[-1] :].any()
        assert (lse[self.query_offsets[-1] :] == -np.inf).all()

    def assert_gradients(self, gradients, cotangents, learned=(), **options):
        query, key, value = map(np.asarray, gradients)
        roundings = {}, {"dtype": query.dtype}, {"recipe": query.dtype}
        sums = np.zeros((len(roundings), 2, query.shape[1]))  # Of slopes and sinks.
        for rows, keys, inputs, own_options in self._each_alone(options):
            own_cotangents = [cotangent[rows] for cotangent in cotangents]
            assert_gradients(
                (query[rows], key[keys], value[keys]), inputs, own_cotangents, **own_options
            )
            if learned and rows.stop > rows.start:
                for total, rounding in zip(sums, roundings, strict=True):
                    total += Naive(*inputs, **rounding, **own_options).gradients(*own_cotangents)[
                        5:
                    ]
        for name in learned if self.spoilt is None else ():
            exact, rounded, recipe = sums[:, int(name == "sinks")]
            assert_within_rule(
                name, learned[name], exact, rounded, absolute=1e-3, times=allowance(options)
            )
            assert_as_accurate(name, learned[name], exact, recipe, query.dtype)
        assert not query[self.query_offsets[-1] :].any()
        assert not key[self.key_offsets[-1] :].any()
        assert not value[self.key_offsets[-1] :].any()


# Prompts, decoding, more queries than keys, and each kind of empty sequence.
MIXED = [(200, 200), (1, 700), (0, 0), (65, 300), (3, 0), (0, 40), (70, 9), (1, 1), (129, 129)]

MASKS = [
    {"is_causal": True},
    {"is_causal": False},
    {"is_causal": True, "local_window_size": (100, 0)},
    {"is_causal": False, "local_window_size": (3, 40)},
    {"is_causal": False, "local_window_size": (150, None), "scale": -0.2},
]
