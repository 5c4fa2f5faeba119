"""Dense workloads with a bias, and the cost of each other option."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_fmha
from benchmarks.attention import Attention, compiled_quickly, in_float32
from benchmarks.calls import Call
from benchmarks.workload import OURS, WITHOUT_OPTION, Case, against, normal, widened

_attend = functools.partial(jax_fmha.dot_product_attention, return_lse=True, implementation="cuda")


class PairBias(Attention):
    """With a bias that the batch shares, and in training with its gradient."""

    def describe(self) -> str:
        return f"{super().describe()}, bias [1,N,T,S]"

    def prepare(self) -> Case:
        inputs = self.inputs()
        inputs.insert(3, normal((1, self.heads[0], self.tokens, self.tokens), 4))
        calls = {
            name: Call(self.whole_step(attend), *inputs)
            for name, attend in {OURS: _attend, "cuDNN": self.cudnn}.items()
        }

        def last_head(arrays: list[jax.Array]) -> list[jax.Array]:
            return [array[:, -1:] if len(array) == 1 else array[:, :, -1:] for array in arrays]

        def reference(*arrays: jax.Array) -> jax.Array:
            one = functools.partial(in_float32, bias=arrays[3][0], causal=self.causal)
            return jax.vmap(one)(*arrays[:3])

        exact = compiled_quickly(self.whole_step(reference))
        check = against(lambda: exact(*widened(last_head(inputs))), last_head)
        return Case(self.operations() / 1e12, calls, check)


@dataclasses.dataclass(frozen=True)
class Option:
    """A workload with one more option, beside the same without it."""

    name: str
    base: Attention
    what: str
    constants: tuple[tuple[str, Any], ...] = ()
    # Gives the options that are arrays, for so many query heads and tokens.
    arrays: Callable[[int, int], dict[str, jax.Array]] = lambda heads, tokens: {}
    is_packed: bool = False
    unit: str = "TFLOP/s"

    def describe(self) -> str:
        return f"{self.base.name} with {self.what}"

    def prepare(self) -> Case:
        base, inputs = self.base, self.base.inputs()
        arrays = self.arrays(base.heads[0], base.tokens)
        plain = {"is_causal": base.causal}

        def step(attend: Any, arrays: dict[str, jax.Array], *inputs: jax.Array) -> Any:
            options = plain | dict(self.constants) | arrays
            return base.whole_step(functools.partial(attend, **options))(*inputs)

        ours, own_inputs = _attend, inputs
        if self.is_packed:
            ours = functools.partial(jax_fmha.packed_qkv_attention, **_attend.keywords)
            own_inputs = [jnp.stack(inputs, 2)]
        calls = {
            OURS: Call(functools.partial(step, ours), arrays, *own_inputs),
            WITHOUT_OPTION: Call(base.whole_step(functools.partial(_attend, **plain)), *inputs),
        }

        # The first batch element and KV head, whose dropout does not depend on the others'.
        def sample(arrays: list[jax.Array]) -> list[jax.Array]:
            return [array[:1, :, : array.shape[2] // base.heads[1]] for array in arrays]

        group = base.heads[0] // base.heads[1]
        in_plain_jax = functools.partial(jax_fmha.dot_product_attention, implementation="xla")
        exact = compiled_quickly(functools.partial(step, in_plain_jax))
        of_group = {name: each[:group] if each.ndim == 1 else each for name, each in arrays.items()}
        check = against(lambda: exact(of_group, *widened(sample(inputs))), sample)
        return Case(base.operations() / 1e12, calls, check, unchecked=(WITHOUT_OPTION,))


def costs(llama: Attention, training: Attention, bert: Attention) -> list[Option]:
    return [
        Option(
            "feature/dense-mask",
            llama,
            "causality as a boolean array",
            (("is_causal", False),),
            lambda _, tokens: {"mask": jnp.tri(tokens, dtype=bool)},
        ),
        Option(
            "feature/alibi",
            llama,
            "ALiBi",
            arrays=lambda heads, _: {"alibi_slopes": jax_fmha.alibi_slopes(heads)},
        ),
        Option(
            "feature/sinks",
            llama,
            "sinks",
            arrays=lambda heads, _: {"sinks": jnp.linspace(0, 8, heads)},
        ),
        Option(
            "feature/dropout",
            training,
            "dropout 0.1",
            (("dropout_rate", 0.1),),
            lambda *_: {"dropout_rng": jax.random.key(0)},
        ),
        Option("feature/reproducible", training, "reproducible=True", (("reproducible", True),)),
        Option("feature/packed", bert, "packed inputs", is_packed=True),
    ]
