"""Gradients against the naive reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from jax_fmha import dot_product_attention, merge_states
from tests import _on_cpu
from tests.support import strategies
from tests.support.inputs import OPTIONS, attention_inputs, cotangents_for, normal, with_dead_data
from tests.support.memory import remembered
from tests.support.programs import run_python
from tests.support.reference import Naive, assert_gradients, visible_pairs

DTYPES = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
SIZES = {name: variant[:2] for name, variant in _on_cpu.backward_variants().items()}


@remembered
def gradients(implementation, **options):
    attend = functools.partial(
        dot_product_attention, return_lse=True, implementation=implementation, **options
    )
    return jax.jit(lambda inputs, cotangents: jax.vjp(attend, *inputs)[1](cotangents))


def check(implementation, inputs, reproducible=False, **options):
    """Rows that see nothing get NaN for their cotangents, which must not matter."""
    query, key, _ = inputs
    masks = {name: value for name, value in options.items() if name != "scale"}
    empty = ~visible_pairs(query.shape[:-3], query.shape[-3], key.shape[-3], **masks).any(-1)
    cotangents = cotangents_for(*inputs)
    for cotangent in cotangents:
        cotangent[empty] = np.nan
    results = gradients(implementation, reproducible=reproducible, **options)(inputs, cotangents)
    assert_gradients(results, inputs, cotangents, **options)
    return results


@DTYPES
@pytest.mark.parametrize("variant", SIZES)
def test_every_variant(kernels, variant, dtype):
    assert _on_cpu.Problem(1, 1, 1, 1, 1, *SIZES[variant]).backward_variant() == variant
    heads = 50 if variant == "d64" else 36  # Too many for their dq_accum to be cleared.
    inputs = attention_inputs((), 385, 385, (heads, heads), SIZES[variant], dtype, 2)
    check(kernels, inputs, is_causal=True)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1023), (63, 129), (257, 257), (1023, 65)])
def test_lengths_around_tile_edges(implementation, queries, keys, size):
    inputs = attention_inputs((1,), queries, keys, (2, 1), (size, size), spread=2)
    check(implementation, inputs, is_causal=True, first_query_position=keys - queries)


@pytest.mark.parametrize("sizes", [(1, 1), (20, 33), (72, 72), (64, 256), (136, 8), (250, 255)])
def test_any_head_size(implementation, sizes):
    check(implementation, attention_inputs((2,), 150, 210, sizes=sizes))


def test_a_shape_that_can_abort_the_cpu_compiler():
    """Only CPUs without AVX-512 are at risk, so a new process is limited to AVX2."""
    source = """
        from tests.kernels.test_backward import attention_inputs, check
        lengths = {"query_seq_lengths": [300], "key_value_seq_lengths": [60]}
        inputs = attention_inputs((1,), 323, 65, (8, 2), (5, 5))
        check("xla", inputs, local_window_size=(48, None), **lengths)
    """
    run_python(source, JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_cpu_max_isa=AVX2")


@pytest.mark.parametrize(("batch", "heads"), [(1, (7, 1)), (130, (6, 1)), (256, (3, 1))])
def test_groups_whole_and_in_parts(implementation, batch, heads):
    check(implementation, attention_inputs((batch,), 9, 130, heads, (8, 8)))


@pytest.mark.parametrize("sizes", [(40, 8), (128, 128), (136, 256)])
@pytest.mark.parametrize("options", [{}, {"logits_soft_cap": 9.0}], ids=str)
def test_many_queries_on_few_keys(kernels, sizes, options):
    """Their tokens are shared out among tiles."""
    inputs = attention_inputs((1,), 1500, 77, (2, 1), sizes)
    cotangents = cotangents_for(*inputs)
    results = gradients(kernels, **options)(inputs, cotangents)
    assert_gradients(results, inputs, cotangents, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option(choices, options):
    inputs = attention_inputs((2,), 530, 600, (2, 1), (128, 64), jnp.float16)
    check(inputs=with_dead_data(inputs, np.nan, **options), **choices, **options)


@settings(max_examples=15)
@given(strategies.problems())
def test_random_problems(implementation, problem):
    shapes, options = problem
    check(implementation, with_dead_data(attention_inputs(**shapes), np.nan, **options), **options)


@pytest.mark.parametrize("variant", SIZES)
def test_empty_sequences(implementation, variant):
    options = {"query_seq_lengths": [0, 0, 255], "key_value_seq_lengths": [0, 1, 509]}
    inputs = attention_inputs((3,), 256, 512, (1, 1), SIZES[variant])
    check(implementation, with_dead_data(inputs, np.nan, **options), **options)


@pytest.mark.parametrize(
    "shapes", [{"batch": (0,)}, {"queries": 0, "keys": 9}, {"keys": 0}], ids=str
)
def test_zero_size_arrays(implementation, shapes):
    check(implementation, attention_inputs(**shapes))


def test_one_key_gives_no_gradient_to_the_scores(implementation):
    inputs = attention_inputs((3,), 146, 1, dtype=jnp.float16, spread=3)
    cotangents = cotangents_for(*inputs)[0], np.zeros((3, 146, 4), np.float32)
    options = {"query_seq_lengths": [76, 34, 146]}
    results = gradients(implementation, **options)(inputs, cotangents)
    assert_gradients(results, inputs, cotangents, **options)
    assert max(np.abs(results[0]).max(), np.abs(results[1]).max()) < 1e-3


@pytest.mark.parametrize("scale", [0.2, 0.0, -0.2])
def test_a_traced_scale_has_a_gradient(implementation, scale):
    options = {"is_causal": True, "query_seq_lengths": [70, 9]}
    inputs = with_dead_data(attention_inputs(dtype=jnp.float16), np.nan, **options)
    cotangents = cotangents_for(*inputs)

    def attend(query, key, value, scale):
        return dot_product_attention(
            query,
            key,
            value,
            scale=scale,
            return_lse=True,
            implementation=implementation,
            **options,
        )

    results = jax.vjp(attend, *inputs, scale)[1](cotangents)
    assert_gradients(results, inputs, cotangents, scale=scale, **options)
    # One sum's rounding error is a matter of luck, so compare with the size of its terms.
    exact = Naive(*inputs, scale=scale, **options).gradients(*cotangents)[3]
    terms = np.linalg.norm(cotangents[0].astype(float)) * 8
    assert abs(results[3] - exact) < 2 * 2**-10 * terms


def test_each_output_alone(implementation):
    inputs = attention_inputs()
    attend = functools.partial(dot_product_attention, implementation=implementation)
    dout, dlse = cotangents_for(*inputs)
    from_out = jax.vjp(attend, *inputs)[1](dout)
    assert_gradients(from_out, inputs, (dout, 0 * dlse))
    from_lse = jax.vjp(lambda *x: attend(*x, return_lse=True)[1], *inputs)[1](dlse)
    assert_gradients(from_lse, inputs, (0 * dout, dlse))
    residual = jax.grad(lambda query: attend(query, *inputs[1:], return_residual=True)[1].sum())
    assert not residual(inputs[0]).any()


def test_split_then_merge_equals_one_pass(implementation):
    inputs = attention_inputs((1,), 40, 4112, (2, 1))
    options = {"return_lse": True, "out_dtype": jnp.float32, "implementation": implementation}

    def in_parts(query, key, value):
        parts = [
            dot_product_attention(query, key[:, keys], value[:, keys], **options)
            for keys in (slice(4096), slice(4096, None))
        ]
        outs, lses = zip(*parts, strict=True)
        return merge_states(outs, lses, out_dtype=query.dtype, implementation=implementation)

    cotangents = cotangents_for(*inputs)
    assert_gradients(jax.vjp(in_parts, *inputs)[1](cotangents), inputs, cotangents)


@pytest.mark.parametrize(("size", "keys"), [(2.0**17, 1024), (2.0**-27, 1)])
def test_float32_cotangents_outside_the_range_of_float16(implementation, size, keys):
    queries = 4096 // keys
    query, key, value = attention_inputs((), queries, keys, (1, 1), dtype=jnp.float16)

    def loss(value):
        options = {"out_dtype": jnp.float32, "implementation": implementation}
        return dot_product_attention(0 * query, key, value, **options).sum() * size

    gradient = jax.grad(loss)(0 * value).astype(np.float32)
    np.testing.assert_allclose(gradient, size * queries / keys, 1e-3)


def test_float32_gradients():
    check("xla", attention_inputs(queries=600, dtype=jnp.float32), is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", SIZES)
@pytest.mark.parametrize("reproducible", [True, False])
def test_gradients_repeat(variant, reproducible):
    """Odd lengths and many repeats, so that a race would show."""
    options = {"is_causal": True, "key_value_seq_lengths": [2047, 1301]}
    inputs = attention_inputs((2,), 2047, heads=(16, 2), sizes=SIZES[variant])
    arguments = jax.device_put((inputs, cotangents_for(*inputs)))
    step = gradients("cuda", reproducible=reproducible, **options)

    @jax.jit
    def same(one, other):
        equal = list(map(jnp.array_equal, one, other))
        if not reproducible:  # Another order of the float32 sums may tip the last rounding.
            equal[0] = jnp.allclose(one[0].astype(jnp.float32), other[0], rtol=2**-7, atol=1e-5)
        return jnp.stack(equal).all()

    first = step(*arguments)
    assert all(same(first, step(*arguments)) for _ in range(200))


@pytest.mark.gpu
def test_a_reproducible_output_is_the_same_in_any_batch():
    query, key, value = attention_inputs((64,), 1, 5000, (8, 4))
    attend = functools.partial(dot_product_attention, reproducible=True, implementation="cuda")
    assert jnp.array_equal(attend(query, key, value)[7], attend(query[7], key[7], value[7]))


@pytest.mark.gpu
def test_arrays_of_over_2_to_the_31_elements():
    element = normal((1, 128, 32, 128))

    @functools.partial(jax.jit, static_argnums=1)
    def gradient_of_last(element, others):
        many = jnp.pad(element, [(others, 0), (0, 0), (0, 0), (0, 0)])
        attend = functools.partial(
            dot_product_attention, is_causal=True, reproducible=True, implementation="cuda"
        )
        return [gradient[-1:] for gradient in jax.vjp(attend, many, many, many)[1](many)]

    pairs = zip(gradient_of_last(element, 4103), gradient_of_last(element, 0), strict=True)
    assert all(jnp.array_equal(*pair) for pair in pairs)
