"""The programs of 0.2.0 for paged calls: the serving step, page layouts and KV cache formats."""

import jax.numpy as jnp
import numpy as np

import jax_fmha
from tests.support.released_programs.builders import (
    E4M3,
    E5M2,
    F16,
    F32,
    Program,
    by_suffix,
    coarse,
    inference,
    pages,
    pool,
    repeating,
    rotary,
    state,
    step,
)

TABLE = [[4, 1, 2], [0, 5, 3]]


def step_with_drafts(rng):
    """The decode kernel alone, with a tree of drafts and a rotation of half of each head."""
    pools = tuple(coarse(rng, (2, 6, 8, 2, 32), F16))
    traced = {
        "rotary": rotary(rng, 24, 16),
        "draft_parents": np.int32([[-1, 0, 0, 1], [-1, -1, 1, 2]]),
        "sinks": np.float32([2, 0, -1, 4]),
        "scale": np.float32(0.25),
    }
    options = {"traced": traced, "logits_soft_cap": 2.0, "local_window_size": (12, 0)}
    return step(rng, (2, 4), (4, 2), 32, pools, TABLE, [22, 10], F16, **options)


def step_with_a_prompt(rng):
    """A prompt for the families' kernels and a token for the decode kernel, in an int8 cache."""
    pools = tuple(pool(rng, (6, 2, 8, 32), np.int8) for _ in range(2))
    traced = {
        "rotary": rotary(rng, 24, 32, interleaved=True),
        "positions": rng.integers(24, size=22),
        "query_offsets": np.int32([0, 19, 20]),
        "sinks": coarse(rng, 8, F32, mean=2),
    }
    return step(rng, (22,), (8, 2), 32, pools, TABLE, [23, 10], traced=traced, page_layout="HND")


def step_hpnd(rng):
    """Keys and values differ in their type and in their kind of scales."""
    pools = pool(rng, (2, 6, 8, 32), E5M2, [0.5, 2], 0), pool(rng, (2, 6, 8, 32), E4M3)
    return step(rng, (2,), (4, 2), 32, pools, TABLE, [22, 9], F16, page_layout="HPND")


def step_2nhd(rng):
    joint = pool(rng, (6, 2, 8, 2, 32), E4M3, [0.5, 2], 1)
    options = {"traced": {"alibi_slopes": np.float32([0.3, 0.1, 0.02, 0])}, "page_layout": "2NHD"}
    return step(rng, (2, 2), (4, 2), 32, joint, TABLE, [22, 9], **options)


def step_2hnd(rng):
    joint = pool(rng, (6, 2, 2, 8, 32), np.int8)
    return step(rng, (2, 2), (4, 2), 32, joint, TABLE, [22, 9], page_layout="2HND")


def step_nh2d(rng):
    """In float32, which the decode kernel does not take."""
    joint, traced = coarse(rng, (6, 8, 4, 32), F32), {"rotary": rotary(rng, 24, 32)}
    options = {"traced": traced, "page_layout": "NH2D"}
    return step(rng, (2, 2), (4, 2), 32, joint, TABLE, [22, 9], F32, **options)


def paged_e4m3_output(rng):
    arrays = coarse(rng, (2, 3, 4, 64)), *coarse(rng, (2, 9, 8, 2, 64), E4M3)
    traced = {
        "out_scale": np.float32([0.02, 0.05, 0.03, 0.04]),
        "mask": rng.random((2, 3, 5)) < 0.6,
    }
    options = {"scales": {1: (0.7,), 2: ([2.5, 0.7],)}, "bounds": {"out": 0.045}, "out_dtype": E4M3}
    arrays = [*arrays, *pages(rng, [50, 13], 8, 9)]
    return inference("paged_attention", arrays, traced=traced, **options)


def fixed_splits(rng):
    """`reproducible` splits the keys of a prompt, and those of a decoding sequence."""
    arrays = coarse(rng, (11, 8, 32)), *coarse(rng, (2, 12, 16, 1, 32))
    options = {"traced": {"query_offsets": np.int32([0, 10, 11])}, "reproducible": True}
    return inference("paged_attention", [*arrays, *pages(rng, [4300, 2100], 16, 12)], **options)


def paged_head_512(rng):
    arrays = coarse(rng, (2, 4, 512)), *repeating(rng, (2, 4, 8, 1, 512))
    return inference("paged_attention", [*arrays, *pages(rng, [45, 7], 8, 4)])


def latent_decode(rng):
    arrays = repeating(rng, (2, 4, 576)), repeating(rng, (3, 16, 576))
    options = {"scale": 0.05, "local_window_size": (40, 0)}
    return inference("paged_mla_attention", [*arrays, *pages(rng, [70, 21], 16, 3)], **options)


def latent_drafts(rng):
    """Over 16 rows, which Hopper's own kernel takes, and a scale for each token."""
    arrays = repeating(rng, (2, 3, 6, 576)), repeating(rng, (3, 16, 576), E4M3)
    traced = {"draft_parents": np.int32([-1, 0, 0]), "sinks": coarse(rng, 6, F32, mean=3)}
    options = {"scales": {1: (rng.uniform(0.5, 1.5, (3, 16)), 1)}, "scale": 0.05, "traced": traced}
    return inference("paged_mla_attention", [*arrays, *pages(rng, [70, 21], 16, 3)], **options)


def bad_page(rng):
    """A live page outside the pool makes NaN of its sequence, and of no other."""

    def program(api, *arrays):
        out, lse = api.paged_attention(*arrays, return_lse=True)
        return {"out": out[0], "lse": lse[0], "is_nan": [jnp.isnan(out), jnp.isnan(lse)]}

    arrays = coarse(rng, (2, 4, 32)), *coarse(rng, (2, 4, 8, 2, 32))
    metadata = np.int32([[2, 0, -1], [1, 4, 3]]), np.int32([12, 20])
    return Program(program, (*arrays, *metadata), {"is_nan.0": 0, "is_nan.1": 0})


def symbolic_paged(rng):
    arrays = coarse(rng, (3, 4, 32)), *coarse(rng, (2, 7, 16, 2, 32))
    program = inference("paged_attention", [*arrays, *pages(rng, [700, 0, 37], 16, 7)])
    return program._replace(shapes=(["b, ...", "p, ...", "p, ...", "b, m", "b"], None, None))


def pytrees(rng):
    """Its signature holds each class that can be serialized. No static field has its default."""

    def program(api, query, keys, values, tables, levels):
        query = jax_fmha.apply_rotary(query, tables, jnp.arange(3))
        options = {"page_layout": "HND", "return_lse": True}
        return state(api.cascade_attention(query, keys, values, levels, **options))

    shared, own = ([0, 3], [[0, 1]], [16]), ([0, 1, 3], [[2], [3]], [5, 8])
    levels = [jax_fmha.CascadeLevel(*map(np.int32, each)) for each in (shared, own)]
    pools = pool(rng, (4, 2, 8, 32), np.int8), pool(rng, (4, 2, 8, 32), E4M3, [0.6, 1.3], -3)
    inputs = coarse(rng, (3, 4, 32)), *pools, rotary(rng, 3, 32, interleaved=True), levels
    return Program(program, inputs, keeps_pytrees=True)


PROGRAMS = by_suffix(
    *(step_with_drafts, step_with_a_prompt, step_hpnd, step_2nhd, step_2hnd, step_nh2d),
    *(paged_e4m3_output, fixed_splits, paged_head_512, latent_decode, latent_drafts),
    *(bad_page, symbolic_paged, pytrees),
)
