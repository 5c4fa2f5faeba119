"""Serves an LLM: continuous batching, chunked prefill, a paged KV cache and a shared prefix.

One compiled step serves every batch. It mixes chunks of prompts with tokens being decoded.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import language_model
import numpy as np
from language_model import Model

import jax_fmha

SYSTEM = "<|im_start|>system\nYou are a helpful assistant. Answer in one sentence.<|im_end|>\n"
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name a planet with rings.",
    "I have flour, eggs, milk, butter and a frying pan, and ten minutes before work. "
    "What could I make for breakfast?",
    "What does a compiler do?",
    "Who wrote Hamlet?",
]
PAGE, SLOTS, ROWS = 16, 4, 32  # Tokens in a page; requests and tokens in a step.


@functools.partial(jax.jit, donate_argnames="pools")
def step(
    model: Model,
    pools: Any,
    tokens: jax.Array,
    positions: jax.Array,
    *levels: jax_fmha.CascadeLevel,
) -> tuple[Any, jax.Array]:
    """`levels` are the shared prompt and the requests' own tokens. Gives each slot's next token."""
    layer_pages = len(pools[0]) // model.config.layers

    def attend(pools: Any, layer: jax.Array, query: jax.Array, *new: jax.Array) -> Any:
        shared, own = (
            level._replace(page_table=level.page_table + layer * layer_pages) for level in levels
        )
        offsets, table, lengths = own
        pools = jax_fmha.write_pages(pools, new, table, lengths, query_offsets=offsets)
        return pools, jax_fmha.cascade_attention(query, *pools, [shared, own])

    pools, features = model(tokens, positions, attend, pools)
    return pools, model.logits(features[levels[-1].query_offsets[1:] - 1]).argmax(-1)


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int
    answer: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0

    def pending(self) -> list[int]:
        return (self.prompt + self.answer)[self.cached :]


class Server:
    def __init__(self, model: Model, system: list[int], longest: int) -> None:
        self.model, config = model, model.config
        self.table_width = -(-max(longest, len(system)) // PAGE)
        self.free = list(range((SLOTS + 1) * self.table_width))
        shape = (config.layers * len(self.free), PAGE, config.key_heads, config.head_size)
        self.pools = tuple(jnp.zeros(shape, model.embedding.dtype) for _ in range(2))
        # The system prompt runs as a request, and keeps its pages.
        self.shared, request = Request([], 0), Request(system, 0)
        while not request.answer:
            self.advance([request])
        self.shared = request

    def serve(self, waiting: list[Request]) -> Iterator[Request]:
        """Gives the requests as they finish. A waiting one takes the slot at once."""
        running: list[Request] = []
        while waiting or running:
            room = SLOTS - len(running)
            running, waiting = running + waiting[:room], waiting[room:]
            self.advance(running)
            for request in list(running):
                if (
                    len(request.answer) == request.limit
                    or self.model.config.end_token in request.answer
                ):
                    running.remove(request)
                    self.free += request.pages
                    yield request

    def advance(self, requests: list[Request]) -> None:
        tokens, positions, offsets = np.zeros(ROWS, int), np.zeros(ROWS, int), [0]
        for slot, request in enumerate(requests):
            # A long prompt is cut short, so that every later slot gets a row.
            chunk = request.pending()[: ROWS - offsets[-1] - (len(requests) - 1 - slot)]
            offsets.append(offsets[-1] + len(chunk))
            rows = slice(*offsets[-2:])
            tokens[rows] = chunk
            positions[rows] = self.shared.cached + request.cached + np.arange(len(chunk))
            request.cached += len(chunk)
            while len(request.pages) * PAGE < request.cached:
                request.pages.append(self.free.pop())
        shared = self._level([self.shared], [0, offsets[-1]], 1)
        own = self._level(requests, offsets, SLOTS)
        self.pools, chosen = step(self.model, self.pools, tokens, positions, shared, own)
        for request, token in zip(requests, chosen.tolist(), strict=False):
            if not request.pending():
                request.answer.append(token)

    def _level(self, requests: list[Request], offsets: list[int], slots: int) -> Any:
        table, lengths = np.zeros((slots, self.table_width), int), np.zeros(slots, int)
        for slot, request in enumerate(requests):
            table[slot, : len(request.pages)], lengths[slot] = request.pages, request.cached
        idle = slots - len(requests)
        return jax_fmha.CascadeLevel(np.pad(offsets, (0, idle), "edge"), table, lengths)


def check(model: Model, system: list[int], requests: list[Request]) -> None:
    """In 16 bits, rounding may decide between nearly equal logits."""
    longest = max(len(system + request.prompt + request.answer) for request in requests)
    gaps = []
    for request in requests:
        tokens = system + request.prompt + request.answer
        logits = language_model.dense_logits(model, np.pad(tokens, (0, longest - len(tokens))))
        logits = np.asarray(logits)[len(tokens) - len(request.answer) - 1 : len(tokens) - 1]
        gaps += list(logits.max(1) - logits[np.arange(len(logits)), request.answer])
    print(f"{gaps.count(0)} of {len(gaps)} tokens are those of the dense model.")
    assert max(gaps) <= (0 if model.embedding.dtype == jnp.float32 else 0.5), max(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    language_model.add_arguments(parser)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--tokens", type=int, default=48, help="the longest answer")
    parser.add_argument("--check", action="store_true", help="compare with a plain dense model")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    model, text = language_model.load(arguments)

    system, turn = text.encode(SYSTEM), "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    requests = [
        Request(text.encode(turn.format(each)), arguments.tokens) for each in arguments.questions
    ]
    server = Server(model, system, max(len(each.prompt) + each.limit for each in requests))
    start = time.perf_counter()
    for request in server.serve(requests):
        print(f"{arguments.questions[requests.index(request)]}\n    {text.decode(request.answer)}")
    rate = sum(len(each.answer) for each in requests) / (time.perf_counter() - start)
    print(f"{rate:.1f} tokens per second on {jax.devices()[0].device_kind}.")
    if arguments.check:
        check(model, system, requests)


if __name__ == "__main__":
    main()
