"""The programs of 0.1.0."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fmha
from tests.integration.test_released import cpu_mesh
from tests.support.released_programs.builders import (
    BF16,
    E4M3,
    EIGHT_BITS,
    F16,
    F32,
    SAGE,
    Program,
    along_ring,
    both_passes,
    by_suffix,
    coarse,
    dense,
    draw,
    inference,
    pages,
    repeating,
    ring_training,
    state,
    training,
)


def head_32(rng):
    """Several tiles, whose key gradients are shared out by head and by token."""
    return dense(rng, (1,), (140, 140), (2, 1), (32, 32), is_causal=True)


def head_64(rng):
    traced = {
        "query_seq_lengths": np.int32([9, 14]),
        "key_value_seq_lengths": np.int32([20, 11]),
        "first_query_position": np.int32([7, -3]),
    }
    return dense(rng, (2,), (14, 20), (4, 2), (64, 64), F16, traced=traced, is_causal=True)


def head_96(rng):
    options = {"local_window_size": (9, 3), "first_query_position": 5, "scale": -0.15}
    return dense(rng, (1,), (18, 25), (2, 2), (96, 96), **options)


def head_128(rng):
    return dense(rng, (), (33, 20), (2, 1), (128, 128), reproducible=True)


def head_192_128(rng):
    return dense(rng, (1,), (17, 17), (2, 2), (192, 128), is_causal=True)


def head_192(rng):
    return dense(rng, (1,), (12, 19), (2, 1), (192, 192), F16)


def head_256(rng):
    return dense(rng, (1,), (12, 15), (2, 1), (256, 256), is_causal=True, first_query_position=3)


def stacked(rng):
    arrays = coarse(rng, (2, 19, 3, 2, 32)), coarse(rng, (2, 19, 2, 32))
    return training("packed_qkv_attention", arrays, is_causal=True)


def grouped(rng):
    arrays = coarse(rng, (2, 13, 2, 5, 32)), coarse(rng, (2, 13, 6, 32))
    return training("packed_qkv_attention", arrays, layout="grouped")


def key_value(rng):
    shapes = (2, 11, 4, 32), (2, 21, 2, 2, 32), (2, 11, 4, 32)
    return training("packed_kv_attention", [coarse(rng, shape, F16) for shape in shapes])


def every_option(rng):
    """The cotangent of `lse` has a mean, so that the sums over a head's rows do not cancel."""
    learned = {
        "bias": coarse(rng, (2, 4, 21, 37)),
        "alibi_slopes": np.float32([0.1, 0.02, 0, -0.05]),
        "sinks": np.float32([2, 0, -1, 4]),
        "scale": np.float32(0.25),
    }
    traced = {
        "mask": rng.random((2, 1, 21, 37)) < 0.7,
        "segment_ids": (rng.integers(2, size=(2, 21)), np.arange(37) // np.int32([[15], [22]])),
        "dropout_rng": np.uint32([3, 8]),
    }
    options = {"dropout_rate": 0.2, "out_dtype": F32}
    options["dlse"] = coarse(rng, (2, 21, 4), F32, mean=2)
    return dense(rng, (2,), (21, 37), (4, 2), (32, 32), learned=learned, traced=traced, **options)


def other_options(rng):
    start = rng.integers(4, 20, (2, 17))
    traced = {
        "key_ranges": (start, start + 9),
        "global_keys": np.int32([3, 1]),
        "dropout_rng": np.uint32([5, 1]),
    }
    options = {"logits_soft_cap": 1.5, "dropout_rate": 0.3, "broadcast_dropout": True}
    options["learned"] = {"bias": coarse(rng, (2, 1, 30), F32)}
    return dense(rng, (2,), (17, 30), (2, 1), (64, 64), F16, traced=traced, **options)


def ragged(rng):
    """With an empty sequence, and spare rows and keys."""
    offsets = {"query_offsets": [0, 5, 5, 72, 76], "key_value_offsets": [0, 9, 12, 85, 89]}
    traced = {name: np.int32(each) for name, each in offsets.items()}
    arrays = draw(rng, (), (80, 92), (2, 1), (32, 32))
    return training("ragged_attention", arrays, traced=traced, is_causal=True)


def ragged_options(rng):
    traced = {
        "query_offsets": np.int32([0, 7, 30, 41]),
        "mask": rng.random((41, 6)) < 0.6,
        "global_keys": np.int32([1, 3, 0]),
        "dropout_rng": np.uint32([2, 9]),
    }
    options = {"local_window_size": (6, 2), "dropout_rate": 0.1}
    options["alibi_slopes"] = np.float32([0.3, 0.1, 0.02, 0])
    arrays = draw(rng, (), (41, 41), (4, 2), (32, 32))
    return training("ragged_attention", arrays, traced=traced, **options)


def split_keys(rng):
    arrays = [coarse(rng, (2, 3, 4, 64)), *repeating(rng, (2, 2, 1100, 2, 64))]
    traced = {"key_value_seq_lengths": np.int32([1100, 600]), "sinks": np.float32([7, 0, 5, 6])}
    return inference("dot_product_attention", arrays, traced=traced)


def paged_split(rng):
    arrays = coarse(rng, (3, 4, 128)), *repeating(rng, (2, 20, 16, 2, 128))
    return inference("paged_attention", [*arrays, *pages(rng, [1500, 0, 37], 16, 20)])


def paged_heads_first(rng):
    arrays = coarse(rng, (26, 4, 64), F16), *coarse(rng, (2, 12, 2, 5, 64), F16)
    traced = {"query_offsets": np.int32([0, 20, 20, 24]), "mask": rng.random((26, 4)) < 0.6}
    options = {"page_layout": "HND", "local_window_size": (17, 0), "logits_soft_cap": 2.0}
    arrays = [*arrays, *pages(rng, [31, 0, 44], 5, 12)]
    return inference("paged_attention", arrays, traced=traced, **options)


def paged_e4m3(rng):
    arrays = coarse(rng, (2, 3, 4, 64)), *coarse(rng, (2, 9, 2, 8, 64), E4M3)
    scales = {1: ([0.6, 1.3], None, -3), 2: ([2.5, 0.7], None, -3)}
    arrays = [*arrays, *pages(rng, [50, 13], 8, 9)]
    return inference("paged_attention", arrays, scales=scales, page_layout="HND")


def latent(rng):
    """Over 16 rows, which Hopper's own kernel takes, and keys enough to split."""
    arrays = repeating(rng, (2, 17, 576)), repeating(rng, (5, 16, 576))
    return inference("paged_mla_attention", [*arrays, *pages(rng, [765, 21], 16, 5)], scale=0.05)


def latent_e4m3(rng):
    arrays = coarse(rng, (2, 4, 576)), repeating(rng, (5, 16, 576), E4M3)
    options = {"scales": {1: (0.7,)}, "scale": 0.05, "value_dim": 448}
    return inference("paged_mla_attention", [*arrays, *pages(rng, [19, 70], 16, 5)], **options)


def e4m3(rng):
    arrays = draw(rng, (2,), (13, 40), (4, 2), (64, 64), E4M3)[:3]
    scales = {0: ([0.5, 1.2, 0.8, 1],), 1: ([1.3, 0.6],), 2: (3,)}
    options = {"is_causal": True, "first_query_position": 27}
    return inference("dot_product_attention", arrays, scales=scales, bounds=EIGHT_BITS, **options)


def int8_blocks(rng):
    """Neighbouring scales differ enough for one token in the wrong block to show."""
    query, (key, value) = coarse(rng, (2, 10, 2, 128)), repeating(rng, (2, 2, 150, 2, 128))
    arrays = np.int8(query * 24), np.int8(key * 24), value.astype(E4M3)
    scales = {
        0: (rng.uniform(0.5, 1.3, (2, 3, 2)) / 24, 4),
        1: (rng.uniform(0.7, 1.3, (2, 2, 2)) * [[0.4], [1.6]] / 24, 128),
        2: (rng.uniform(0.7, 1.3, (2, 3, 2)) * [[1], [8], [0.5]], 64),
    }
    options = {"scales": scales, "bounds": EIGHT_BITS, "out_dtype": F16}
    return inference("dot_product_attention", arrays, **options)


def e4m3_output(rng):
    arrays = draw(rng, (2,), (13, 40), (4, 2), (64, 64), E4M3)[:3]
    options = {"traced": {"out_scale": np.float32([0.02, 0.05, 0.03, 0.04])}, "out_dtype": E4M3}
    return inference("dot_product_attention", arrays, bounds=EIGHT_BITS | {"out": 0.045}, **options)


def e4m3_totals(rng):
    """Unsplit, so that the sums do go through the o_accum scratch."""
    arrays = [coarse(rng, (9, 2, 256), E4M3), *repeating(rng, (2, 2300, 1, 256), E4M3)]
    return inference("dot_product_attention", arrays, bounds=EIGHT_BITS, reproducible=True)


def sage(rng):
    query, key, value, _ = draw(rng, (2,), (13, 140), (4, 2), (32, 32), F16)
    arrays = query, key + coarse(rng, (2, 1, 2, 32), F16), value
    traced = {"key_value_seq_lengths": np.int32([140, 75])}
    return inference("sage_attention", arrays, traced=traced, bounds=SAGE)


def merges(rng):
    def program(api, outs, lses, where, offsets):
        return {
            "pair": state(api.merge_state(outs[0], lses[0], outs[1], lses[1], where=where)),
            "list": state(api.merge_states(list(outs[:3]), list(lses[:3]), out_dtype=F32)),
            "groups": state(api.merge_states(outs, lses, offsets=offsets)),
            "sum": api.sum_states(outs),
        }

    arrays = coarse(rng, (6, 5, 3, 40)), coarse(rng, (6, 5, 3), F32)
    return Program(program, (*arrays, np.arange(5) % 3 > 0, np.int32([0, 2, 2, 6])))


def mapped(rng):
    """Keys vary along one mapped axis and values along the other, so both are shared."""

    def program(api, learned, lengths, dout):
        def attend(query, key, value, bias, length):
            options = {"key_value_seq_lengths": length, "return_lse": True}
            return api.dot_product_attention(query, key, value, bias, **options)

        twice = jax.vmap(jax.vmap(attend, (0, 0, None, None, 0)), (0, None, 0, 0, None))
        return both_passes(
            lambda query, key, value, bias, **_: twice(query, key, value, bias, lengths),
            learned,
            dout,
        )

    query, key, value, dout = draw(rng, (2, 3), (9, 14), (4, 2), (20, 36))
    learned = {"query": query, "key": key[0], "value": value[:, 0]}
    learned["bias"] = coarse(rng, (2, 1, 9, 14))
    return Program(program, (learned, np.int32([14, 5, 11]), dout))


def sharded_mesh(rng):
    """XLA partitions the calls, and the bias is shared by the batch."""
    function, inputs, *_ = dense(
        *(rng, (2,), (15, 22), (4, 2), (32, 32)),
        learned={"bias": coarse(rng, (4, 15, 22))},
        traced={"key_value_seq_lengths": np.int32([22, 13])},
    )

    def place(array):
        spec = P("data", None, "model") if array.ndim == 4 else P()
        return jax.lax.with_sharding_constraint(array, NamedSharding(cpu_mesh(), spec))

    return Program(lambda api, *inputs: function(api, *jax.tree.map(place, inputs)), inputs)


def ring_mesh(rng):
    axes = ("data", "model")
    spread = jax.shard_map(mesh=cpu_mesh(), in_specs=P(None, axes), out_specs=P(None, axes))
    return ring_training(rng, (1,), 64, spread, axis_name=axes, is_causal=True, layout="zigzag")


def ring(rng):
    return ring_training(rng, (3,), 16, along_ring, axis_name="ring", local_window_size=(20, 5))


def every_target(rng):
    def program(api, query, key, value, lengths):
        tokens = jnp.arange(144)

        def train(query, key, value, bias, slopes):
            return api.dot_product_attention(
                *(query, key, value, bias, (tokens[:, None] + tokens) % 7 > 0),
                is_causal=True,
                key_value_seq_lengths=lengths,
                segment_ids=jnp.stack([tokens // 100] * 2),
                logits_soft_cap=9.0,
                alibi_slopes=slopes,
                sinks=jnp.ones(4),
                dropout_rate=0.1,
                dropout_rng=jax.random.key(0),
            )

        learned = jnp.sin(tokens.astype(F32))[None], jax_fmha.alibi_slopes(4)
        learned = (each.astype(BF16).astype(query.dtype) for each in learned)
        out, pull_back = jax.vjp(train, query, key, value, *learned)
        pools = [each.reshape(18, 16, 2, 64) for each in (key, value)]
        table = jnp.arange(18).reshape(2, 9)
        states = [
            api.paged_attention(query[:, 0], *each, table, lengths, return_lse=True)
            for each in (pools, map(api.quantize, pools))
        ]
        offsets = jnp.array([0, 9, 130])
        return (
            out,
            pull_back(query),
            api.merge_state(*states[0], *states[1])[0],
            api.ragged_attention(query[0], key[0], value[0], offsets, is_causal=True),
            api.sage_attention(query, key, value, is_causal=True),
        )

    query, key, value, _ = draw(rng, (2,), (144, 144), (4, 2), (64, 64))
    # This max keeps `quantize` away from ties, which a GPU's division might break the other way.
    key[0, 0, :, 0] = value[0, 0, :, 0] = 167 / 32
    return Program(program, (query, key, value, np.int32([144, 70])), {"4": SAGE["out"]})


PROGRAMS = {"": every_target} | by_suffix(
    *(head_32, head_64, head_96, head_128, head_192_128, head_192, head_256),
    *(stacked, grouped, key_value, every_option, other_options, ragged, ragged_options),
    *(split_keys, paged_split, paged_heads_first, paged_e4m3, latent, latent_e4m3),
    *(e4m3, int8_blocks, e4m3_output, e4m3_totals, sage),
    *(merges, mapped, sharded_mesh, ring_mesh, ring),
)
