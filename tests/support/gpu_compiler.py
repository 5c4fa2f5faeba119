"""Compiles for eight H100s with XLA's GPU compiler, which needs no GPU."""

import functools
import importlib.util
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
needs_the_gpu_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin"
)


@functools.cache
def h100s():
    description = (Path(__file__).parent / "h100.txtpb").read_text()
    return topologies.get_topology_desc(
        "", "cuda", target_config=description, topology="1x1x8"
    ).devices


def mesh_of(axis_type):
    return Mesh(np.reshape(h100s(), (2, 4)), ("data", "model"), (axis_type,) * 2)


def array(mesh, shape, spec, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


class Program:
    """One device's share of a function."""

    def __init__(self, function, mesh, *arguments, **jit_options):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            traced = jax.jit(function, **jit_options).trace(*arguments)
        compiled = traced.lower(lowering_platforms=("cuda",)).compile()
        self.text = compiled.as_text()
        self.memory = compiled.memory_analysis()

    @property
    def total_bytes(self):
        memory = self.memory
        return (
            memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        )

    def calls(self, operation):
        """The operands' shapes in each call of a target."""
        pattern = rf'target="jax_fmha_{operation}_v1", operand_layout_constraints={{(.*?}})}}'
        return [
            [tuple(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", operands)]
            for operands in re.findall(pattern, self.text)
        ]

    def has(self, *instructions):
        return [name for name in instructions if re.search(rf" {name}(-start)?\(", self.text)]

    def assert_only_custom_calls(self):
        assert not self.has(*COLLECTIVES, "copy", "transpose", "fusion", "while"), self.text
