"""Serves an LLM: continuous batching, chunked prefill, a paged KV cache and a shared prefix.

One compiled step mixes chunks of prompts with tokens being decoded, and another only decodes.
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
PAGE, ROWS = 16, 32  # Tokens in a page, and in a step that has prompts.


@functools.partial(jax.jit, donate_argnames="pools")
def step(
    model: Model,
    pools: list[Any],
    rotary: jax_fmha.Rotary,
    tokens: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    offsets: jax.Array | None,
) -> tuple[jax.Array, list[Any]]:
    """Gives each slot's next token. Without `offsets`, each slot has one row."""

    def attend(pools: Any, query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
        return jax_fmha.append_and_attend(
            query, key, value, pools, table, lengths, rotary=rotary, query_offsets=offsets
        )

    features, pools = model(tokens, attend, pools)
    last = features if offsets is None else features[offsets[1:] - 1]
    return model.logits(last).argmax(-1), pools


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int
    answer: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0

    def pending(self) -> list[int]:
        return self.prompt[self.cached :] + self.answer[max(self.cached - len(self.prompt), 0) :]


class Server:
    """Every prompt starts with `system`. `longest` counts a prompt and its answer."""

    def __init__(self, model: Model, system: list[int], longest: int, slots: int = 4) -> None:
        self.model, config, width = model, model.config, -(-longest // PAGE)
        self.table = np.zeros((slots, width), np.int32)
        self.free = list(range((slots + 1) * width))
        shape = (len(self.free), PAGE, config.key_heads, config.head_size)
        self.pools = [[jnp.zeros(shape, model.embedding.dtype) for _ in "kv"] for _ in model.layers]
        angles = model.angles(jnp.arange(longest))
        self.rotary = jax_fmha.Rotary(jnp.cos(angles), jnp.sin(angles))
        # Requests share its whole pages, to which none of them writes.
        self.shared = Request(system[: len(system) // PAGE * PAGE], 0)
        while self.shared.cached < len(self.shared.prompt):
            self.advance([self.shared])

    def serve(self, waiting: list[Request]) -> Iterator[Request]:
        """Gives the requests as they finish. A waiting one takes the slot at once."""
        for request in waiting:
            request.pages, request.cached = list(self.shared.pages), self.shared.cached
        running: list[Request] = []
        while waiting or running:
            room = len(self.table) - len(running)
            running, waiting = running + waiting[:room], waiting[room:]
            self.advance(running)
            for request in list(running):
                has_ended = request.answer[-1:] == [self.model.config.end_token]
                if has_ended or len(request.answer) == request.limit:
                    running.remove(request)
                    self.free += request.pages[len(self.shared.pages) :]
                    yield request

    def advance(self, requests: list[Request]) -> None:
        slots = len(self.table)
        tokens, lengths, offsets = np.zeros(ROWS, np.int32), np.zeros(slots, np.int32), [0]
        for slot, request in enumerate(requests):
            # A long prompt is cut short, so that every later slot gets a row.
            chunk = request.pending()[: ROWS - offsets[-1] - (len(requests) - 1 - slot)]
            offsets.append(offsets[-1] + len(chunk))
            tokens[offsets[-2] : offsets[-1]] = chunk
            request.cached += len(chunk)
            while len(request.pages) * PAGE < request.cached:
                request.pages.append(self.free.pop())
            self.table[slot, : len(request.pages)], lengths[slot] = request.pages, request.cached
        # An idle slot has length 0, so its row is neither written nor attended to.
        if offsets[-1] == len(requests):
            batch: Any = tokens[:slots], self.table, lengths, None
        else:
            batch = tokens, self.table, lengths, np.pad(offsets, (0, slots - len(requests)), "edge")
        chosen, self.pools = step(self.model, self.pools, self.rotary, *batch)
        for request, token in zip(requests, chosen.tolist(), strict=False):
            if not request.pending():
                request.answer.append(token)


def check(model: Model, requests: list[Request]) -> None:
    """In 16 bits, rounding may decide between nearly equal logits."""
    longest = max(len(request.prompt + request.answer) for request in requests)
    gaps = []
    for request in requests:
        tokens = request.prompt + request.answer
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
        Request(system + text.encode(turn.format(each)), arguments.tokens)
        for each in arguments.questions
    ]
    server = Server(model, system, max(len(each.prompt) + each.limit for each in requests))
    start = time.perf_counter()
    for request in server.serve(requests):
        print(f"{arguments.questions[requests.index(request)]}\n    {text.decode(request.answer)}")
    rate = sum(len(each.answer) for each in requests) / (time.perf_counter() - start)
    print(f"{rate:.1f} tokens per second on {jax.devices()[0].device_kind}.")
    if arguments.check:
        check(model, requests)


if __name__ == "__main__":
    main()
