"""`BlockMask` and its constructors, against brute force."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_fmha import BlockMask, and_masks, create_block_mask, dot_product_attention, or_masks
from tests.support.mask_functions import (
    assert_is,
    brute_force,
    causal,
    document_ids,
    documents,
    held,
    stripes,
    unpacked,
)


def test_a_call_at_another_position_raises():
    def attend(built, called, mask_mod=lambda b, h, q, kv: kv <= q):
        mask = create_block_mask(mask_mod, 5, 40, first_query_position=built)
        query, key = jnp.ones((5, 1, 8)), jnp.ones((40, 1, 8))
        options = {"block_mask": mask, "first_query_position": called, "return_lse": True}
        return dot_product_attention(query, key, key, scale=0, **options)[1][0, 0]

    for built in (0, 34):
        with pytest.raises(
            ValueError, match=f"^block_mask .*position={built}, but the call has 35"
        ):
            attend(built, 35)
    np.testing.assert_allclose([attend(35, 35), attend(35, 0)], np.log(36), 1e-6)
    np.testing.assert_allclose(attend(0, 35, lambda b, h, q, kv: kv < 9), np.log(9), 1e-6)


def test_masks_for_other_positions_have_one_structure():
    masks = [
        create_block_mask(lambda b, h, q, kv: kv <= q, 5, 40, first_query_position=position)
        for position in (0, 35)
    ]
    assert jax.tree.structure(masks[0]) == jax.tree.structure(masks[1])


@pytest.mark.parametrize("room", [None, "little_room"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 1100), (130, 130), (513, 700)])
def test_edge_blocks(request, room, queries, keys):
    if room:
        request.getfixturevalue(room)
    keep = held(np.arange(max(queries, keys)) != 3)

    def mask_mod(b, h, q, kv):
        return keep[q] & keep[kv] & (kv <= q + 300 * h + 40 * b)

    mask = create_block_mask(mask_mod, queries, keys, batch=2, heads=3)
    expected = brute_force(mask_mod, queries, keys, 2, 3)
    assert_is(mask, expected)
    np.testing.assert_array_equal(unpacked(mask._blocks, queries, keys), expected)


def test_one_hidden_pair_in_the_middle_of_a_block(little_room):
    mask = create_block_mask(lambda b, h, q, kv: (q != 200) | (kv != 317), 600, 600)
    expected = np.ones((1, 1, 600, 600), bool)
    expected[..., 200, 317] = False
    assert_is(mask, expected)


def test_a_batch_shape_and_positions():
    def mask_mod(b, h, q, kv):
        return (q >= kv) & (kv >= 10 * b)

    first = [[0, 5, -7], [100, 200, 9]]
    mask = create_block_mask(mask_mod, 40, 300, batch=(2, 3), first_query_position=first)
    expected = [brute_force(mask_mod, 40, 300, 6, 1, n)[b] for b, n in enumerate(np.ravel(first))]
    assert_is(mask, np.reshape(expected, (2, 3, 1, 40, 300)))
    np.testing.assert_array_equal(brute_force(mask.as_mask_mod(), 40, 300, 6), expected)


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_masks(shape):
    batch, queries, keys = shape
    mask = create_block_mask(causal, queries, keys, batch=batch)
    assert mask.to_dense().shape == (batch, 1, queries, keys)
    assert mask.density == 0
    assert "BlockMask" in repr(mask)


def test_a_concrete_mask_gets_all_its_bits(little_room):
    mask = create_block_mask(stripes, 640, 900)
    found, graph, captured = mask.for_call((), 1, 640, 900)
    assert (graph, captured) == (None, ())
    np.testing.assert_array_equal(unpacked(found, 640, 900), brute_force(stripes, 640, 900)[0])


def test_new_values_cause_no_compilation_and_keep_the_structure(caplog):
    def build(length):
        ids = held(np.arange(9000)[None] // length)
        return create_block_mask(documents(ids), 9000, 9000, batch=1)

    first = build(700)
    with jax.log_compiles():
        second = build(4000)
    assert "Compiling" not in caplog.text
    assert jax.tree.map(jnp.shape, first)._blocks == jax.tree.map(jnp.shape, second)._blocks
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert first.density != second.density


@pytest.mark.parametrize("room", [None, "little_room"])
def test_it_is_built_under_jit_and_vmap_and_passed_through_scan(request, room):
    if room:
        request.getfixturevalue(room)
    ids = document_ids(0, 3, 520).reshape(3, 1, 520)
    expected = np.stack([brute_force(documents(held(each)), 520, 520) for each in ids])
    masks = jax.jit(jax.vmap(lambda ids: create_block_mask(documents(ids), 520, 520, batch=1)))(ids)
    assert_is(masks, expected)
    _, dense = lax.scan(lambda _, mask: (None, mask.to_dense()), None, masks)
    np.testing.assert_array_equal(dense, expected)


def test_a_mask_of_values_with_gradients(little_room):
    def loss(x):
        mask = create_block_mask(lambda b, h, q, kv: x[q] > x[kv], 520, 520)
        return (mask.to_dense()[0, 0] * x).sum()

    np.testing.assert_array_equal(jax.grad(loss)(jnp.arange(520.0)), np.arange(520)[::-1])


@pytest.mark.parametrize("how", ["auto", "explicit", "passed to shard_map", "built in shard_map"])
def test_on_a_mesh(little_room, how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    ids, spec = document_ids(1, 2, 530), P("batch", "heads")

    def mask_mod(ids):
        return and_masks(documents(ids), lambda b, h, q, kv: q - kv < 200 * (h + 1))

    def build(ids):
        return create_block_mask(mask_mod(ids), 530, 530, batch=len(ids), heads=2)

    def sharded(function, in_specs, out_specs):
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)

    placed = jax.device_put(ids, NamedSharding(mesh, P("batch")))
    if how == "auto":
        dense = jax.jit(build, out_shardings=NamedSharding(mesh, spec))(placed).to_dense()
    elif how == "explicit":
        with jax.set_mesh(mesh):
            dense = jax.jit(build)(jax.reshard(placed, P())).to_dense()
    elif how == "passed to shard_map":
        dense = jax.jit(lambda ids: sharded(BlockMask.to_dense, spec, spec)(build(ids)))(placed)
    else:
        dense = jax.jit(sharded(build, P("batch"), P("batch")))(placed).to_dense()
    np.testing.assert_array_equal(dense, brute_force(mask_mod(held(ids)), 530, 530, 2, 2))


@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.parametrize("size", [(16, 16), (48, 128), (128, 128), (256, 80), (384, 256)])
def test_from_dense(little_room, size, mask_mod):
    shape = 2, 1, -(-600 // size[0]), -(-700 // size[1])
    visible = np.random.default_rng(0).random(shape) < 0.6
    visible[..., : shape[2] // 2, : shape[3] // 2] = True
    expected = visible.repeat(size[0], -2).repeat(size[1], -1)
    if mask_mod:
        expected &= np.tri(*expected.shape[-2:], dtype=bool)
    build = functools.partial(BlockMask.from_dense, block_size=size, mask_mod=mask_mod)
    assert_is(jax.jit(build)(visible), expected)
    found, _, _ = build(visible).for_call((2,), 4, 600, 700)
    assert found.table.shape == (2, 1, 5, 6)
    np.testing.assert_array_equal(unpacked(found, 600, 700), expected[..., :600, :700])


def test_whole_blocks_need_no_bits_and_no_loop():
    build = jax.jit(lambda indices: BlockMask.from_indices(indices, 2**16, block_size=(128, 256)))
    indices = np.zeros((1, 4, 512, 3), np.int32)
    assert "while" not in build.lower(indices).as_text()
    assert [each.shape for each in jax.tree.leaves(build(indices))] == [
        (1, 4, 512, 512),
        (1, 4, 1, 128, 4),
    ]


LISTS = [[0, 3, 3], [3, 1, 1], [2, 3, 2], [3, 3, 3]]


@pytest.mark.parametrize(
    "indices",
    [
        lambda: LISTS,
        lambda: np.array(LISTS, np.uint8),
        lambda: np.array(LISTS, np.uint64)[None, None],
        lambda: jnp.array(LISTS, jnp.int8),
        lambda: [[*row, -1, -(2**40)] for row in LISTS],
        lambda: held(np.array([[*row, 4, 2**32 - 1] for row in LISTS], np.uint32)),
        lambda: held([[*row, -1, -4] for row in LISTS]),
    ],
)
def test_from_indices(indices):
    visible = np.eye(4, dtype=bool) | (np.arange(4) == 3)
    mask = BlockMask.from_indices(indices(), 500)
    assert_is(mask, visible.repeat(128, 0).repeat(128, 1)[None, None, :, :500])
    assert mask.density == 7 / 16


def test_and_masks_and_or_masks():
    def early(b, h, q, kv):
        return kv < 3

    x, y = (brute_force(each, 9, 9) for each in (causal, early))
    np.testing.assert_array_equal(brute_force(and_masks(causal, early), 9, 9), x & y)
    np.testing.assert_array_equal(brute_force(or_masks(causal, early), 9, 9), x | y)
    assert create_block_mask(and_masks(), 9, 9).density == 1
    assert create_block_mask(or_masks(), 9, 9).density == 0


def test_repr():
    assert repr(create_block_mask(causal, 384, 384)).splitlines() == [
        "BlockMask(shape=(1, 1, 384, 384), density=0.667)",
        "│░░    │",
        "│██░░  │",
        "│████░░│",
    ]
    huge = BlockMask.from_dense(np.tri(2000, dtype=bool)[None].repeat(2, 0))
    assert len(repr(huge).splitlines()) == 33
    seen = []
    jax.eval_shape(lambda mask: seen.extend([repr(mask), repr(huge)]), huge)
    assert seen == ["BlockMask(shape=(1, 2, 256000, 256000), traced)", repr(huge)]
    assert "PartitionSpec" in repr(jax.tree.map(lambda _: "PartitionSpec", huge))


def test_it_fits_only_its_own_sizes():
    mask = create_block_mask(causal, 512, 512, batch=2, heads=4)
    for call, message in [
        (((2,), 4, 500, 500), "built for 512 queries and 512 keys, but the call has 500 and 500"),
        (((2,), 4, 512, 640), "but the call has 512 and 640"),
        (((3,), 4, 512, 512), r"batch of shape \(2,\), but the call's has shape \(3,\)"),
        (((), 4, 512, 512), "batch of shape"),
        (((2,), 8, 512, 512), "4 query heads, but the call has 8"),
    ]:
        with pytest.raises(ValueError, match=f"block_mask .*{message}"):
            mask.for_call(*call)
    shared = create_block_mask(causal, 512, 512, batch=1)
    assert shared.for_call((3, 2), 8, 512, 512)[0].table.shape == (1, 1, 1, 4, 4)

    by_head = BlockMask.from_dense([[True] * 4] * 4, mask_mod=lambda b, h, q, kv: q > h)
    assert by_head.for_call((3,), 1, 385, 512)[0].table.shape == (1, 1, 4, 4)
    with pytest.raises(ValueError, match="built for 385 to 512 queries"):
        by_head.for_call((3,), 1, 384, 512)
    with pytest.raises(ValueError, match="mask_mod that reads h, but the call has 2"):
        by_head.for_call((3,), 2, 512, 512)


def created(mask_mod=causal, q_len=8, **options):
    return lambda: create_block_mask(mask_mod, q_len, 8, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (created(None), TypeError, "mask_mod must be a function"),
        (created(lambda b, h, q, kv: q - kv), TypeError, "mask_mod must return a boolean"),
        (created(lambda b, h, q, kv: q[None] > 0), ValueError, "mask_mod must return a scalar"),
        (created(lambda b, h, q, kv: None), TypeError, "mask_mod must return a scalar"),
        (created(lambda b, h, q, kv: q > b), ValueError, "batch is None, but mask_mod reads b"),
        (created(lambda b, h, q, kv: q > h), ValueError, "heads is None, but mask_mod reads h"),
        (created(q_len=8.0), TypeError, "q_len must be an int"),
        (created(q_len=-1), ValueError, "q_len must lie from 0"),
        (created(batch=(2, None)), TypeError, "batch must be an int"),
        (created(heads=True), TypeError, "heads must be an int"),
        (created(first_query_position=[1, 2]), ValueError, "first_query_position must be a scalar"),
        (created(or_masks(lambda b, h, q, kv: q)), TypeError, "or_masks must return a boolean"),
        (lambda: create_block_mask(causal, 2**23, 2**23), ValueError, "at most 2..30 blocks"),
        (lambda: and_masks([causal]), TypeError, "and_masks must be a function"),
        (lambda: BlockMask.from_dense([[1]]), TypeError, "visible must be boolean"),
        (lambda: BlockMask.from_dense([True]), ValueError, "visible must have shape"),
        (lambda: BlockMask.from_dense([[True]], block_size=24), ValueError, "multiple of 16"),
        (lambda: BlockMask.from_dense([[True]], block_size=[16]), TypeError, "block_size must be"),
        (lambda: BlockMask.from_indices([[0.0]], 8), TypeError, "indices must hold integers"),
        (lambda: BlockMask.from_indices([[4]], 512), ValueError, "indices must be below 4"),
        (lambda: BlockMask.from_indices([[2**40]], 512), ValueError, f"holds {2**40}"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
