"""Lowers a score function for each kind of call, and checks its op list against JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._ffi import score_tables
from jax_fmha._graph import trace
from jax_fmha._problem import Inputs, Options, ScoreMod
from tests.support.inputs import normal
from tests.support.score_interpreter import Interpreter, names_in

DTYPES = (np.float32, *[np.int32] * 4)
BATCH, KV_HEADS, GROUP = 2, 2, 2
LAYOUTS = ["dense", "ring", "ragged", "ragged_self", "paged", "paged_offsets"]


def table(*shape, dtype=np.float32):
    return jnp.asarray(normal(shape, dtype, seed=shape))


class Call:
    """One kind of call, and what the function's b, h, q_idx and kv_idx are for each pair."""

    def __init__(self, function, arrays=(), layout="dense", queries=9, keys=12, reproducible=False):
        self.function, self.arrays = function, arrays
        keys = queries if layout == "ragged_self" else keys
        batch = BATCH if layout in ("dense", "ring", "paged") else 1
        self.shape = batch, KV_HEADS, GROUP, queries, keys
        graph, captured = trace(functools.partial(function, arrays), *DTYPES)
        leaves = jax.tree.leaves(arrays)
        self.learned = {
            index: number
            for index, array in enumerate(captured)
            for number, leaf in enumerate(leaves)
            if array is leaf and jnp.issubdtype(leaf.dtype, jnp.floating)
        }
        self.h = np.arange(KV_HEADS * GROUP, dtype=np.int32).reshape(1, KV_HEADS, GROUP)
        self.inputs = Inputs(
            np.empty((batch, KV_HEADS, queries, GROUP, 0), np.float16),
            *[np.empty((batch, KV_HEADS, keys, 0), np.float16)] * 2,
            score_arrays=tuple(each[None, None] for each in captured),
            batch_index=np.arange(batch, dtype=np.int32)[:, None],
            head_index=self.h,
        )
        self.options = Options(
            *(None, None, 3, 1.0, np.dtype(np.float16), reproducible, False),
            score_mod=ScoreMod(function=graph),
            has_equal_offsets=layout == "ragged_self",
        )
        self.layout = layout

    def arranged(self):
        """The inputs; b and q_idx as `[B, T]`, kv_idx as `[B, S]`; and which pairs exist."""
        batch, _, _, queries, keys = self.shape
        rows, kv, b = np.arange(queries)[None], np.arange(keys)[None], np.arange(batch)[:, None]

        def given(values):
            return np.array(values, np.int32).reshape(batch, 1, -1)

        if self.layout == "dense":
            return self.inputs, b, rows + 3, kv, True
        if self.layout == "ring":
            first, shift = given([-4, 2])[..., 0], given([12, 24])[..., 0]
            inputs = self.inputs._replace(first_query_position=first, first_key_position=shift)
            return inputs, b, rows + first + shift, kv + shift, True
        inputs, ends = self.inputs, np.array([2, queries] if batch == 1 else [queries] * batch)
        if batch == 1:
            inputs, b = inputs._replace(query_offsets=given([0, *ends])), (rows >= 2).astype(int)
        if "paged" in self.layout:
            lengths = np.array([keys, 5])
            pool = np.empty((1, KV_HEADS, 2, keys, 0), np.float16)
            pages = given([0, 1])[..., None]
            inputs = inputs._replace(key=pool, page_table=pages, page_lengths=given(lengths))
            return inputs, b, rows - ends[b] + lengths[b], kv, kv[:, None] < lengths[b][..., None]
        offsets = np.array([0, 2 if self.layout == "ragged_self" else keys - 3, keys])
        of_key = (kv >= offsets[1]).astype(int)
        inputs = inputs._replace(key_offsets=given(offsets))
        q = rows - ends[b] + np.diff(offsets)[b]
        return inputs, b, q, kv - offsets[of_key], b[..., None] == of_key[:, None]

    def lowered(self, wanted=None):
        return score_tables.lower(self.arranged()[0], self.options, wanted)

    def reason(self, wanted=None):
        return score_tables.unsupported_reason(self.arranged()[0], self.options, wanted)

    def ops(self, wanted=None):
        return names_in(self.traced(wanted)[0])

    def traced(self, wanted=None):
        """The attribute and the tables' shapes."""
        programs = []
        jax.eval_shape(lambda: programs.append(self.lowered(wanted)))
        return programs[0].attribute, [each.shape for each in programs[0].tables]

    def expected(self, score, dlogit):
        _, b, q, kv, _ = self.arranged()
        indices = b[:, None, None, :, None], self.h[..., None, None], q[:, None, None, :, None]
        indices = [np.broadcast_to(x, self.shape) for x in (*indices, kv[:, None, None, None])]
        leaves, tree = jax.tree.flatten(self.arrays)

        def logits(score, learned):
            arrays = tree.unflatten([learned.get(n, leaf) for n, leaf in enumerate(leaves)])
            function = jax.vmap(functools.partial(self.function, arrays))
            flat = (each.ravel().astype(np.int32) for each in indices)
            return function(score.ravel(), *flat).astype(np.float32).reshape(self.shape)

        @jax.jit
        def run(score, learned):
            logit, pull_back = jax.vjp(logits, score, learned)
            return logit, *pull_back(dlogit)

        logit, dscore, gradients = run(score, {n: leaves[n] for n in self.learned.values()})
        return logit, dscore, [gradients[number] for number in self.learned.values()]

    def actual(self, score, dlogit):
        inputs, _, q, _, _ = self.arranged()
        wanted = list(self.learned)
        assert (self.reason(), self.reason(wanted)) == (None, None)
        programs = []

        def tables(inputs):
            programs.extend(score_tables.lower(inputs, self.options, x) for x in (None, wanted))
            return [program.tables for program in programs]

        @jax.jit
        def pull_back(inputs, gradients):
            return score_tables.lower(inputs, self.options, wanted).pull_back(gradients)

        forward, backward = (
            Interpreter(
                program.attribute, own, score, q[:, None] if "paged" in self.layout else None
            )
            for own, program in zip(jax.jit(tables)(inputs), programs, strict=True)
        )
        np.testing.assert_array_equal(forward.result("logit"), backward.result("logit"))
        sums = backward.table_gradients(dlogit, programs[1].gradient_types)
        gradients = [each[0, 0] for each in pull_back(inputs, sums)]
        assert all(each.dtype == np.float32 for each in gradients)
        return forward.result("logit"), dlogit * backward.result("dscore"), gradients

    def pairs(self):
        exists = np.asarray(self.arranged()[-1])
        exists = np.broadcast_to(exists[:, None, None] if exists.ndim else exists, self.shape)
        score = normal(self.shape, np.float32, seed=1)
        return score, normal(self.shape, np.float32, seed=2) * exists, exists

    def check(self, tolerance=2e-5):
        score, dlogit, exists = self.pairs()
        actual, expected = self.actual(score, dlogit), self.expected(score, dlogit)
        for one, other in zip(actual[:2], expected[:2], strict=True):
            np.testing.assert_allclose(one[exists], np.asarray(other)[exists], tolerance, tolerance)
        for one, other in zip(actual[2], expected[2], strict=True):
            other = np.asarray(other, np.float32)
            assert one.shape == other.shape
            np.testing.assert_allclose(one, other, 0, tolerance * max(np.abs(other).max(), 10))
