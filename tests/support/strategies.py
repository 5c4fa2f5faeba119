"""Hypothesis strategies for attention problems."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from tests.support.batches import Batch
from tests.support.inputs import normal, with_a_sink, with_offsets
from tests.support.options import random_mask, random_ranges, random_runs

TOKENS = st.sampled_from([1, 63, 64, 65, 127, 129, 257]) | st.integers(1, 400)
SIZES = st.sampled_from([32, 64, 96, 128, 192, 256]) | st.integers(1, 256)
WINDOW_SIDE = st.none() | st.integers(0, 300)


@st.composite
def problems(draw, is_square=False):
    """The keywords of `attention_inputs`, and options. Square ones fit into one packed array."""
    batch, queries = draw(st.integers(1, 3)), draw(TOKENS)
    keys = queries if is_square else draw(TOKENS)
    key_heads, head_size = draw(st.integers(1, 2)), draw(SIZES)
    shapes = {
        "batch": (batch,),
        "queries": queries,
        "keys": keys,
        "heads": (key_heads * draw(st.integers(1, 5)), key_heads),
        "sizes": (head_size, head_size if is_square else draw(st.just(head_size) | SIZES)),
        "dtype": draw(st.sampled_from([jnp.float16, jnp.bfloat16])),
        "spread": draw(st.sampled_from([1, 3, 8])),
    }

    def per_batch(low, high):
        return st.lists(st.integers(low, high), min_size=batch, max_size=batch)

    optional = {
        "is_causal": st.booleans(),
        "local_window_size": st.tuples(WINDOW_SIDE, WINDOW_SIDE),
        "query_seq_lengths": per_batch(0, queries),
        "key_value_seq_lengths": per_batch(0, keys),
        "first_query_position": st.just(keys - queries) | per_batch(-queries, keys),
        "scale": st.sampled_from([-0.05, 0.0, 0.02]),
    }
    return shapes, draw(st.fixed_dictionaries({}, optional=optional))


@st.composite
def sequence_batches(draw):
    """A `Batch`, and mask options for it."""
    counts = (
        st.sampled_from([0, 1, 1, 2, 31, 64, 65, 150]),
        st.sampled_from([0, 1, 63, 128, 129, 900]),
    )
    lengths = draw(st.lists(st.tuples(*counts), min_size=1, max_size=6))
    key_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 4]))
    batch = Batch(
        lengths,
        (key_heads * group, key_heads),
        draw(st.sampled_from([(8, 8), (64, 64), (80, 128), (192, 128), (136, 256)])),
        draw(st.sampled_from([jnp.float16, jnp.bfloat16])),
        spare=draw(st.sampled_from([0, 1, 200])),
    )
    if len(lengths) > 1 and draw(st.booleans()):
        batch.spoil(draw(st.integers(0, len(lengths) - 1)))
    window = draw(WINDOW_SIDE), draw(WINDOW_SIDE)
    return batch, {"is_causal": draw(st.booleans()), "local_window_size": window}


SEEDS = st.integers(0, 99)
BLOCKS = st.sampled_from([1, 50, 140])
DROPOUT = st.just({}) | st.fixed_dictionaries(
    {
        "dropout_rate": st.sampled_from([0.1, 0.6]),
        "dropout_rng": SEEDS.map(jax.random.key),
        "broadcast_dropout": st.booleans(),
    }
)


def _shared_options(rows, keys, heads, sequences, dtype):
    def per_head(spread):
        return SEEDS.map(lambda seed: normal(heads, dtype, seed=seed, spread=spread))

    return {
        "key_ranges": SEEDS.map(lambda seed: random_ranges(rows, keys, seed)),
        "global_keys": st.lists(st.integers(0, keys), min_size=sequences, max_size=sequences),
        "logits_soft_cap": st.sampled_from([1.0, 30.0]),
        "alibi_slopes": per_head(0.05),
        "sinks": per_head(3),
    }


@st.composite
def dense_options(draw, shapes):
    """Mask and score options for the keywords of `attention_inputs`."""
    (batch,), queries, keys = shapes["batch"], shapes["queries"], shapes["keys"]
    heads = shapes["heads"][0]
    broadcast = st.tuples(*(st.sampled_from([size, 1]) for size in (batch, heads, queries, keys)))

    def segments(count, seed):
        return tuple(random_runs((batch, tokens), count, seed) for tokens in (queries, keys))

    def padding(shape, block, seed):
        lowest = jnp.finfo(shapes["dtype"]).min
        return np.where(random_mask(shape, block, seed), 0, lowest).astype(shapes["dtype"])

    optional = _shared_options((batch, queries), keys, heads, batch, shapes["dtype"]) | {
        "segment_ids": st.builds(segments, st.integers(1, 5), SEEDS),
        "mask": st.builds(random_mask, broadcast, BLOCKS, SEEDS),
        "bias": st.builds(normal, broadcast, st.sampled_from([shapes["dtype"], np.float32]))
        | st.builds(padding, broadcast, BLOCKS, SEEDS),
    }
    return draw(st.fixed_dictionaries({}, optional=optional)) | draw(DROPOUT)


# Their number, layout and strategy. None stands for ring_attention.
TOKEN_SHARDS = st.tuples(
    st.sampled_from([2, 3, 1]),
    st.sampled_from(["contiguous", "zigzag"]),
    st.sampled_from([None, "all_gather", "all_to_all", "ring", "auto"]),
)

# Changes that make inputs like a trained model's.
TRAITS = st.sampled_from([tuple, with_a_sink, with_offsets])


def sequence_options(batch):
    rows, heads, _ = batch.query.shape
    shapes = st.tuples(st.just(rows), st.sampled_from([1, 7, 33, 300]))
    keys = max(*batch.lengths, 1)
    optional = _shared_options(rows, keys, heads, len(batch.lengths), batch.query.dtype)
    optional["mask"] = st.builds(random_mask, shapes, BLOCKS, SEEDS)
    return st.fixed_dictionaries({}, optional=optional)
