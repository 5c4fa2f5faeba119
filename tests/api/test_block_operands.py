"""The blocks that a call makes of its masks, against brute force."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_fmha import BlockMask, create_block_mask, or_masks
from jax_fmha._ffi.block_operands import block_rounds
from jax_fmha._graph import trace
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla import blocks
from tests.support.mask_functions import (
    brute_force,
    by_block,
    causal,
    document_ids,
    documents,
    held,
    stripes,
    unpacked,
)


def call_of(queries, keys, mask_mod=None, block_mask=None, right=None, **more):
    """A call with one batch element and two query heads that share a KV head."""
    inputs = Inputs(jnp.zeros((1, queries, 2, 8)), *[jnp.zeros((1, keys, 8))] * 2)._replace(
        batch_index=jnp.zeros(1, jnp.int32), head_index=jnp.arange(2, dtype=jnp.int32)[None], **more
    )
    graph, captured = trace(mask_mod, *[jnp.int32] * 4) if mask_mod else (None, ())
    if block_mask is not None:
        found, graph, captured = block_mask.for_call((1,), 2, queries, keys)
        inputs = inputs._replace(mask_blocks=found)
    options = Options(None, right, 0, 1.0, np.dtype(np.float32), False, False, mask_mod=graph)
    return inputs._replace(mask_arrays=tuple(each[None] for each in captured)), options


def shown_in_rounds(inputs, options):
    """The pairs that the rounds show, each in just one, and the number of rounds."""
    sizes = inputs.query.shape[-3], inputs.keys

    @jax.jit
    def parts(inputs, number):
        rounds = block_rounds(inputs, options)
        return rounds.first, rounds.count, rounds.at(number)

    first, count, again = parts(inputs, 0)
    visible = unpacked(first, *sizes)
    np.testing.assert_array_equal(unpacked(again, *sizes), visible)
    as_plain_jax = jax.jit(blocks.visible_in)(first, *(np.arange(n, dtype=np.int32) for n in sizes))
    np.testing.assert_array_equal(np.swapaxes(as_plain_jax, -3, -2), visible)
    for number in range(1, 1 if count is None else int(count)):
        more = unpacked(parts(inputs, number)[2], *sizes)
        assert more.any()
        assert not (more & visible).any()
        visible |= more
    return visible, count


@pytest.mark.parametrize("shape", [(2, 300, 417), (1, 1, 417), (2, 300, 1), (1, 1, 1)])
def test_a_dense_mask_is_packed(shape):
    mask = np.random.default_rng(0).random((1, *shape)) < 0.5
    mask[..., 128:, 256:], mask[..., 256:, :128] = True, False
    inputs, options = call_of(300, 417, mask=held(mask))
    visible, count = shown_in_rounds(inputs, options)
    assert count is None
    np.testing.assert_array_equal(visible, np.broadcast_to(mask, visible.shape))
    table = block_rounds(inputs, options).first.table
    np.testing.assert_array_equal([table == 1, table != 0], by_block(mask))


@pytest.mark.parametrize("mask_shape", [None, (1, 1, 1, 800), (1, 2, 650, 800)])
@pytest.mark.parametrize("form", ["mask_mod", "traced", "concrete"])
def test_rounds_together_are_the_mask(little_room, form, mask_shape):
    def mask_mod(b, h, q, kv):
        return stripes(b, h, q + h, kv) | (kv < 128)

    def build():
        return create_block_mask(mask_mod, 650, 800, heads=2, first_query_position=3)

    mask = mask_shape and np.random.default_rng(0).random(mask_shape) < 0.9
    more = {"mask": mask, "first_query_position": held([3 if form == "mask_mod" else 1])}
    if form == "mask_mod":
        call = call_of(650, 800, mask_mod, **more)
    else:
        call = call_of(650, 800, None, (jax.jit(build) if form == "traced" else build)(), **more)
    visible, count = shown_in_rounds(*call)
    expected = brute_force(mask_mod, 650, 800, heads=2, first=3)
    np.testing.assert_array_equal(visible, expected if mask is None else expected & mask)
    if mask_shape == (1, 2, 650, 800) or (form, mask_shape) == ("concrete", None):
        assert count is None
    else:
        assert count == (3 if mask is None else 4)


def test_blocks_that_the_window_hides_take_no_room(little_room):
    visible, count = shown_in_rounds(*call_of(512, 2000, stripes, right=0))
    assert count == 1
    window = np.tri(512, 2000, dtype=bool)
    np.testing.assert_array_equal(visible & window, brute_force(stripes, 512, 2000) & window)


def test_a_complete_block_mask_adds_no_work():
    inputs, options = call_of(300, 300, None, create_block_mask(causal, 300, 300))
    assert not jax.make_jaxpr(lambda inputs: block_rounds(inputs, options).first)(inputs).eqns
    assert block_rounds(inputs._replace(mask_blocks=None), options) is None


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("is_paged", [False, True])
def test_sequences(little_room, is_paged, has_mask):
    query_offsets, key_offsets = [0, 150, 150, 420, 520], [0, 300, 310, 950, 1150]
    lengths, rng = np.diff(key_offsets), np.random.default_rng(0)
    ids = held(document_ids(0, 4, 640))

    def mask_mod(b, h, q, kv):
        return (ids[b, q] <= ids[b, kv]) | (q - kv > 100 * (b + h))

    mask = rng.random((1, 1, 530, 7)) < 0.5 if has_mask else None
    more = {"key_offsets": held([key_offsets])}
    if is_paged:
        more = {"page_table": jnp.zeros((1, 4, 5), jnp.int32), "page_lengths": held([lengths])}
    keys = 128 if is_paged else 1200
    call = call_of(530, keys, mask_mod, query_offsets=held([query_offsets]), mask=mask, **more)
    visible, _ = shown_in_rounds(*call)

    pairs = brute_force(mask_mod, 640, 640, 4, 2)
    for b, length in enumerate(lengths):
        rows = slice(*query_offsets[b : b + 2])
        expected = pairs[b, :, length - (rows.stop - rows.start) : length, :length].copy()
        if has_mask:
            expected[..., -7:] &= mask[0, :, rows]
        first = 0 if is_paged else key_offsets[b]
        np.testing.assert_array_equal(visible[0, :, rows, first : first + length], expected)


def test_rounds_with_a_sharded_batch_and_heads(little_room):
    mesh = jax.make_mesh((2, 2), ("b", "h"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    mask_mod = or_masks(documents(held(document_ids(0, 2, 520))), lambda b, h, q, kv: kv < 9 * h)
    graph, (ids,) = trace(mask_mod, *[jnp.int32] * 4)
    options = dataclasses.replace(call_of(520, 520)[1], mask_mod=graph)

    def placed(array, *spec):
        return jax.device_put(array, NamedSharding(mesh, P(*spec)))

    key = placed(np.zeros((2, 2, 520, 8), np.float32), "b", "h")
    inputs = Inputs(key[..., None, :], key, key)._replace(
        batch_index=placed(held([[0], [1]]), "b"),
        head_index=placed(held([[[0], [1]]]), None, "h"),
        mask_arrays=(ids[None, None],),
    )
    visible, count = shown_in_rounds(inputs, options)
    assert count == 2
    np.testing.assert_array_equal(visible[:, :, 0], brute_force(mask_mod, 520, 520, 2, 2))


def test_under_strict_promotion(little_room):
    def mask_mod(b, h, q, kv):
        return (abs(q - 2 * kv) % 900 < 300) | ((q + kv).astype(jnp.float32) ** 2 < 1e4)

    expected, mask = brute_force(mask_mod, 500, 530), np.arange(530)[None, None, None] % 9 > 0
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        built = BlockMask.from_indices([[0, 1, 2]] * 2, 530, block_size=256, mask_mod=mask_mod)
        visible, _ = shown_in_rounds(*call_of(500, 530, None, built, mask=mask))
    np.testing.assert_array_equal(visible, expected & mask)


def test_a_step_of_the_ring(little_room):
    def mask_mod(b, h, q, kv):
        return (q - kv < 600) & (kv % 700 > 100)

    inputs, options = call_of(520, 520, mask_mod, first_key_position=held([520]))
    visible, _ = shown_in_rounds(inputs, dataclasses.replace(options, first_query_position=520))
    np.testing.assert_array_equal(visible, brute_force(mask_mod, 1560, 1040)[..., 1040:, 520:])
