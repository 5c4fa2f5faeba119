"""The programs of 0.2.0 for top-k attention and its indexer."""

import numpy as np

import jax_fmha
from tests.support.released_programs.builders import (
    E4M3,
    F16,
    F32,
    Program,
    both_passes,
    by_suffix,
    coarse,
    draw,
    inference,
    pages,
    pool,
    repeating,
    step,
    training,
)


def listed_tokens(rng):
    """Some entries are negative, repeated, or past the length."""
    traced = {
        "key_indices": rng.integers(-2, 40, (2, 9, 2, 14)),
        "key_value_seq_lengths": np.int32([37, 25]),
        "first_query_position": np.int32([28, 12]),
    }
    learned = {"sinks": np.float32([2, 0, -1, 3]), "scale": np.float32(0.25)}
    options = {"learned": learned, "traced": traced, "is_causal": True, "logits_soft_cap": 2.0}
    options["dlse"] = coarse(rng, (2, 9, 4), F32, mean=2)
    return training("sparse_attention", draw(rng, (2,), (9, 37), (4, 2), (32, 32)), **options)


def listed_blocks(rng):
    """The KV heads share their lists, and the backward pass takes the pairs sorted by block."""
    options = {"traced": {"key_indices": rng.integers(-1, 6, (1, 11, 1, 3))}, "block_size": 8}
    return training("sparse_attention", draw(rng, (1,), (11, 45), (4, 2), (64, 32), F16), **options)


def listed_reproducibly(rng):
    """dK and dV are summed in integers."""
    options = {"traced": {"key_indices": rng.integers(10, size=(9, 1, 5))}, "block_size": 3}
    options |= {"is_causal": True, "first_query_position": 20, "reproducible": True}
    return training("sparse_attention", draw(rng, (), (9, 29), (2, 1), (32, 32)), **options)


def listed_latents(rng):
    """They are wide enough for Hopper's own kernels."""

    def program(api, learned, lists, dout):
        def attend(query, latents, **options):
            return api.sparse_attention(query, latents, None, lists, value_dim=512, **options)

        return both_passes(attend, learned, dout)

    learned = {"query": coarse(rng, (3, 4, 576)), "latents": coarse(rng, (12, 1, 576))}
    return Program(program, (learned, rng.integers(-1, 12, (3, 1, 7)), coarse(rng, (3, 4, 512))))


def listed_step(rng):
    pools = pool(rng, (6, 8, 2, 32), np.int8), pool(rng, (6, 8, 2, 32), E4M3, [0.5, 2])
    traced = {
        "key_indices": rng.integers(-1, 11, (6, 2, 6)),
        "query_offsets": np.int32([0, 4, 5]),
        "alibi_slopes": np.float32([0.3, 0.1, 0.02, 0]),
        "sinks": np.float32([2, 0, -1, 3]),
        "scale": np.float32(0.25),
    }
    table = [[4, 1, 2], [0, 5, 3]]
    return step(rng, (6,), (4, 2), 32, pools, table, [22, 10], traced=traced, block_size=2)


def listed_latent_pages(rng):
    """Lists long enough to split."""
    arrays = repeating(rng, (2, 4, 576)), repeating(rng, (3, 16, 576), E4M3)
    options = {"scales": {1: (0.7,)}, "scale": 0.05}
    options["traced"] = {"key_indices": rng.integers(-1, 400, (2, 260))}
    return inference("paged_mla_attention", [*arrays, *pages(rng, [400, 90], 16, 3)], **options)


def indexer(rng, query, key, *, traced=(), **options):
    """Every score is exact, even in Hopper's FP8 products, so the lists are too."""

    def program(api, query, key, weights, traced):
        return {"lists": api.top_k_keys(query, key, weights, **traced, **options)}

    weights = coarse(rng, query.shape[:-1], F32)
    return Program(program, (query, key, weights, dict(traced)), {"lists": 0})


def by_token(rng, shape, dtype=E4M3):
    scales = np.float32(2.0 ** rng.integers(-1, 2, shape[:-1]))
    return jax_fmha.Quantized((2 * coarse(rng, shape)).astype(dtype), scales, block_size=1)


def indexer_16_bits(rng):
    query, key = coarse(rng, (2, 9, 4, 32)), coarse(rng, (2, 90, 32))
    return indexer(rng, query, key, k=12, first_query_position=7)


def indexer_e4m3(rng):
    traced = {
        "key_value_seq_lengths": np.int32([90, 43]),
        "first_query_position": np.int32([81, 38]),
    }
    return indexer(
        rng, by_token(rng, (2, 9, 4, 32)), by_token(rng, (2, 90, 32)), k=12, traced=traced
    )


def indexer_pages(rng):
    table, lengths = pages(rng, [70, 0, 9], 8, 12)
    traced = {"page_table": table, "key_value_seq_lengths": lengths}
    traced["query_offsets"] = np.int32([0, 5, 5, 7])
    query, key = coarse(rng, (8, 4, 32), F16), by_token(rng, (12, 8, 32), np.int8)
    return indexer(rng, query, key, k=12, traced=traced, is_causal=False)


PROGRAMS = by_suffix(
    *(listed_tokens, listed_blocks, listed_reproducibly, listed_latents),
    *(listed_step, listed_latent_pages, indexer_16_bits, indexer_e4m3, indexer_pages),
)
