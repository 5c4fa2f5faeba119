"""A mesh of eight CPU devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESH_TYPES = pytest.mark.parametrize(
    "types",
    [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)],
    ids=["auto", "explicit", "mixed"],
)
BATCH_AND_HEADS = P("data", None, "model")


def use_mesh(types):
    return jax.set_mesh(Mesh(np.reshape(jax.devices("cpu"), (2, 4)), ("data", "model"), types))


def place(arrays, specs):
    return [jax.device_put(array, spec) for array, spec in zip(arrays, specs, strict=True)]
