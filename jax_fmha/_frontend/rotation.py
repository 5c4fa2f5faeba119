"""Checks the tables of a rotary embedding, and the positions that index them."""

from typing import Any

import numpy as np

from jax_fmha._frontend import arguments
from jax_fmha._integers import exceeds, is_symbolic
from jax_fmha._problem import Rotary


def checked_rotary(rotary: Any, head_size: int) -> Rotary:
    if not isinstance(rotary, Rotary):
        raise TypeError(f"rotary must be a Rotary, but is {arguments.describe(rotary)}")
    cos, sin = (
        arguments.floating_array(
            f"rotary.{name}", getattr(rotary, name), ("max positions", "R / 2"), batched=False
        )
        for name in ("cos", "sin")
    )
    if sin.shape != cos.shape:
        raise ValueError(
            f"rotary.sin must have the shape of rotary.cos, {cos.shape}, but has {sin.shape}"
        )
    if cos.shape[0] == 0 or exceeds(2 * cos.shape[1], head_size):
        raise ValueError(
            "rotary.cos must have shape [max positions, R / 2], with some positions and R at most "
            f"the head size {head_size}, but has {cos.shape}"
        )
    return Rotary(cos, sin, arguments.flag("rotary.interleaved", rotary.interleaved))


def check_positions(name: str, positions: Any, rotary: Rotary, counts: Any = True) -> None:
    """For positions on the host. `counts` says which rows matter."""
    size = rotary.cos.shape[0]
    if arguments.is_on_device(positions) or is_symbolic(size):
        return
    is_outside = ((positions < 0) | (positions >= size)) & counts
    if is_outside.any():
        position = np.broadcast_to(positions, is_outside.shape)[is_outside][0]
        raise ValueError(
            f"{name} must lie in rotary's tables, from 0 to {size - 1}, but one is {position}"
        )
