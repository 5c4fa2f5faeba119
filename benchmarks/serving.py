"""Varlen, paged KV cache and cascade workloads: GQA with 32/8 heads of size 128, causal."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from benchmarks.attention import compiled_quickly, in_float32, with_gradients
from benchmarks.calls import Call, TorchCall
from benchmarks.workload import OURS, WITHOUT_OPTION, Case, against, normal, widened

HEADS, KV_HEADS, SIZE = 32, 8, 128
GROUP = HEADS // KV_HEADS
OPTIONS: dict[str, Any] = {"is_causal": True, "return_lse": True, "implementation": "cuda"}


def spread(count: int, longest: int) -> tuple[int, ...]:
    """Many short lengths and a few long ones, in no order."""
    return tuple(
        max(1, int(longest * ((index * 37 % count + 1) / count) ** 3)) for index in range(count)
    )


def _offsets(lengths: Sequence[int]) -> jax.Array:
    return jnp.asarray(np.cumsum([0, *lengths]), jnp.int32)


def _operations(queries: Sequence[int], keys: Sequence[int]) -> float:
    pairs = sum(
        new * total - new * (new - 1) // 2 for new, total in zip(queries, keys, strict=True)
    )
    return 4 * SIZE * HEADS * pairs


def shuffled_pages(keys: Sequence[int], page_size: int) -> tuple[jax.Array, jax.Array, Any]:
    """Both pools, and the table on the host."""
    counts = -(-np.array(keys) // page_size)
    table = np.zeros((len(keys), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(
        counts.sum()
    )
    key, value = (normal((int(counts.sum()), page_size, KV_HEADS, SIZE), seed) for seed in (1, 2))
    return key, value, table


def paged_reference(
    query: jax.Array, pools: Sequence[jax.Array], pages: Any, keys: int
) -> jax.Array:
    """The output of one sequence's last KV head."""
    key, value = (pool[pages, :, -1:].reshape(-1, 1, SIZE)[:keys] for pool in pools)
    return compiled_quickly(in_float32)(query[:, -GROUP:], key, value)


def last_kv_head(rows: slice) -> Callable[[list[jax.Array]], jax.Array]:
    """Picks from the results what `paged_reference` gives."""
    return lambda arrays: arrays[0].reshape(-1, HEADS, SIZE)[rows, -GROUP:]


@dataclasses.dataclass(frozen=True)
class Paged:
    name: str
    shape: str
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    page_size: int
    beside_cudnn: bool = False
    capacity: int = 1  # So many times the slots, rows and table entries that are needed.
    # It is measured beside the call without it: "reproducible" or "e4m3 KV cache".
    option: str | None = None

    @property
    def unit(self) -> str:
        return "GB/s" if max(self.queries) <= 4 else "TFLOP/s"

    def describe(self) -> str:
        return f"{self.shape}, 32/8, d128, page {self.page_size}" + f", {self.option}" * bool(
            self.option
        )

    def prepare(self) -> Case:
        *pools, table = shuffled_pages(self.keys, self.page_size)
        query, is_decoding = normal((sum(self.queries), HEADS, SIZE), 0), self.unit == "GB/s"
        arguments = [query, *pools, jnp.asarray(table), jnp.asarray(self.keys)]
        if is_decoding and self.capacity == 1:
            arguments[0] = query.reshape(len(self.keys), -1, HEADS, SIZE)
            calls = {OURS: Call(_paged, *arguments)}
        else:
            calls = {OURS: Call(_paged, *arguments, _offsets(self.queries))}
        if self.capacity > 1:
            calls = {OURS: self._with_spare_capacity(*arguments), WITHOUT_OPTION: calls[OURS]}
        unchecked: tuple[str, ...] = ()
        if self.option is not None:
            plain, own = calls[OURS], list(calls[OURS].arguments)
            if self.option != "reproducible":
                own[1:3] = map(jax_fmha.quantize, pools)
                pools, unchecked = [pool.dequantize() for pool in own[1:3]], (WITHOUT_OPTION,)
            attend = functools.partial(_paged, reproducible=self.option == "reproducible")
            calls = {OURS: Call(attend, *own), WITHOUT_OPTION: plain}
        if self.beside_cudnn:
            calls["cuDNN"] = Call(_cudnn_decoding, *arguments, jnp.ones_like(arguments[-1]))

        # The longest sequence, which is the most likely to take split-KV, or a prompt.
        index = int(np.argmax(np.multiply(self.queries, self.keys)))
        rows = slice(sum(self.queries[:index]), sum(self.queries[: index + 1]))
        check = against(
            lambda: paged_reference(query[rows], pools, table[index], self.keys[index]),
            last_kv_head(rows),
        )
        moved = 2 * query.nbytes + 4 * sum(self.keys) * KV_HEADS * SIZE
        work = moved / 1e9 if is_decoding else _operations(self.queries, self.keys) / 1e12
        return Case(work, calls, check, unchecked)

    def _with_spare_capacity(
        self, query: Any, key: Any, value: Any, table: Any, lengths: Any
    ) -> Call:
        def grown(array: jax.Array, axes: int = 1) -> jax.Array:
            spare = [
                (0, size * (self.capacity - 1) * (axis < axes))
                for axis, size in enumerate(array.shape)
            ]
            return jnp.pad(array, spare)

        offsets = _offsets(grown(jnp.array(self.queries)).tolist())
        return Call(_paged, grown(query), key, value, grown(table, 2), grown(lengths), offsets)


def _paged(
    query: Any, key: Any, value: Any, table: Any, lengths: Any, offsets: Any = None, **options: Any
) -> Any:
    return jax_fmha.paged_attention(
        query, key, value, table, lengths, query_offsets=offsets, **OPTIONS, **options
    )


def _cudnn_decoding(query: Any, key: Any, value: Any, table: Any, lengths: Any, ones: Any) -> Any:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention

    table = table[:, None, :, None]
    return paged_attention(
        query, key, value, ones, lengths, table, table, scale=SIZE**-0.5, mask_type=MaskType.PADDING
    )


@dataclasses.dataclass(frozen=True)
class Cascade:
    name: str
    sequences: int
    shared_keys: int
    own_keys: int
    unit: str = "TFLOP/s"

    def describe(self) -> str:
        keys = f"{self.own_keys} keys after {self.shared_keys} shared"
        return f"{self.sequences} x {keys}, 1 new, 32/8, d128, page 16"

    def prepare(self) -> Case:
        own, ones = [self.own_keys] * self.sequences, [1] * self.sequences
        *pools, table = shuffled_pages([self.shared_keys, *own], 16)
        shared_table, own_table = table[:1], table[1:, : self.own_keys // 16]
        levels = [
            jax_fmha.CascadeLevel(
                _offsets([self.sequences]), jnp.asarray(shared_table), jnp.array([self.shared_keys])
            ),
            jax_fmha.CascadeLevel(_offsets(ones), jnp.asarray(own_table), jnp.array(own)),
        ]
        query, keys = normal((self.sequences, HEADS, SIZE), 0), self.shared_keys + self.own_keys
        call = Call(functools.partial(jax_fmha.cascade_attention, **OPTIONS), query, *pools, levels)
        check = against(
            lambda: paged_reference(query[:1], pools, np.append(shared_table, own_table[0]), keys),
            last_kv_head(slice(1)),
        )
        return Case(_operations(ones, [keys] * self.sequences) / 1e12, {OURS: call}, check)


@dataclasses.dataclass(frozen=True)
class Ragged:
    name: str
    count: int
    longest: int
    as_segments: bool = False
    unit: str = "TFLOP/s"

    def describe(self) -> str:
        shape = f"spread({self.count}, {self.longest}), 32/8, d128, causal"
        return shape + ", as one row with segment ids" * self.as_segments

    def prepare(self) -> Case:
        lengths, trains = spread(self.count, self.longest), "train" in self.name
        offsets, heads = _offsets(lengths), [HEADS, KV_HEADS, KV_HEADS] + [HEADS] * trains
        inputs = [normal((sum(lengths), each, SIZE), seed) for seed, each in enumerate(heads)]
        whole_step = with_gradients if trains else lambda attend: attend

        def call_of(attend: Callable[..., Any], layout: jax.Array = offsets) -> Call:
            def step(layout: jax.Array, *arrays: jax.Array) -> Any:
                return whole_step(lambda *inputs: attend(*inputs, layout))(*arrays)

            return Call(step, layout, *inputs)

        calls: dict[str, Call | TorchCall]
        calls = {OURS: call_of(functools.partial(jax_fmha.ragged_attention, **OPTIONS))}
        if self.as_segments:
            ids = jnp.asarray(np.repeat(np.arange(self.count), lengths))
            calls = {OURS: call_of(_in_segments, ids), WITHOUT_OPTION: calls[OURS]}
        elif not trains:
            calls["cuDNN"] = call_of(_cudnn_ragged)
            if importlib.util.find_spec("fa3_fwd"):
                calls["FA3"] = TorchCall(self._fa3_in_torch, [*inputs, offsets, offsets])
        # cuDNN's backward pass takes 41 GB here, and then gives a wrong dQ.
        elif importlib.util.find_spec("flash_attn3_jax"):
            calls["FA3"] = call_of(self._fa3_in_jax)

        def sample(arrays: Sequence[jax.Array]) -> list[jax.Array]:
            """The last sequence's last KV head, with its query heads."""
            return [array[-lengths[-1] :, -(array.shape[1] // KV_HEADS) :] for array in arrays]

        exact = compiled_quickly(whole_step(in_float32))
        check = against(lambda: exact(*widened(sample(inputs))), sample)
        return Case(_operations(lengths, lengths) * (3.5 if trains else 1) / 1e12, calls, check)

    def _fa3_in_jax(self, *arrays: jax.Array) -> jax.Array:
        from flash_attn3_jax import flash_mha_varlen

        longest = {"max_seqlen_q": self.longest, "max_seqlen_k": self.longest}
        return flash_mha_varlen(*arrays, is_causal=True, **longest)

    def _fa3_in_torch(self, *tensors: Any) -> Any:
        from fa3_fwd_interface import flash_attn_varlen_func

        return flash_attn_varlen_func(*tensors, self.longest, self.longest, causal=True)


def _in_segments(query: Any, key: Any, value: Any, ids: Any) -> Any:
    return jax_fmha.dot_product_attention(query, key, value, segment_ids=ids, **OPTIONS)


def _cudnn_ragged(query: Any, key: Any, value: Any, offsets: Any) -> Any:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    lengths, offsets = jnp.diff(offsets)[None], offsets[None]
    return dot_product_attention(
        query[None],
        key[None],
        value[None],
        None,
        None,
        lengths,
        lengths,
        offsets,
        offsets,
        scale=SIZE**-0.5,
        mask_type=MaskType.PADDING_CAUSAL,
    )[0]
