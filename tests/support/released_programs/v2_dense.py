"""The programs of 0.2.0 for dense and ragged calls."""

import jax
import numpy as np

from tests.support.released_programs.builders import (
    BF16,
    F16,
    F32,
    SAGE,
    Program,
    by_suffix,
    coarse,
    dense,
    draw,
    forward_mode,
    inference,
    repeating,
    state,
    training,
)

NEVER_SHORT = {"routes.is_short": lambda *_: False}
NO_DKV_SPLITS = NEVER_SHORT | {
    "scratch._ENOUGH_BACKWARD_TILES": 0,
    "scratch._FEW_BACKWARD_TILES": 0,
}


def low_parts(rng):
    """With offset keys and values, dQ is wrong unless the backward pass reads the low parts."""
    query, key, value, dout = draw(rng, (2,), (20, 70), (2, 1), (32, 32))
    arrays = query, key + BF16(1), value + BF16(30), dout
    return training("dot_product_attention", arrays, return_max_logit=True)


def head_512(rng):
    options = {"is_causal": True, "first_query_position": 3}
    program = dense(rng, (1,), (7, 10), (2, 1), (512, 512), **options)
    return program._replace(thresholds=NEVER_SHORT)


def last_wave(rng):
    """With `has_dkv_partials`, for tiles of equal length."""
    program = dense(rng, (1,), (130, 20), (2, 1), (32, 32))
    small = {"scratch._ONE_WAVE_TILES": 0, "scratch._MIN_LAST_WAVE_STEPS": 0}
    return program._replace(thresholds=NO_DKV_SPLITS | small)


def summed_head_splits(rng):
    """With `has_dkv_partials`, for a causal GQA group."""
    program = dense(rng, (1,), (40, 40), (2, 1), (32, 32), is_causal=True)
    return program._replace(thresholds=NO_DKV_SPLITS | {"scratch._L2_BYTES": 0})


def first_offset(rng):
    """Rows and keys before the first offset belong to no sequence."""
    offsets = {"query_offsets": [3, 12, 0, 30], "key_value_offsets": [5, 20, 0, 41]}
    traced = {name: np.int32(each) for name, each in offsets.items()}
    arrays = draw(rng, (), (33, 44), (2, 1), (32, 32))
    return training("ragged_attention", arrays, traced=traced, return_max_logit=True)


def short(rng):
    """One tile for each head, with a bias that the batch shares."""
    options = {
        "learned": {"bias": coarse(rng, (2, 13, 21))},
        "traced": {"mask": rng.random((3, 1, 13, 21)) < 0.7},
        "dlse": coarse(rng, (3, 13, 2), F32, mean=2),
    }
    return dense(rng, (3,), (13, 21), (2, 2), (32, 32), **options)


def short_partials(rng):
    """Two blocks of rows and two of keys, and dropout without a row table."""
    traced = {"key_value_seq_lengths": np.int32([70, 50]), "dropout_rng": np.uint32([4, 7])}
    options = {"traced": traced, "dropout_rate": 0.2, "return_max_logit": True}
    return dense(rng, (2,), (35, 70), (2, 1), (16, 16), F32, **options)


def tf32(rng):
    program = dense(rng, (2,), (14, 20), (2, 1), (32, 32), F32, local_window_size=(9, 3))
    return program._replace(thresholds=NEVER_SHORT)


def float16_copies(rng):
    """One KV head's values differ too much in size for float16, so it goes to the TF32 kernels."""
    query, key, value, dout = draw(rng, (1,), (20, 30), (4, 2), (32, 32), F32)
    value[0, :, 1, ::2] *= 2.0**-40
    program = training("dot_product_attention", (query, key, value, dout), is_causal=True)
    small = {"routes._MIN_COPIED_ROWS": 0, "routes._MIN_COPIED_PRODUCTS": 0}
    return program._replace(thresholds=NEVER_SHORT | small)


def tangent(rng):
    traced = {"query_seq_lengths": np.int32([20, 11]), "sinks": np.float32([2, -1])}
    options = {"is_causal": True, "first_query_position": 50, "logits_soft_cap": 3.0}
    return forward_mode(rng, (2,), (20, 70), (2, 1), (32, 32), traced=traced, **options)


def short_tangent(rng):
    traced = {"query_seq_lengths": np.int32([13, 6])}
    return forward_mode(rng, (2,), (13, 21), (2, 1), (32, 32), F16, traced=traced)


def linear_exp(rng):
    """Attention is spread over enough keys for Hopper to approximate the exponential."""
    arrays = coarse(rng, (1, 20, 2, 64)), *repeating(rng, (2, 1, 900, 1, 64))
    return inference("sage_attention", arrays, bounds=SAGE, scale=0.03, reproducible=True)


def mapped_merge(rng):
    """A batch axis lies outside the parts in memory, and one inside."""

    def program(api, outs, lses):
        return state(jax.vmap(api.merge_states)(outs, lses))

    return Program(program, (coarse(rng, (2, 3, 5, 40)), coarse(rng, (2, 3, 5), F32)))


def symbolic(rng):
    """The program picks its splits and scratch when it is called."""
    traced = {"key_value_seq_lengths": np.int32([37, 20])}
    program = dense(rng, (2,), (21, 37), (2, 1), (32, 32), traced=traced)
    learned = {"query": "b, t, ...", "key": "b, s, ...", "value": "b, s, ..."}
    return program._replace(shapes=(learned, "b", "b, t, ...", None))


PROGRAMS = by_suffix(
    *(low_parts, head_512, last_wave, summed_head_splits, first_offset, short, short_partials),
    *(tf32, float16_copies, tangent, short_tangent, linear_exp, mapped_merge, symbolic),
)
