"""Draft trees, against each draft's path from the root as a sequence of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jax_fmha import append_and_attend, apply_rotary, paged_attention, paged_mla_attention
from tests.support.batches import Batch
from tests.support.caches import rotary_tables
from tests.support.inputs import normal
from tests.support.programs import assert_same
from tests.support.reference import assert_attention

# The second has two roots, and a child before its parent.
TREES = np.array([[-1, 0, 0, 1, 3, 2], [4, -1, 1, 0, -1, 3]])
OPTIONS = [
    {},
    {"local_window_size": (2, 0)},
    {"local_window_size": (40, 0), "sinks": np.float32([1, -2, 4, 0]), "global_keys": 3},
    {"alibi_slopes": np.float32([0.9, 0.1, 0, 0.4])},
    {
        "score_mod": Partial(
            lambda score, b, h, q, kv: score + (b + 1) * jnp.cos(1.0 * q + 2 * kv)
        ),
        "mask_mod": Partial(lambda b, h, q, kv: (q - kv) != 1),
    },
]


def path_to(draft, parents):
    return [] if draft < 0 else [*path_to(parents[draft], parents), draft]


def assert_trees(results, batch, trees, **options):
    out, lse = (np.asarray(each) for each in results)
    out, lse = out.reshape(-1, *out.shape[-2:]), lse.reshape(-1, lse.shape[-1])
    for index, ((rows, keys), parents) in enumerate(zip(batch.sequences(), trees, strict=True)):
        count = rows.stop - rows.start
        parents = parents if count <= len(parents) else np.arange(count) - 1
        for draft in range(0, count, 1 + count // 8):
            path = keys.stop - count + np.array(path_to(draft, parents))
            seen, row = (
                np.r_[keys.start : keys.stop - count, path],
                slice(rows.start + draft, rows.start + draft + 1),
            )
            own = {"first_query_position": len(seen) - 1, "first_element": index}
            assert_attention(
                (out[row], lse[row]),
                batch.query[row],
                batch.key[seen],
                batch.value[seen],
                **own,
                **options,
            )


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(options))
def test_a_tree_for_each_sequence(implementation, options):
    batch = Batch([(6, 300), (6, 8)])
    results = paged_attention(
        batch.query.reshape(2, 6, 4, 64),
        *batch.paged(16),
        draft_parents=jnp.asarray(TREES),
        return_lse=True,
        implementation=implementation,
        **options,
    )
    assert_trees(results, batch, TREES, **options)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
@pytest.mark.parametrize("options", [OPTIONS[1], OPTIONS[3]], ids=lambda options: " ".join(options))
def test_trees_beside_prompts(implementation, options, place):
    batch = Batch([(6, 70), (50, 60), (0, 0), (4, 4), (9, 20)], spare=3)
    trees = np.array([TREES[1], [9] * 6, [9] * 6, [-1, 0, 0, 1, 99, 99], [0] * 6])
    results = paged_attention(
        batch.query,
        *batch.paged(16),
        query_offsets=batch.query_offsets,
        draft_parents=place(trees),
        return_lse=True,
        implementation=implementation,
        **options,
    )
    assert_trees(results, batch, trees, **options)


@pytest.mark.parametrize("heads", [2, 32])
def test_one_tree_over_latents(implementation, heads):
    batch = Batch([(6, 150), (6, 6)], (heads, 1), (96, 96))
    pool, _, *metadata = batch.paged(16)
    batch.value, options = batch.key[..., :64], {"scale": 0.1, "local_window_size": (70, 0)}
    results = paged_mla_attention(
        batch.query.reshape(2, 6, heads, 96),
        pool[:, :, 0],
        *metadata,
        value_dim=64,
        draft_parents=TREES[1].tolist(),
        return_lse=True,
        implementation=implementation,
        **options,
    )
    assert_trees(results, batch, [TREES[1]] * 2, **options)


def test_a_tree_too_large_for_the_decode_kernel(implementation):
    parents = np.array([np.random.default_rng(draft).integers(-1, draft) for draft in range(40)])
    batch, options = Batch([(40, 200)]), {"local_window_size": (3, 0)}
    results = paged_attention(
        batch.query[None],
        *batch.paged(16),
        draft_parents=parents,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    assert_trees(results, batch, [parents], **options)


def test_a_mask_hides_more(implementation):
    batch = Batch([(6, 30)])
    attend = functools.partial(
        paged_attention, batch.query[None], *batch.paged(16), implementation=implementation
    )
    tree = np.array([np.isin(np.arange(6), path_to(draft, TREES[0])) for draft in range(6)])
    mask = np.random.default_rng(0).random((6, 9)) < 0.7
    both = mask & np.hstack([np.ones((6, 3), bool), tree])
    assert_same(attend(mask=mask, draft_parents=TREES[0]), attend(mask=both))


@pytest.mark.parametrize("size", [64, 10])
def test_drafts_are_rotated_by_their_depth(implementation, size):
    batch, rotary = Batch([(6, 40), (6, 6)]), rotary_tables(38, size)
    query, new = batch.query.reshape(2, 6, 4, 64), normal((2, 6, 2, 64), seed=7)
    *pools, table, lengths = batch.paged(16)
    depths = [[len(path_to(draft, tree)) - 1 for draft in range(6)] for tree in TREES]
    turned = [apply_rotary(each, rotary, lengths[:, None] - 6 + depths) for each in (query, new)]
    step = functools.partial(
        append_and_attend,
        value=new,
        pools=pools,
        page_table=table,
        key_value_seq_lengths=lengths,
        draft_parents=TREES,
        implementation=implementation,
    )
    assert_same(step(query, new, rotary=rotary)[0], step(*turned)[0])


def test_any_parents_on_the_device_are_safe(implementation):
    batch = Batch([(4, 30)])
    attend = functools.partial(
        paged_attention,
        batch.query[None],
        *batch.paged(16),
        local_window_size=(1, 0),
        implementation=implementation,
    )
    assert jnp.isfinite(jax.jit(attend)(draft_parents=jnp.array([1, 0, 2, 2**31 - 1]))).all()


@pytest.mark.parametrize(
    ("parents", "offsets", "message"),
    [
        (
            [-1, 0],
            None,
            r"must have shape \[B, T\] or \[T\] with page_table's B = 2 and query's T = 3",
        ),
        ([[-1, 0, 1]] * 3, None, r"must have shape \[B, T\]"),
        ([-1, 3, 0], None, "does not for draft 1 of sequence 0"),
        ([[-1, 0, 0], [-1, 2, 1]], None, "form no cycle, but does not for draft 1 of sequence 1"),
        ([-1.0, 0, 0], None, "must hold integers"),
        (
            [-1, 0, 0, -1, 0, 0],
            [0, 3, 6],
            "could be one tree for all sequences, or an entry for each",
        ),
    ],
)
def test_bad_arguments(parents, offsets, message):
    batch = Batch([(3, 9), (3, 5)])
    query = batch.query if offsets else batch.query.reshape(2, 3, 4, 64)
    with pytest.raises((TypeError, ValueError), match=f"draft_parents .*{message}"):
        paged_attention(query, *batch.paged(4), query_offsets=offsets, draft_parents=parents)
