"""Workloads with a score function or a block mask, beside PyTorch's FlexAttention.

Each function takes `xp`, which is `jax.numpy` or `torch`, and then the array that it captures.
"""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from benchmarks.attention import Attention, compiled_quickly
from benchmarks.calls import Call, TorchCall
from benchmarks.workload import OURS, Case, against, normal, widened

FLEX = "FlexAttention"
DOCUMENTS, PREFIX = (9000, 300, 5000, 1200, 7000, 68, 2200, 8000), 256
BLOCK = 128
REFERENCE_ROWS = 1024  # The reference holds the logits of so many rows at a time.


def alibi(xp: Any, slopes: Any, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return score + slopes[h] * (k - q)


def relative(xp: Any, table: Any, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return score + table[h, xp.clip(q - k, 0, table.shape[1] - 1)]


def t5(xp: Any, table: Any, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """On each side, 8 buckets of one distance and 8 that widen up to a distance of 128."""
    distance = xp.abs(k - q)
    # Powers of two are exactly on an edge, where the logarithm's rounding must not decide.
    far = 8 + xp.log2((distance + 0.01) / 8) * 2
    far = far.astype(jnp.int32) if xp is jnp else far.to(xp.int32)
    bucket = xp.where(distance < 8, distance, xp.clip(far, 8, 15))
    return score + table[h, bucket + xp.where(k > q, 16, 0)]


def documents(xp: Any, starts: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """`starts` has the first position of each token's document."""
    return (starts[q] == starts[k]) & ((k <= q) | (k - starts[k] < PREFIX))


def _is_near(xp: Any, q: Any, k: Any, size: int, reach: int) -> Any:
    # Without abs, two of which the ptxas of CUDA 13.0 would compile wrongly in the reference.
    offset = xp.clip(q, reach, size - 1 - reach) - k
    return (-reach <= offset) & (offset <= reach)


def neighbours(xp: Any, _: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return _is_near(xp, q // 128, k // 128, 128, 6) & _is_near(xp, q % 128, k % 128, 128, 6)


def video(xp: Any, _: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    q, k = q // 384, k // 384
    return (
        _is_near(xp, q // 60, k // 60, 5, 1)
        & _is_near(xp, q // 10 % 6, k // 10 % 6, 6, 1)
        & _is_near(xp, q % 10, k % 10, 10, 1)
    )


def listed(xp: Any, blocks: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return blocks[h, q // BLOCK, k // BLOCK]


def slopes(heads: int, tokens: int) -> jax.Array:
    return jnp.asarray(jax_fmha.alibi_slopes(heads))


def by_distance(heads: int, tokens: int) -> jax.Array:
    return normal((heads, tokens), 4).astype(jnp.float32)


def by_bucket(heads: int, tokens: int) -> jax.Array:
    return by_distance(heads, 32)


def document_starts(heads: int, tokens: int) -> jax.Array:
    starts = np.cumsum(DOCUMENTS) - DOCUMENTS
    return jnp.asarray(np.repeat(starts, DOCUMENTS)[:tokens], jnp.int32)


def random_blocks(heads: int, tokens: int) -> jax.Array:
    count = tokens // BLOCK
    chosen = np.random.default_rng(0).random((heads, count, count)) < 0.1
    return jnp.asarray(chosen | np.eye(count, dtype=bool))


@dataclasses.dataclass(frozen=True)
class Programmable(Attention):
    what: str = ""
    score: Callable[..., Any] | None = None
    mask: Callable[..., Any] | None = None
    # Gives the array that they capture, for so many query heads and tokens.
    captured: Callable[[int, int], jax.Array] = lambda heads, tokens: jnp.zeros(1)
    learns: bool = False  # Whether training includes that array's gradient.

    @property
    def trains(self) -> bool:
        return self.name.endswith("-train")

    def and_training(self) -> tuple["Programmable", "Programmable"]:
        return self, dataclasses.replace(self, name=f"{self.name}-train")

    def describe(self) -> str:
        gradient = ", with the table's gradient" * (self.learns and self.trains)
        return f"{super().describe()}; {self.what}{gradient}"

    def array(self) -> jax.Array:
        return self.captured(self.heads[0], self.tokens)

    def is_visible(self, xp: Any, array: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        if self.mask:
            return self.mask(xp, array, b, h, q, k)
        return k <= q if self.causal else k >= 0

    def operations(self) -> float:
        if not self.mask:
            return super().operations()
        heads = self.heads[0] if self.mask is listed else 1
        h, k = jnp.arange(heads)[:, None], jnp.arange(self.tokens)

        @jax.jit
        def pairs_by_row(array: jax.Array) -> jax.Array:
            return jax.lax.map(
                lambda q: self.is_visible(jnp, array, 0, h, q, k).sum(), k, batch_size=BLOCK
            )

        pairs = np.asarray(pairs_by_row(self.array())).sum(dtype=float) * self.heads[0] / heads
        return 2 * sum(self.sizes) * pairs * self.batch * (3.5 if self.trains else 1)

    def block_mask(self, array: jax.Array) -> Any:
        if self.mask is listed:
            return jax_fmha.BlockMask.from_dense(array[None], block_size=BLOCK)
        return self.mask and jax_fmha.create_block_mask(
            functools.partial(self.mask, jnp, array), self.tokens, self.tokens
        )

    def step(self, block_mask: Any, array: jax.Array, *inputs: jax.Array) -> Any:
        return self._step(functools.partial(self._attend, block_mask), array, *inputs)

    def prepare(self) -> Case:
        inputs, array = self.inputs(), self.array()
        calls: dict[str, Call | TorchCall] = {
            OURS: Call(self.step, self.block_mask(array), array, *inputs)
        }
        if has_torch():
            calls[FLEX] = TorchCall(Flex(self), [array, *inputs])

        def exact() -> Any:
            step = compiled_quickly(functools.partial(self._step, self._in_float32))
            out, *gradients = jax.tree.leaves(step(array, *widened(self.sample(inputs))))
            return out, gradients[:3], self.sample(gradients[3:])

        return Case(self.operations() / 1e12, calls, against(exact, self.sample))

    def sample(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """The last KV head with its query heads, in the whole batch: a table's gradient sums it."""
        return [
            each[:, :, -(each.shape[2] // self.heads[1]) :]
            if each.ndim == 4
            else each[-(len(each) // self.heads[1]) :]
            for each in arrays
        ]

    def _step(self, attend: Callable[..., Any], array: jax.Array, *inputs: jax.Array) -> Any:
        """`attend` takes query, key, value and the array."""
        if self.learns:
            return self.whole_step(attend)(*inputs[:3], array, *inputs[3:])
        return self.whole_step(lambda *three: attend(*three, array))(*inputs)

    def _attend(self, block_mask: Any, *arrays: jax.Array) -> Any:
        return jax_fmha.dot_product_attention(
            *arrays[:3],
            score_mod=self.score and functools.partial(self.score, jnp, arrays[3]),
            block_mask=block_mask,
            is_causal=self.causal,
            return_lse=True,
            implementation="cuda",
        )

    def _in_float32(
        self, query: jax.Array, key: jax.Array, value: jax.Array, array: jax.Array
    ) -> jax.Array:
        """Takes the sample of the inputs."""
        b, h, k = jnp.arange(self.batch), jnp.arange(self.heads[0]), jnp.arange(self.tokens)
        b, h = b[:, None, None, None], h[-query.shape[2] :, None, None]

        @jax.checkpoint
        def some_rows(q: jax.Array) -> jax.Array:
            logits = jnp.einsum("btnd,bsd->bnts", query[:, q], key[:, :, 0], precision="highest")
            logits, indices = logits * self.sizes[0] ** -0.5, (b, h, q[:, None], k)
            if self.score:
                logits = self.score(jnp, array, logits, *indices)
            logits = jnp.where(self.is_visible(jnp, array, *indices), logits, -jnp.inf)
            probs = jax.nn.softmax(logits)
            return jnp.einsum("bnts,bsd->tbnd", probs, value[:, :, 0], precision="highest")

        out = jax.lax.map(some_rows, k.reshape(-1, math.gcd(self.tokens, REFERENCE_ROWS)))
        return out.reshape(self.tokens, *out.shape[2:]).swapaxes(0, 1)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


class Flex:
    """A workload in FlexAttention. The first call compiles it and builds its block mask."""

    def __init__(self, workload: Programmable) -> None:
        self._workload = workload
        self._attend: Callable[..., Any] | None = None

    def __call__(self, array: Any, *tensors: Any) -> list[Any]:
        import torch

        row = self._workload
        array.requires_grad_(row.learns and row.trains)
        self._attend = self._attend or self._compile(array)
        inputs = [each.transpose(1, 2).requires_grad_(row.trains) for each in tensors[:3]]
        out, gradients = self._attend(*inputs), ()
        if row.trains:
            leaves = inputs + [array] * row.learns
            gradients = torch.autograd.grad(out, leaves, tensors[3].transpose(1, 2))
        tokens_first = [each.detach().transpose(1, 2) for each in (out, *gradients[:3])]
        return [each.contiguous() for each in (*tokens_first, *gradients[3:])]

    def _compile(self, array: Any) -> Callable[..., Any]:
        import torch
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        torch.compiler.reset()  # After a few compilations of one function, it would run eagerly.
        row, score, mask = self._workload, self._workload.score, self._workload.mask

        def score_mod(logit: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
            return score(torch, array, logit, b, h, q, k)

        def mask_mod(b: Any, h: Any, q: Any, k: Any) -> Any:
            return mask(torch, array, b, h, q, k) if mask else k <= q

        block_mask = None
        if mask or row.causal:
            sizes = None, row.heads[0] if mask is listed else None, row.tokens, row.tokens
            build = create_block_mask
            if row.tokens > 16384:  # Eagerly it holds every pair, but compiling can take minutes.
                build = torch.compile(build, dynamic=False)
            block_mask = build(mask_mod, *sizes, device=array.device)
        return functools.partial(
            torch.compile(flex_attention, dynamic=False),
            score_mod=score and score_mod,
            block_mask=block_mask,
            enable_gqa=row.heads[0] != row.heads[1],
            # With more stages, the loads from T5's table do not fit in shared memory.
            kernel_options={"num_stages": 1} if score is t5 else None,
        )


_FORWARD = (
    Programmable(
        *("flex/alibi", 2, 8192, (32, 8), (128, 128)),
        causal=True,
        what="ALiBi",
        score=alibi,
        captured=slopes,
    ),
    Programmable(
        *("flex/relative", 2, 8192, (16, 16), (128, 128)),
        causal=True,
        what="a bias for each head and distance",
        score=relative,
        captured=by_distance,
    ),
    Programmable(
        *("flex/t5", 4, 4096, (16, 16), (64, 64)),
        what="T5's 32 buckets",
        score=t5,
        captured=by_bucket,
        learns=True,
    ),
    Programmable(
        *("flex/documents", 1, sum(DOCUMENTS), (32, 8), (128, 128)),
        what=f"{len(DOCUMENTS)} documents, causal but for each one's first {PREFIX} keys",
        mask=documents,
        captured=document_starts,
    ),
    Programmable(
        *("flex/neighbours", 4, 128 * 128, (16, 16), (64, 64)),
        what="a 13 x 13 window on a 128 x 128 image",
        mask=neighbours,
    ),
    Programmable(
        *("flex/video", 1, 5 * 6 * 10 * 384, (12, 12), (128, 128)),
        what="3 x 3 x 3 of 5 x 6 x 10 tiles of 384 tokens",
        mask=video,
    ),
    Programmable(
        *("sparse/blocks", 1, 32768, (16, 16), (128, 128)),
        what=f"each head's diagonal and a random tenth of its {BLOCK} x {BLOCK} blocks",
        mask=listed,
        captured=random_blocks,
    ),
)
ROWS = {row.name: row for forward in _FORWARD for row in forward.and_training()}
