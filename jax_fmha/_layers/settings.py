"""The options of `dot_product_attention` that a layer's constructor takes."""

from typing import Any

import jax
import numpy as np

from jax_fmha import positions
from jax_fmha._frontend import arguments
from jax_fmha._frontend import options as option_checks


def checked_settings(
    num_heads: int,
    *,
    scale: Any,
    logits_soft_cap: Any,
    alibi_slopes: Any,
    reproducible: Any,
    implementation: Any,
) -> dict[str, Any]:
    """As hashable Python values, so that a layer's state stays that of the framework's own."""
    with jax.ensure_compile_time_eval():
        if isinstance(alibi_slopes, bool):
            alibi_slopes = positions.alibi_slopes(num_heads) if alibi_slopes else None
        slopes = option_checks.per_head("alibi_slopes", alibi_slopes, num_heads)
        if isinstance(slopes, jax.core.Tracer):
            raise TypeError("alibi_slopes must not be traced, as the layer keeps them as numbers")
        return {
            "scale": None if scale is None else option_checks.static_number("scale", scale),
            "logits_soft_cap": option_checks.soft_cap(logits_soft_cap),
            "alibi_slopes": None if slopes is None else tuple(np.asarray(slopes).tolist()),
            "reproducible": arguments.flag("reproducible", reproducible),
            "implementation": arguments.implementation(implementation),
        }
