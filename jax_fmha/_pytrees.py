"""Dataclasses that can be arguments and results of a program that `jax.export` serializes."""

import json
import operator
from typing import TypeVar

import jax

Class = TypeVar("Class", bound=type)


def exportable(dataclass: Class) -> Class:
    """Its name and static fields, which must be integers, flags or None, are a stored format."""
    jax.tree_util.register_dataclass(dataclass)
    jax.export.register_pytree_node_serialization(
        dataclass,
        serialized_name=f"jax_fmha.{dataclass.__name__}",
        serialize_auxdata=lambda fields: json.dumps(fields, default=operator.index).encode(),
        deserialize_auxdata=lambda text: tuple(json.loads(text)),
    )
    return dataclass
