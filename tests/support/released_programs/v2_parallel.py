"""The programs of 0.2.0 for context parallelism."""

import jax
import numpy as np

from tests.integration.test_released import cpu_mesh
from tests.support.released_programs.builders import (
    F32,
    along_ring,
    by_suffix,
    draw,
    ring_training,
    training,
)


def ring_float32(rng):
    """`reproducible` takes float16 copies at any size. The backward calls have `is_part`."""
    options = {"axis_name": "ring", "is_causal": True, "reproducible": True}
    return ring_training(rng, (2,), 16, along_ring, F32, **options)


def ring_dropout(rng):
    """Shards start within the 16 tokens that share a dropout counter."""

    def spread(function):
        return jax.vmap(function, (0, None, 0, None), axis_name="ring")

    traced = {
        "query_seq_lengths": np.int32(55),
        "key_value_seq_lengths": np.int32(47),
        "dropout_rng": np.uint32([6, 2]),
    }
    return ring_training(rng, (3,), 21, spread, axis_name="ring", traced=traced, dropout_rate=0.2)


def whole_arrays(rng, strategy):
    options = {"axis_name": "model", "mesh": cpu_mesh(), "strategy": strategy}
    arrays = draw(rng, (2,), (24, 24), (4, 2), (32, 32))
    return training("context_parallel_attention", arrays, is_causal=True, **options)


def all_to_all_mesh(rng):
    return whole_arrays(rng, "all_to_all")


def sm_margin_mesh(rng):
    """A ring leaves SMs to its transfers only on a mesh, as under vmap it has none."""
    return whole_arrays(rng, "ring")


PROGRAMS = by_suffix(ring_float32, ring_dropout, all_to_all_mesh, sm_margin_mesh)
