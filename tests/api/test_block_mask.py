"""`BlockMask`, and the blocks that a call makes of its masks, against brute force."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_fmha import BlockMask, and_masks, create_block_mask, dot_product_attention, or_masks
from jax_fmha._ffi.block_operands import block_rounds
from jax_fmha._graph import trace
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla import blocks, intervals
from jax_fmha._xla.mask_function import MaskFunction

INT32 = np.iinfo(np.int32)


def causal(b, h, q, kv):
    return q >= kv


def stripes(b, h, q, kv):
    """Every block is partial."""
    return (q + 2 * kv) % 5 != 0


def documents(ids):
    return lambda b, h, q, kv: (ids[b, q] == ids[b, kv]) & (q >= kv)


def document_ids(seed, batch, tokens):
    return np.sort(np.random.default_rng(seed).integers(0, 4, (batch, tokens), np.int32))


def brute_force(mask_mod, queries, keys, batch=1, heads=1, first=0):
    for axis in reversed(range(4)):
        mask_mod = jax.vmap(mask_mod, [0 if each == axis else None for each in range(4)])
    b, h, q, kv = (np.arange(size, dtype=np.int32) for size in (batch, heads, queries, keys))
    return np.asarray(jax.jit(mask_mod)(b, h, q + np.int32(first), kv))


def by_block(visible):
    """Whether all, and whether any, of each block's pairs are visible."""
    found = []
    for reduce in (np.logical_and.reduceat, np.logical_or.reduceat):
        by_rows = reduce(visible, range(0, visible.shape[-2], 128), -2)
        found.append(reduce(by_rows, range(0, visible.shape[-1], 128), -1))
    return found


def unpacked(found, queries, keys):
    """Reads `Blocks` as the kernels do."""
    table, words = map(np.asarray, found)
    assert table.max() < 2 + words.shape[-3]
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little")
    row, key = np.ogrid[:queries, :keys]
    visible = np.empty((*table.shape[:-2], queries, keys), bool)
    for index in np.ndindex(table.shape[:-2]):
        height, width = table.shape[-2:]
        entry = table[index][np.minimum(row // 128, height - 1), np.minimum(key // 128, width - 1)]
        in_block = np.minimum(row % 128, bits.shape[-2] - 1), key % 128
        bit = bits[index][np.maximum(entry - 2, 0), *in_block]
        visible[index] = np.where(entry < 2, entry, bit)
    return visible


def assert_is(mask, expected):
    """Also that no block is called partial that is not."""
    np.testing.assert_array_equal(mask.to_dense(), expected, strict=True)
    table = np.asarray(mask._blocks.table)
    np.testing.assert_array_equal([table == 1, table != 0], by_block(expected))


@pytest.fixture
def little_room(monkeypatch):
    """Small masks go the way of large ones: bounds, several chunks and several rounds."""
    monkeypatch.setattr(blocks, "_SMALL_MASK_PAIRS", 0)
    monkeypatch.setattr(blocks, "_CHUNK_PAIRS", 7 * 128 * 128)
    monkeypatch.setattr(blocks, "_PARTIAL_PER_EDGE", 1)


def bounds_of(mask_mod, queries, keys, first=0):
    graph, captured = trace(mask_mod, *[jnp.int32] * 4)

    @jax.jit
    def bounds(captured, position, key):
        zero = jnp.int32(0)
        return MaskFunction(graph, captured, zero[None], zero, position, key).bounds()

    position = np.arange(queries, dtype=np.int32) + np.int32(first)
    grid = -(-queries // 128), -(-keys // 128)
    found = bounds(captured, position, np.arange(keys, dtype=np.int32))
    return [np.broadcast_to(each, grid) for each in found]


def assert_bounds_hold(mask_mod, queries=600, keys=700, first=0):
    must, may = bounds_of(mask_mod, queries, keys, first)
    every, some = by_block(brute_force(mask_mod, queries, keys, first=first)[0, 0])
    assert not (must & ~every).any()
    assert not (some & ~may).any()


def held(values):
    array = np.asarray(values)
    return jnp.asarray(array, jnp.int32 if array.dtype.kind == "i" else None)


def with_nan(index):
    return jnp.arange(700.0).at[index].set(jnp.nan)


def coin(q, kv):
    return jax.random.bernoulli(jax.random.fold_in(jax.random.key(q // 128), kv // 128))


AWKWARD = {
    "sum wraps": lambda q, kv: q <= kv + (INT32.max - 300),
    "difference wraps": lambda q, kv: (INT32.min + 400 + q) - 2 * kv < 0,
    "product wraps": lambda q, kv: (q * 2**13) * (kv * 4) >= 0,
    "scaled sides wrap": lambda q, kv: q * 2**23 >= kv * 2**23,
    "abs of the lowest": lambda q, kv: abs(INT32.min + q + kv) > 0,
    "unsigned difference": lambda q, kv: q.astype(jnp.uint32) - kv.astype(jnp.uint32) < 300,
    "floor division": lambda q, kv: (q - 2 * kv) // -130 > 1,
    "division by zero": lambda q, kv: lax.div(q + 1000, kv - 200) >= 0,
    "remainder": lambda q, kv: (2 * q - 3 * kv) % 1100 < 600,
    "truncated remainder": lambda q, kv: lax.rem(q - 2 * kv, kv // 300 + 700) > -350,
    "int8": lambda q, kv: (q + kv).astype(jnp.int8) < 127,
    "cast to bool": lambda q, kv: (q + kv - 450).astype(bool),
    "cast to int": lambda q, kv: (q * 1e7 - kv * 0.5).astype(jnp.int32) >= 0,
    "bfloat16": lambda q, kv: (q + kv).astype(jnp.bfloat16) < 511,
    "float16 overflows": lambda q, kv: (q * kv).astype(jnp.float16) * 0 == 0,
    "NaN in a table": lambda q, kv: with_nan(200)[q] + 1000 > with_nan(450)[kv],
    "NaN is unequal": lambda q, kv: ~(jnp.maximum(with_nan(200)[q], kv) >= 0),
    "NaN from a root": lambda q, kv: jnp.sqrt(q - 0.5 * kv) < 100,
    "NaN from infinities": lambda q, kv: 1 / (q - 200.0) - 1 / (kv - 200.0) <= jnp.inf,
    "pole": lambda q, kv: 1 / (q + kv - 450.0) < 2,
    "square": lambda q, kv: (q - 2 * kv) ** 2 > 0,
    "gather by both": lambda q, kv: held(np.arange(1300) != 450)[q + kv],
    "gather by blocks": lambda q, kv: held(np.tri(5, 6, dtype=bool))[q // 128, kv // 100],
    "gather that fills": lambda q, kv: (
        jnp.ones((3, 9)).at[q // 128, kv // 128].get(mode="fill") > 0
    ),
    "gather from a row": lambda q, kv: (jnp.arange(20) * 50 < q)[kv // 128],
    "gather by distance": lambda q, kv: held(np.arange(1400) != 900)[q - kv + 700],
    "searchsorted": lambda q, kv: jnp.searchsorted(held([100, 450, 451, 900]), q + kv) != 2,
    "searchsorted on each side": lambda q, kv: (
        jnp.searchsorted(held([100, 450]), q) == jnp.searchsorted(held([100, 450]), kv)
    ),
    "bits": lambda q, kv: ((q ^ kv) >> 7 == 0) | ((q & kv) > 500) | ((q - 2 * kv) >> 8 == -2),
    "list": lambda q, kv: (held([[0, 3], [1, 3], [2, 2]])[q // 256] == kv // 128).any(),
    "vector": lambda q, kv: ((jnp.stack([q // 25, q % 25]) - kv // 30) ** 2).sum() < 300,
    "branches": lambda q, kv: lax.switch((q + kv) // 400, [lambda: q > 9, lambda: kv < 0] * 2),
    "exponential": lambda q, kv: jnp.exp((q - 2 * kv) / 4) * 0 < jnp.log(q + kv - 100.0),
    "sum of floats": lambda q, kv: jnp.stack([q * 1e6, kv * 1e-3, q * -1e6]).sum() > 0.3,
    "relu": lambda q, kv: jax.nn.relu(q - 1.5 * kv) > 0,
    "random keys": coin,
    "constant": lambda q, kv: True,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_bounds_hold(name):
    assert_bounds_hold(lambda b, h, q, kv: AWKWARD[name](q, kv))


@pytest.mark.parametrize("first", [-300, INT32.max - 300])
def test_bounds_hold_at_any_position(first):
    assert_bounds_hold(lambda b, h, q, kv: (q >= kv + 3) ^ ((q - kv) // 200 % 2 == 0), first=first)


def random_expression(rng, depth):
    """A function of q and kv that gives an int32."""
    if depth == 0:
        factor = int(rng.choice([1, 1, 1, -1, 3, 2**21]))
        shift = int(rng.choice([0, -350, 77, INT32.max - 400]))
        side, divisor = rng.integers(2), int(rng.choice([1, 1, 50, 128, 256]))
        return lambda *sides: sides[side] // divisor * factor + shift
    x, y = random_expression(rng, depth - 1), random_expression(rng, rng.integers(depth))
    number = int(rng.choice([-700, -3, 5, 300, 1000]))
    operations = [
        *(jnp.add, jnp.subtract, jnp.subtract, jnp.multiply, jnp.minimum, jnp.maximum),
        *(jnp.floor_divide, jnp.remainder, jnp.bitwise_and, jnp.bitwise_xor),
        lambda x, y: abs(x - y),
        lambda x, y: (x + y) // number,
        lambda x, y: (x - y) % number,
        lambda x, y: jnp.where(x > y, x, number),
        lambda x, y: (x + y).astype(jnp.int16).astype(jnp.int32),
        lambda x, y: jnp.floor(x / 4 - y).astype(jnp.int32),
    ]
    operation = operations[rng.integers(len(operations))]
    return lambda q, kv: operation(x(q, kv), y(q, kv))


@pytest.mark.parametrize("seed", range(12))
def test_bounds_hold_for_random_functions(seed):
    rng = np.random.default_rng(seed)
    x, y = random_expression(rng, 3), random_expression(rng, 1)
    compare = [jnp.less, jnp.greater_equal, jnp.not_equal][seed % 3]
    assert_bounds_hold(lambda b, h, q, kv: compare(x(q, kv), y(q, kv)))


INTEGER_RULES = [
    *("add", "sub", "mul", "div", "rem", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", INTEGER_RULES)
def test_intervals_of_bytes_hold_every_result(name, dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    starts = rng.choice([limits.min, -9, -3, -1, 0, 1, 2, 7, 60, 120, limits.max - 4], (2, 3000))
    low = np.clip(starts + rng.integers(-2, 3, starts.shape), limits.min, limits.max)
    high = np.minimum(low + rng.choice([0, 0, 1, 5, 15], starts.shape), limits.max)
    operation = getattr(lax, f"bitwise_{name}" if name in ("and", "or", "xor") else name)

    @jax.jit
    def bounds_and_results(low, high, x, y):
        operands = list(map(intervals.Interval, low, high))
        found = intervals.bounds_of(name, {}, lambda *each: [operation(*each)], operands)
        return found[0], operation(*jnp.broadcast_arrays(x[:, None], y[None]))

    x, y = np.minimum(low[:, None] + np.arange(16)[:, None], high[:, None]).astype(dtype)
    found, results = bounds_and_results(low.astype(dtype), high.astype(dtype), x, y)
    assert (found.low <= np.min(results, (0, 1))).all()
    assert (found.high >= np.max(results, (0, 1))).all()


def near(q, kv, size, reach):
    return abs(jnp.clip(q, reach, size - 1 - reach) - kv) <= reach


def neighbours(b, h, q, kv):
    return near(q // 128, kv // 128, 128, 6) & near(q % 128, kv % 128, 128, 6)


def video(b, h, q, kv):
    q, kv = (jnp.unravel_index(index // 384, (5, 6, 10)) for index in (q, kv))
    return near(q[0], kv[0], 5, 1) & near(q[1], kv[1], 6, 1) & near(q[2], kv[2], 10, 1)


def prefixed_documents(b, h, q, kv):
    lengths = np.array([9000, 300, 5000, 1200, 7000, 68, 2200, 8000], np.int32)
    ids, starts = held(np.repeat(np.arange(8), lengths)), held(np.cumsum(lengths) - lengths)
    return (ids[q] == ids[kv]) & ((q >= kv) | (kv - starts[ids[kv]] < 256))


@pytest.mark.parametrize(
    ("mask_mod", "tokens", "most"),
    [
        (causal, 32768, 256),
        (lambda b, h, q, kv: (q >= kv) & (q - kv < 1000), 32768, 3 * 256),
        (lambda b, h, q, kv: (q - kv) % 4096 < 1024, 32768, 256 * 256 // 16),
        (prefixed_documents, 32768, 4 * 256),
        (neighbours, 16384, 13 * 128),
        (video, 115200, 0),
    ],
)
def test_bounds_decide_nearly_all_blocks(mask_mod, tokens, most):
    must, may = bounds_of(mask_mod, tokens, tokens)
    assert (may & ~must).sum() <= most


@pytest.mark.parametrize("tokens", [2**17, 2**20])
def test_memory_is_far_below_a_bit_for_each_pair(tokens):
    def build(ids):
        return create_block_mask(documents(ids), tokens, tokens, batch=1)

    compiled = jax.jit(build).lower(jax.ShapeDtypeStruct((1, tokens), jnp.int32)).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < tokens**2 / 8 / 8


CHAINS = {
    "row": lambda a, b, h, q, kv: a[0][q % 4][kv],
    "pair": lambda a, b, h, q, kv: a[h, q - 150][kv - 7],
    "column": lambda a, b, h, q, kv: a[h][:, kv][q % 5],
    "window": lambda a, b, h, q, kv: lax.dynamic_slice(a[h, 1], [q], [20])[kv % 20],
    "narrow index": lambda a, b, h, q, kv: a[1, (q % 4).astype(jnp.uint8)][kv],
    "computed row": lambda a, b, h, q, kv: (~a[h, q % 4])[kv],
}


@pytest.mark.parametrize("name", CHAINS)
def test_chained_indexing(name):
    mask_mod = functools.partial(
        CHAINS[name], held(np.random.default_rng(0).random((2, 4, 290)) < 0.7)
    )
    assert_is(create_block_mask(mask_mod, 200, 300, heads=2), brute_force(mask_mod, 200, 300, 1, 2))


@pytest.mark.parametrize("name", ["row", "pair", "column"])
def test_chained_indexing_copies_no_row_for_each_token(name):
    tokens = 2**16

    def build(array):
        return create_block_mask(functools.partial(CHAINS[name], array), tokens, tokens, heads=1)

    compiled = jax.jit(build).lower(jax.ShapeDtypeStruct((2, 4, tokens), bool)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 / 8 / 8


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
