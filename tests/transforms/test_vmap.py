"""vmap over any subset of the arguments equals a loop, and is one custom call."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention, merge_state, merge_states
from tests.support.inputs import attention_inputs, normal, states
from tests.support.programs import assert_equals_loop, assert_same, loop

ARGUMENTS = (
    *attention_inputs((3, 2), 40, 50),
    np.array([[40, 7], [0, 13], [39, 40]]),
    np.array([[50, 1], [33, 20], [9, 50]]),
    np.array([[0, 10], [-4, 3], [25, 0]]),
    np.array([0.1, -0.2, 0.3], np.float32),
)


def attention(implementation):
    def attend(query, key, value, query_lengths, key_lengths, position, scale):
        return dot_product_attention(
            query,
            key,
            value,
            query_seq_lengths=query_lengths,
            key_value_seq_lengths=key_lengths,
            first_query_position=position,
            scale=scale,
            is_causal=True,
            return_lse=True,
            implementation=implementation,
        )

    return attend


@pytest.mark.parametrize(
    "mapped", [*itertools.combinations(range(7), 1), (0, 1), (1, 2), (0, 2, 6), range(7)], ids=str
)
def test_attention(implementation, mapped):
    assert_equals_loop(attention(implementation), ARGUMENTS, mapped)


def test_an_axis_that_is_not_the_first(implementation):
    query, key, value, *others = ARGUMENTS
    arguments = np.moveaxis(query, 0, 3), key[0], np.moveaxis(value, 0, -1), *(x[0] for x in others)
    in_axes, attend = (3, None, -1, None, None, None, None), attention(implementation)
    assert_same(jax.vmap(attend, in_axes)(*arguments), loop(attend, in_axes)(*arguments))


@pytest.mark.parametrize(
    "levels", [("k", "v", "q"), ("qkv", "q"), ("q", "qkv"), ("v", "kv", "qk")], ids=str
)
def test_nested(implementation, levels):
    def attend(query, key, value):
        return dot_product_attention(query, key, value, implementation=implementation)

    mapped = looped = attend
    for level in reversed(levels):
        in_axes = [0 if name in level else None for name in "qkv"]
        mapped, looped = jax.vmap(mapped, in_axes), loop(looped, in_axes)
    arguments = [
        normal(
            (*(2 + i for i, level in enumerate(levels) if name in level), 2, 9, 2, 16), seed=seed
        )
        for seed, name in enumerate("qkv")
    ]
    assert_same(mapped(*arguments), looped(*arguments))


@pytest.mark.parametrize("mapped", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_merge_states(implementation, mapped):
    def merge(outs, lses, offsets):
        return (
            merge_states(outs, lses, implementation=implementation),
            merge_states(outs, lses, offsets=offsets, implementation=implementation),
        )

    arguments = (
        normal((3, 7, 2, 16)),
        states((3, 7, 2, 16))[1],
        np.array([[0, 2, 7], [1, 1, 5], [0, 7, 7]]),
    )
    assert_equals_loop(merge, arguments, mapped)


@pytest.mark.parametrize("mapped", [(0, 1), (2, 3), (4,), range(5)], ids=str)
def test_merge_state(implementation, mapped):
    def merge(*arguments):
        return merge_state(*arguments[:4], where=arguments[4], implementation=implementation)

    outs, lses = normal((2, 3, 5, 2, 16)), normal((2, 3, 5, 2), jnp.float32)
    where = np.arange(15).reshape(3, 5) % 2 == 0
    assert_equals_loop(merge, (outs[0], lses[0], outs[1], lses[1], where), mapped)
