"""Dense attention workloads, and the peers that run them."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_fmha
from benchmarks.calls import Call, TorchCall
from benchmarks.workload import OURS, Case, against, normal, widened

Attend = Callable[[jax.Array, jax.Array, jax.Array], Any]


@dataclasses.dataclass(frozen=True)
class Attention:
    name: str
    batch: int
    tokens: int
    heads: tuple[int, int]
    sizes: tuple[int, int]
    causal: bool = False
    left: int | None = None
    cap: float | None = None
    unit: str = "TFLOP/s"

    @property
    def trains(self) -> bool:
        """Whether the gradients are computed too, which counts as 3.5 times the work."""
        return self.name.startswith("train/")

    def describe(self) -> str:
        size = "/".join(map(str, dict.fromkeys(self.sizes)))
        parts = [f"{self.batch} x {self.tokens}", "{}/{}".format(*self.heads), f"d{size}"]
        parts += ["causal"] * self.causal + [f"window ({self.left}, 0)"] * (self.left is not None)
        return ", ".join(parts + [f"cap {self.cap}"] * (self.cap is not None))

    def operations(self) -> float:
        reach = self.tokens if self.left is None else self.left + 1
        rows = range(self.tokens)
        pairs = sum(min(row + 1, reach) for row in rows) if self.causal else self.tokens**2
        return (
            2 * sum(self.sizes) * pairs * self.batch * self.heads[0] * (3.5 if self.trains else 1)
        )

    def inputs(self) -> list[jax.Array]:
        """Q, K and V, and in training dO."""
        (query_heads, kv_heads), (head_size, value_size) = self.heads, self.sizes
        return [
            normal((self.batch, self.tokens, heads, size), seed)
            for seed, (heads, size) in enumerate(
                [(query_heads, head_size), (kv_heads, head_size), (kv_heads, value_size)]
                + [(query_heads, value_size)] * self.trains
            )
        ]

    def prepare(self) -> Case:
        inputs = self.inputs()
        calls: dict[str, Call | TorchCall] = {
            name: Call(self.whole_step(attend), *inputs)
            for name, attend in self._jax_contenders().items()
        }
        if self.left is None and not self.trains and importlib.util.find_spec("fa3_fwd"):
            calls["FA3"] = TorchCall(self.fa3_in_torch, inputs)
        reference = functools.partial(in_float32, causal=self.causal, left=self.left, cap=self.cap)
        exact = compiled_quickly(self.whole_step(reference))
        check = against(lambda: exact(*widened(self.sample(inputs))), self.sample)
        return Case(self.operations() / 1e12, calls, check)

    def whole_step(self, attend: Attend) -> Callable[..., Any]:
        return with_gradients(attend) if self.trains else attend

    def _jax_contenders(self) -> dict[str, Attend]:
        window = None if self.left is None else (self.left, 0)
        ours = functools.partial(
            jax_fmha.dot_product_attention,
            is_causal=self.causal,
            local_window_size=window,
            logits_soft_cap=self.cap,
            return_lse=True,
            implementation="cuda",
        )
        if self.cap is not None:  # The peers' JAX forms have none.
            return {OURS: ours}
        contenders: dict[str, Attend] = {OURS: ours, "cuDNN": self.cudnn}
        if self.sizes == (128, 128) and importlib.util.find_spec("flash_attn3_jax"):
            contenders["FA3"] = self._fa3_in_jax
        return contenders

    def cudnn(self, *inputs: jax.Array) -> jax.Array:
        """Takes query, key, value, and maybe a bias."""
        # What jax.nn calls. jax.nn itself refuses a value size that differs from the key's.
        from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

        return dot_product_attention(
            *inputs,
            scale=self.sizes[0] ** -0.5,
            mask_type=MaskType.CAUSAL if self.causal else MaskType.NO_MASK,
            sliding_window_length=None if self.left is None else self.left + 1,
        )

    def _fa3_in_jax(self, *inputs: jax.Array) -> jax.Array:
        from flash_attn3_jax import flash_mha

        window = (-1, -1) if self.left is None else (self.left, 0)
        return flash_mha(*inputs, is_causal=self.causal, window_size=window)

    def fa3_in_torch(self, *tensors: Any) -> Any:
        from fa3_fwd_interface import flash_attn_func

        return flash_attn_func(*tensors, causal=self.causal, softcap=self.cap or 0.0)

    def sample(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """The last batch element's last KV head, with its query heads."""
        return [array[-1, :, -(array.shape[2] // self.heads[1]) :] for array in arrays]


def with_gradients(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Takes dO after the inputs, and gives the output and their gradients."""

    def step(*arrays: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda *inputs: jax.tree.leaves(attend(*inputs))[0], *arrays[:-1])
        return out, pull_back(arrays[-1])

    return step


def in_float32(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: Any = 0.0,
    *,
    causal: bool = True,
    left: int | None = None,
    cap: float | None = None,
) -> jax.Array:
    """One KV head of one sequence, whose last tokens are the queries."""
    query, key, value = (array.astype(jnp.float32) for array in (query, key[:, 0], value[:, 0]))
    with jax.default_matmul_precision("highest"):
        logits = jnp.einsum("tnd,sd->nts", query, key) * query.shape[-1] ** -0.5
        logits = (logits if cap is None else cap * jnp.tanh(logits / cap)) + bias
        distance = jnp.arange(len(key) - len(query), len(key))[:, None] - jnp.arange(len(key))
        if causal:
            reach = len(key) if left is None else left
            logits = jnp.where((distance >= 0) & (distance <= reach), logits, -jnp.inf)
        return jnp.einsum("nts,sd->tnd", jax.nn.softmax(logits), value)


def compiled_quickly(function: Callable[..., Any]) -> Callable[..., Any]:
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(function, compiler_options=options)
