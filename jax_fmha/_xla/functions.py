"""Runs score_mod and mask_mod on one block of pairs, `[*b, T, G, S]`."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._graph import Graph, is_float, map_broadcast
from jax_fmha._integers import is_at_most
from jax_fmha._xla.coordinates import Coordinates

_MAX_GATED_SIZE = 8  # A gate makes a copy of its value for each pair.


def on_pairs(
    graph: Graph, places: Coordinates, captured: Sequence[jax.Array], *score: jax.Array
) -> jax.Array:
    """The function's result, which has size 1 along the axes that its arguments lack."""
    return _map_pairs(lambda *inputs: graph(*inputs)[0], score, places, captured)


def on_visible_pairs(
    graph: Graph,
    places: Coordinates,
    captured: Sequence[jax.Array],
    score: jax.Array,
    visible: jax.Array,
) -> jax.Array:
    """The same for score_mod. The other pairs pass no gradient, even where its slope is NaN."""

    def gated(is_visible: jax.Array, score: jax.Array, *others: jax.Array) -> jax.Array:
        def gate(value: jax.Array) -> jax.Array:
            return jnp.where(is_visible, value, lax.stop_gradient(value))

        known, entries = dict(enumerate([gate(score), *others])), _entries(graph)
        known |= zip(entries, map(gate, graph.evaluate(known, entries, widen=True)), strict=True)
        return graph.evaluate(known, [graph.output])[0]

    return _map_pairs(gated, (visible, score), places, captured)


def _map_pairs(
    function: Callable[..., jax.Array],
    of_pairs: Sequence[jax.Array],
    places: Coordinates,
    captured: Sequence[jax.Array],
) -> jax.Array:
    rank = places.position.ndim - 1
    coordinates = (
        places.batch[..., None, None],
        places.head[..., None, :, None],
        places.position[..., None, None],
        places.key[..., None, None, :],
    )
    shared = (jnp.expand_dims(array, range(rank, rank + 3)) for array in captured)
    result: jax.Array = map_broadcast(function, rank + 3, *of_pairs, *coordinates, *shared)
    return result


@functools.lru_cache(maxsize=256)
def _entries(graph: Graph) -> tuple[int, ...]:
    """The small floats through which the captured arrays reach the function's scalar steps."""

    def is_small(value: int) -> bool:
        return is_at_most(math.prod(graph.types[value].shape), _MAX_GATED_SIZE)

    def is_learned(value: int) -> bool:
        sources = (each for each in graph.inputs_of(value) if each != 0)  # All but the score.
        return is_float(graph.types[value].dtype) and any(
            is_float(graph.types[each].dtype) for each in sources
        )

    reached, entries = set(filter(is_learned, [graph.output])), set[int]()
    for step in reversed(graph.steps):
        if outputs := reached.intersection(step.outputs):
            if all(map(is_small, step.inputs + step.outputs)):
                reached.update(filter(is_learned, step.inputs))
            else:
                entries |= outputs
    return tuple(sorted(entries | {value for value in reached if value < graph.input_count}))
