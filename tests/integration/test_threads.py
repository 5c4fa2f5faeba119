"""Calls from several threads at once."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jax_fmha
from tests.support.batches import Batch
from tests.support.inputs import attention_inputs, cotangents_for

THREADS, REPEATS = 6, 5


def test_threads_get_what_they_would_alone(kernels):
    """Pairs share their programs, so they also race to trace them and for their scratch."""
    options = {"is_causal": True, "implementation": kernels, "return_lse": True}
    device = jax.config.jax_default_device  # Each thread has its own.

    def work(thread):
        size = (32, 64, 128)[thread // 2]
        inputs = attention_inputs((), 150, heads=(2, 1), sizes=(size, size), spread=1 + thread / 4)
        batch = Batch([(1, 700), (9, 30)], (2, 1), (size, size), seed=thread)
        attend = functools.partial(jax_fmha.dot_product_attention, reproducible=True, **options)
        with jax.default_device(device):
            state, pull_back = jax.vjp(attend, *inputs)
            served = jax_fmha.paged_attention(
                batch.query, *batch.paged(16), query_offsets=batch.query_offsets, **options
            )
            merged = jax_fmha.merge_state(*state, *state, implementation=kernels)
            return jax.device_get((state, pull_back(cotangents_for(*inputs)), served, merged))

    start = threading.Barrier(THREADS)

    def repeat(thread):
        start.wait()
        return [work(thread) for _ in range(REPEATS)]

    with ThreadPoolExecutor(THREADS) as pool:
        together = list(pool.map(repeat, range(THREADS)))
    for thread, repeats in enumerate(together):
        alone = work(thread)
        for results in repeats:
            jax.tree.map(np.testing.assert_array_equal, results, alone)
