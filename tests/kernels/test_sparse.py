"""`sparse_attention` and its gradients. The checks put NaN in all that no row sees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention, sparse_attention
from jax_fmha._xla import sparse
from tests.support.caches import assert_same_bits
from tests.support.inputs import (
    attention_inputs,
    normal,
    real_activations,
    with_a_sink,
    with_offsets,
)
from tests.support.programs import assert_same
from tests.support.reference import Naive
from tests.support.sparse import (
    as_dense,
    assert_sparse,
    assert_sparse_gradients,
    both_passes,
    check_sparse,
    latent_inputs,
    random_lists,
    sparse_cotangents,
)

DTYPES = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
FORMS = pytest.mark.parametrize("form", ["tokens", "blocks", "latents"])


def lists_for(inputs, count, block_size=1, is_shared=False):
    query, key, _ = inputs
    shape = (*query.shape[:-2], 1 if is_shared else key.shape[-2], count)
    return random_lists(shape, key.shape[-3], block_size)


def check(implementation, inputs, count, is_shared=False, **options):
    lists = lists_for(inputs, count, options.get("block_size", 1), is_shared)
    return check_sparse(implementation, inputs, lists, **options)


def problem(form, batch=(2,), queries=5, keys=150, **others):
    """Inputs with 16 query heads, lists, and the options that make the form."""
    if form == "latents":
        inputs = latent_inputs(batch, queries, keys, (16, 1), **others)
        return inputs, lists_for(inputs, 70), {"value_dim": 512}
    inputs = attention_inputs(batch, queries, keys, (16, 2), **others)
    count, block_size = (70, 1) if form == "tokens" else (5, 16)
    return inputs, lists_for(inputs, count, block_size), {"block_size": block_size}


@pytest.mark.parametrize("group", [1, 4, 16, 24, 64, 72])
def test_groups_of_heads(implementation, group):
    check(implementation, attention_inputs((1,), 6, 150, (2 * group, 2), (128, 128)), 70)


@DTYPES
@pytest.mark.parametrize(
    "sizes", [(32, 32), (64, 64), (72, 72), (128, 128), (192, 128), (256, 256)], ids=str
)
def test_head_sizes(implementation, sizes, dtype):
    check(implementation, attention_inputs((1,), 6, 150, (8, 2), sizes, dtype), 70)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("block_size", "count"), [(2, 40), (16, 7), (48, 4), (64, 3), (128, 3)])
def test_blocks(implementation, block_size, count, is_causal):
    inputs = attention_inputs((1,), 9, 333, (32, 2), (128, 128))
    options = {"is_causal": is_causal, "first_query_position": 250}
    check(implementation, inputs, count, block_size=block_size, **options)


@pytest.mark.parametrize("block_size", [149, 150, 151, 2**40])
def test_a_block_as_large_as_the_keys(implementation, block_size):
    lists = np.int32([[0, 1], [1, 2], [-1, 0]]).reshape(1, 3, 1, 2)
    inputs = attention_inputs((1,), 3, 150, (4, 2))
    check_sparse(implementation, inputs, lists, block_size=block_size)


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [(16, jnp.bfloat16), (64, jnp.float16), (80, jnp.bfloat16), (128, jnp.bfloat16)],
)
def test_latents(implementation, heads, dtype):
    inputs = latent_inputs((1,), 3, 300, (heads, 1), dtype=dtype)
    check(implementation, inputs, 150, value_dim=512, scale=192**-0.5)


@pytest.mark.parametrize(("size", "value_dim"), [(72, 40), (192, 128), (320, 256), (512, 512)])
def test_smaller_latents(implementation, size, value_dim):
    check(implementation, latent_inputs((1,), 3, 150, (16, 1), size), 70, value_dim=value_dim)


def test_latents_in_blocks_for_several_heads(implementation):
    check(implementation, latent_inputs((1,), 3, 150, (16, 2)), 5, value_dim=512, block_size=16)


@pytest.mark.parametrize("count", [0, 1, 15, 16, 17, 31, 33, 63, 64, 65, 127, 128, 129, 257])
@pytest.mark.parametrize("is_latent", [False, True])
def test_lengths_of_lists(implementation, is_latent, count):
    """Every entry lists a key, so the last is never padding."""
    inputs, _, options = problem("latents" if is_latent else "tokens", (), 2, 300)
    lists = np.random.default_rng(0).random((2, 1, 300)).argsort()[..., :count]
    check_sparse(implementation, inputs, lists, **options)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 2)], ids=str)
def test_batch_axes_and_shared_lists(implementation, batch, is_shared):
    check(implementation, attention_inputs(batch, 4, 90, (6, 3)), 20, is_shared)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 9), (2, 0, 9), (2, 3, 0), (2, 3, 1)])
def test_the_smallest_sizes(implementation, batch, queries, keys):
    check(implementation, attention_inputs((batch,), queries, keys), 3)


OPTIONS = {
    "causal": {"is_causal": True, "first_query_position": 100},
    "early rows": {"is_causal": True, "first_query_position": -2},
    "positions": {
        "is_causal": True,
        "first_query_position": np.int32([145, 60]),
        "key_value_seq_lengths": np.int32([147, 150]),
    },
    "lengths": {"key_value_seq_lengths": np.int32([0, 77])},
    "soft cap": {"logits_soft_cap": 1.5},
    "sinks": {
        "sinks": normal(16, np.float32, spread=3),
        "key_value_seq_lengths": np.int32([150, 0]),
    },
    "negative scale": {"scale": -0.1},
    "zero scale": {"scale": 0.0},
    "float32 out": {"out_dtype": jnp.float32},
}


@FORMS
@pytest.mark.parametrize("name", OPTIONS)
def test_options(implementation, name, form):
    inputs, lists, options = problem(form, queries=4)
    check_sparse(implementation, inputs, lists, **options, **OPTIONS[name])


@FORMS
def test_a_traced_scale_has_a_gradient(implementation, form):
    inputs, lists, options = problem(form, queries=4, dtype=jnp.float16)
    options["scale"] = np.array(0.07, np.float32)
    cotangents = sparse_cotangents(inputs, 512)
    results, gradients, learned = both_passes(
        inputs, lists, cotangents, implementation=implementation, **options
    )
    assert_sparse(results, inputs, lists, **options)
    assert_sparse_gradients(gradients, inputs, lists, cotangents, **options)
    # As in dense attention, one sum's error is a matter of luck, so the terms' size bounds it.
    dense, options = as_dense(inputs, lists, **options)
    exact = Naive(*dense, **options).gradients(*cotangents)[3]
    terms = np.linalg.norm(cotangents[0].astype(float)) * inputs[0].shape[-1] ** 0.5
    assert abs(learned["scale"] - exact) < 2 * 2**-10 * terms


@pytest.mark.parametrize("is_latent", [False, True])
def test_rows_that_list_little_or_nothing(implementation, is_latent):
    inputs, _, options = problem("latents" if is_latent else "tokens", (1,), 3, 100)
    lists = np.full((1, 3, 1, 128), -1)
    lists[0, 1, 0, 64:66], lists[0, 2, 0, :2] = (5, 7), (5, 100)
    (out, lse), gradients = check_sparse(implementation, inputs, lists, **options)
    assert (lse[0, 0] == -np.inf).all()
    value = inputs[1][..., :512] if is_latent else inputs[2]
    np.testing.assert_array_equal(np.float32(out[0, 2, 0]), np.float32(value[0, 5, 0]))
    assert all(np.isfinite(np.float32(each)).all() for each in jax.tree.leaves((out, gradients)))


@pytest.mark.parametrize("block_size", [1, 16])
def test_listing_every_key_is_dense_attention(implementation, block_size):
    inputs, blocks = attention_inputs((1,), 20, 70), -(-70 // block_size)
    lists = np.broadcast_to(np.arange(blocks), (1, 20, 1, blocks))
    options = {"is_causal": True, "first_query_position": 50, "implementation": implementation}
    assert_same(
        sparse_attention(*inputs, lists, block_size=block_size, **options),
        dot_product_attention(*inputs, **options),
    )


@FORMS
def test_an_entry_counts_as_often_as_it_is_given(implementation, form):
    inputs, lists, options = problem(form, (1,))
    lists = np.random.default_rng(0).integers(0, 4, lists.shape)
    lists[0, 0] = 2
    check_sparse(implementation, inputs, lists, **options)


def test_a_repeated_entry_has_twice_the_weight_in_both_passes(implementation):
    query, key, value = attention_inputs((1,), 1, 5, (1, 1))
    value = np.broadcast_to(np.arange(5)[:, None, None], value.shape).astype(value.dtype)
    inputs, lists = (np.zeros_like(query), key, value), np.int32([[[[1, 1, 4]]]])
    cotangents = np.ones_like(query), np.zeros(query.shape[:-1], np.float32)
    (out, lse), (_, _, dv) = check_sparse(implementation, inputs, lists, cotangents)
    np.testing.assert_array_equal(np.float32(out), 2)
    np.testing.assert_allclose(lse, np.log(3), 1e-6)
    np.testing.assert_allclose(np.float32(dv[0, :, 0, 0]), [0, 2 / 3, 0, 0, 1 / 3], 2**-8)


@FORMS
def test_entries_far_outside(implementation, form):
    """Times the block's size, some wrap around to a key."""
    inputs, lists, options = problem(form, (1,))
    far = np.int32([2**31 - 1, -(2**31), 2**28, 2**28 + 1, -(2**28), 2**30, -2, 150])
    lists = np.concatenate([np.broadcast_to(far, (*lists.shape[:-1], 8)), lists], -1)
    check_sparse(implementation, inputs, lists, **options)


@FORMS
def test_nan_reaches_only_the_rows_that_list_it(implementation, form):
    (query, key, value), lists, options = problem(form, (1,))
    lists[lists == 0] = -1
    lists[0, 2, :, 0] = 0
    spoilt, cotangents = key.copy(), sparse_cotangents((query, key, value), 512)
    spoilt[0, 0] = np.nan
    options["implementation"] = implementation
    actual, clean = (
        both_passes((query, each, value), lists, cotangents, **options) for each in (spoilt, key)
    )
    others = np.arange(5) != 2
    for one, other in zip((*actual[0], actual[1][0]), (*clean[0], clean[1][0]), strict=True):
        assert np.isnan(np.float32(one[0, 2])).all()
        assert_same(one[0, others], other[0, others])


@FORMS
@pytest.mark.parametrize("scale", [300.0, -1e6])
def test_huge_logits(implementation, scale, form):
    """Whole numbers make the products exact, so the reference picks the same key."""
    inputs, lists, options = problem(form, (1,), spread=3)
    inputs = jax.tree.map(lambda array: np.rint(np.float32(array)).astype(array.dtype), inputs)
    options["scale"] = scale
    results, gradients, _ = both_passes(
        inputs, lists, sparse_cotangents(inputs, 512), implementation=implementation, **options
    )
    assert_sparse(results, inputs, lists, **options)
    assert all(np.isfinite(np.float32(each)).all() for each in jax.tree.leaves(gradients))


def check_through_out(implementation, inputs, lists, **options):
    """lse has no cotangent, which would hide the small differences of large terms."""
    dout, dlse = sparse_cotangents(inputs, options.get("value_dim"))
    check_sparse(implementation, inputs, lists, (dout, 0 * dlse), **options)


@FORMS
@DTYPES
def test_keys_and_values_with_an_offset(implementation, dtype, form):
    (query, key, value), lists, options = problem(form, (1,), 8, dtype=dtype)
    _, key, moved = with_offsets((query, key, key if value is None else value))
    check_through_out(
        implementation, (query, key, None if value is None else moved), lists, **options
    )


@FORMS
@pytest.mark.parametrize("margin", [8, 16])
def test_one_dominant_key(implementation, margin, form):
    (query, key, value), lists, options = problem(form, (1,), 8)
    query, key, _ = with_a_sink((query, key, key), margin)
    lists[lists == 0] = -1
    lists[..., 3] = 0
    check_through_out(implementation, (query, key, value), lists, **options)


@pytest.mark.parametrize(("model", "layer"), [("gpt2", 4), ("gpt2", 11), ("pythia", 4)])
def test_real_activations(implementation, model, layer):
    """The last rows list their best keys."""
    query, key, value = (each[None] for each in real_activations(model, layer, jnp.bfloat16, 256))
    products = np.einsum("btnd,bsnd->btns", np.float32(query[:, -24:]), np.float32(key))
    options = {"is_causal": True, "first_query_position": 232}
    lists = np.argsort(-products)[..., :64]
    check_through_out(implementation, (query[:, -24:], key, value), lists, **options)


@FORMS
def test_reproducible_calls_repeat_alone_and_in_a_batch(implementation, emulator, form):
    inputs, lists, options = problem(form, (2,), 6, 80)
    options["reproducible"] = True
    check_sparse(implementation, inputs, lists, **options)
    arrays = inputs, lists, sparse_cotangents(inputs, 512)
    first = both_passes(*arrays, implementation=implementation, **options)
    emulator(seed=1)
    assert_same_bits(both_passes(*arrays, implementation=implementation, **options), first)
    if implementation != "xla":  # XLA picks its matmuls by their shapes.
        arrays, first = jax.tree.map(lambda array: array[1:], (arrays, first))
        assert_same_bits(both_passes(*arrays, implementation=implementation, **options), first)


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(sparse, "STEP_NUMBERS", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("count", [30, 300], ids=["chunks of rows", "pieces of lists"])
def test_the_loops_of_plain_jax(small_steps, count, reproducible):
    inputs = attention_inputs((2,), 11, 100)
    lists = np.random.default_rng(0).integers(-9, 109, (2, 11, 2, count))
    options = {"is_causal": True, "first_query_position": np.int32([-3, 80])}
    options |= {"sinks": np.float32([1, -2, 0, 5]), "reproducible": reproducible}
    check_sparse("xla", inputs, lists, **options)


def test_float32_in_plain_jax():
    check("xla", attention_inputs((2,), 9, 100, dtype=np.float32), 30)


@pytest.mark.gpu
@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("is_latent", [False, True])
def test_a_larger_call(is_latent, reproducible):
    options = {"is_causal": True, "reproducible": reproducible}
    if is_latent:
        inputs = latent_inputs((1,), 200, 700, (64, 1))
        check("cuda", inputs, 512, value_dim=512, first_query_position=500, **options)
    else:
        inputs = attention_inputs((1,), 600, 1100, (32, 2), (128, 128))
        check("cuda", inputs, 8, block_size=64, first_query_position=500, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["xla", "cuda"])
def test_gradients_repeat_where_many_rows_list_a_key(implementation):
    inputs = attention_inputs((2,), 2048, 256, (8, 2))
    arrays = inputs, lists_for(inputs, 128), sparse_cotangents(inputs)
    first, second = (
        both_passes(*arrays, reproducible=True, implementation=implementation) for _ in range(2)
    )
    assert_same_bits(first, second)
