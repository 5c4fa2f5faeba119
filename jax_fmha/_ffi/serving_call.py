"""What a paged call adds to the forward target's, for the append and decode kernels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._ffi import routes, scratch
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.attention_call import padded_size
from jax_fmha._ffi.custom_call import Operand, Result
from jax_fmha._integers import is_at_most, minimum
from jax_fmha._layouts import LAYOUTS
from jax_fmha._problem import Inputs, Options, Scales, ScoreMod, is_by_row
from jax_fmha._xla.append import updated_arrays

_DECODE_OPTIONS = ("draft_depths", "scale", "sinks", "slopes", "out_scales", "mask")


class ServingCall:
    """cc/ffi/decode_serving.cc is the other side."""

    def __init__(self, inputs: Inputs, options: Options, arrangement: Arrangement) -> None:
        self._inputs, self._options, self._arrangement = inputs, options, arrangement
        self._decode_queries = routes.decode_queries(inputs, options)
        self.decodes_all = inputs.query_offsets is None and is_at_most(
            inputs.query.shape[-3], self._decode_queries
        )

    def for_families(self) -> tuple[Inputs, Options]:
        """If they do not run, XLA need make no table and broadcast nothing for them."""
        if not self.decodes_all:
            return self._inputs, self._options
        names = [
            name
            for name in ("key_scales", "value_scales")
            if not is_by_row(getattr(self._inputs, name))
        ]
        absent: dict[str, Any] = dict.fromkeys((*names, *_DECODE_OPTIONS))
        return self._inputs._replace(**absent), dataclasses.replace(
            self._options, score_mod=ScoreMod()
        )

    def fixed_split_parts(self) -> int:
        if not self._options.reproducible or self.decodes_all:
            return 0
        inputs = self._inputs
        queries, group_heads = inputs.query.shape[-3:-1]
        return scratch.fixed_split_parts(
            sequences=self._arrangement.shared_size * inputs.sequences,
            min_queries=queries if inputs.query_offsets is None else self._decode_queries + 1,
            max_queries=queries,
            keys=inputs.keys,
            group_heads=group_heads,
        )

    def extend(
        self, operands: list[Operand], results: list[Result], attributes: dict[str, Any]
    ) -> dict[int, int]:
        """Adds to the three, and gives which operands become which results."""
        inputs, options, new = self._inputs, self._options, self._inputs.new_tokens
        optional = self._operands()
        attributes["serving_operands"] = np.uint32(
            sum(1 << bit for bit, arrays in enumerate(optional) if arrays)
        )
        attributes["page_layout"] = np.int32(list(LAYOUTS).index(options.page_layout.name))
        attributes["decode_queries"] = np.int32(self._decode_queries)
        if self._decode_queries:
            attributes["decode_soft_cap"] = np.float32(options.score_mod.soft_cap or 0)
            results.append(self._decode_scratch())
        aliases = {}
        if new is not None:
            if new.rotary is not None:
                attributes["rotary_is_interleaved"] = new.rotary.interleaved
                results.append(
                    self._arrangement.result(inputs.query.shape[-3:], inputs.query.dtype)
                )
            for index in self._updated_operands(operands):
                array, order = operands[index].array, operands[index].order
                aliases[index] = len(results)
                results.append(Result(array.shape, array.dtype, order))
            attributes["updated_pools"] = np.int32(len(aliases))
        operands += (array for arrays in optional for array in arrays)
        return aliases

    def updated_pools(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        if self._inputs.new_tokens is None:
            return []
        count = len(updated_arrays(self._inputs, self._options.page_layout))
        return list(map(self._arrangement.restore_pool, results[-count:]))

    def _updated_operands(self, operands: Sequence[Operand]) -> list[int]:
        """In the order of `updated_arrays`. Keys come before values, and so do their scales."""
        scales = (index for index, each in enumerate(operands) if each.holds_scales_by_row)
        both = self._inputs.key_scales, self._inputs.value_scales
        return [
            index
            for pool in range(2 - self._options.page_layout.is_joint)
            for index in ([1 + pool, next(scales)] if is_by_row(both[pool]) else [1 + pool])
        ]

    def _operands(self) -> list[list[Operand]]:
        """In the order of the bits of `serving_operands`."""
        inputs, arrangement, new = self._inputs, self._arrangement, self._inputs.new_tokens
        decodes, rotary = self._decode_queries > 0, None if new is None else new.rotary

        def compact(
            *arrays: jax.Array | None, when: bool = decodes, is_large: bool = False
        ) -> list[Operand]:
            return [
                arrangement.compact(each, is_large=is_large)
                for each in arrays
                if when and each is not None
            ]

        def of_heads(scales: Scales | None) -> list[Operand]:
            is_needed = (decodes or new is not None) and not is_by_row(scales)
            return [] if scales is None else compact(scales.values, when=is_needed)

        return [
            of_heads(inputs.key_scales),
            of_heads(inputs.value_scales),
            compact(inputs.draft_depths, when=decodes or rotary is not None),
            compact(None if inputs.scale is None else inputs.scale[..., None]),
            compact(inputs.sinks),
            compact(inputs.slopes),
            compact(inputs.out_scales),
            compact(None if inputs.mask is None else inputs.mask.squeeze(-3), is_large=True),
            [] if new is None else [arrangement.operand(new.key), arrangement.operand(new.value)],
            [] if rotary is None else compact(rotary.cos, rotary.sin, when=True, is_large=True),
            [] if new is None else compact(new.positions, when=rotary is not None),
        ]

    def _decode_scratch(self) -> Result:
        inputs, arrangement = self._inputs, self._arrangement
        queries, group_heads = inputs.query.shape[-3:-1]
        words = scratch.decode_words(
            partitionable=math.prod(arrangement.split_shape),
            sequences=arrangement.shared_size * inputs.sequences,
            rows=minimum(queries, self._decode_queries) * group_heads,
            keys=inputs.keys,
            value_size=padded_size(self._options.value_size(inputs), inputs),
            reproducible=self._options.reproducible,
        )
        return arrangement.scratch((words,), jnp.int32)
