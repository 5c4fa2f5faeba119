"""Users' score and mask functions, traced into graphs."""

from jax_fmha._graph.graph import MOVES, Graph, Step, is_float, is_narrow_float, map_broadcast
from jax_fmha._graph.learned import acts_as_bias, differentiable_values
from jax_fmha._graph.roles import MASK_ROLES, SCORE_ROLES, Dependences, dependence, joined
from jax_fmha._graph.tracing import Builder, trace, trace_arrays

__all__ = [
    "MASK_ROLES",
    "MOVES",
    "SCORE_ROLES",
    "Builder",
    "Dependences",
    "Graph",
    "Step",
    "acts_as_bias",
    "dependence",
    "differentiable_values",
    "is_float",
    "is_narrow_float",
    "joined",
    "map_broadcast",
    "trace",
    "trace_arrays",
]
