"""The workloads."""

import dataclasses

from benchmarks import drop_in, indexer, programmable, sparse, step
from benchmarks.attention import Attention
from benchmarks.merge import Merge
from benchmarks.options import PairBias, costs
from benchmarks.quantized import MLA, Float8, Float8Cache, Sage
from benchmarks.serving import Cascade, Paged, Ragged, spread
from benchmarks.workload import Workload


def _decode(name: str, sequences: int, keys: int, new: int = 1) -> Paged:
    shape, lengths = f"{sequences} x {keys} keys, {new} new", (keys,) * sequences
    return Paged(f"decode/{name}", shape, (new,) * sequences, lengths, 16, beside_cudnn=new == 1)


def _chunk(page_size: int) -> Paged:
    shape = "8 x 8192 keys, 512 new"
    return Paged(f"serve/chunk-page{page_size}", shape, (512,) * 8, (8192,) * 8, page_size)


def _dense(kind: str, size: int, thousands: int, causal: bool) -> Attention:
    """32k tokens of a model that is 2048 wide."""
    name = f"{kind}/d{size}-{thousands}k" + "-causal" * causal
    cls = Float8 if kind == "fp8" else Attention
    return cls(name, 32 // thousands, 1024 * thousands, (2048 // size,) * 2, (size, size), causal)


_LLAMA = Attention("model/llama-8k", 2, 8192, (32, 8), (128, 128), causal=True)
_TRAINING = Attention("train/llama-8k", 2, 8192, (32, 8), (128, 128), causal=True)
_BERT = Attention("model/bert-128", 256, 128, (12, 12), (64, 64))

WORKLOADS: tuple[Workload, ...] = (
    *(
        _dense("fwd", size, thousands, causal)
        for size in (64, 128, 256)
        for thousands in (1, 4, 16)
        for causal in (False, True)
    ),
    _LLAMA,
    Attention("model/deepseek-8k", 2, 8192, (16, 16), (192, 128), causal=True),
    Attention("model/window-1k", 1, 16384, (32, 8), (128, 128), causal=True, left=1023),
    Attention("model/window-128", 2, 8192, (64, 8), (64, 64), causal=True, left=127),
    _BERT,
    Attention("model/bert-512", 64, 512, (12, 12), (64, 64)),
    Attention("model/dit-d72", 32, 1024, (16, 16), (72, 72)),
    Attention("model/softcap-8k", 2, 8192, (16, 8), (256, 256), causal=True, cap=50),
    PairBias("model/pair-bias", 64, 768, (8, 8), (32, 32)),
    _dense("train", 64, 4, False),
    _dense("train", 64, 4, True),
    _dense("train", 128, 1, True),
    _dense("train", 128, 4, False),
    _dense("train", 128, 4, True),
    _dense("train", 128, 16, True),
    _dense("train", 256, 4, False),
    _dense("train", 256, 4, True),
    _TRAINING,
    Attention("train/deepseek-8k", 2, 8192, (16, 16), (192, 128), causal=True),
    Attention("train/window-1k", 1, 16384, (32, 8), (128, 128), causal=True, left=1023),
    Ragged("train/ragged", 35, 4096),
    PairBias("train/pair-bias", 64, 768, (8, 8), (32, 32)),
    Ragged("feature/segments", 35, 4096, as_segments=True),
    Ragged("feature/segments-train", 35, 4096, as_segments=True),
    *costs(_LLAMA, _TRAINING, _BERT),
    Ragged("serve/ragged", 35, 4096),
    *map(_chunk, (1, 16, 128)),
    Paged(
        "serve/mixed",
        "2048 queries on 4096 keys, and 1 each on spread(96, 16384)",
        (2048, *[1] * 96),
        (4096, *spread(96, 16384)),
        16,
    ),
    _decode("64x4k", 64, 4096),
    _decode("256x512", 256, 512),
    _decode("1x128k", 1, 131072),
    _decode("8x2k", 8, 2048),
    Paged("decode/skewed", "spread(64, 32768) keys, 1 new", (1,) * 64, spread(64, 32768), 16),
    _decode("speculative-4", 64, 4096, new=4),
    Paged(
        "feature/spare-capacity",
        "64 x 1024 keys, 1 new, in 20 times the room",
        (1,) * 64,
        (1024,) * 64,
        16,
        capacity=20,
    ),
    *step.ROWS,
    Paged("step/reproducible", "1 x 32768 keys, 1 new", (1,), (32768,), 16, option="reproducible"),
    dataclasses.replace(_chunk(16), name="cache/fp8-prefill", option="e4m3 KV cache"),
    Cascade("cascade/128x16k", 128, 16384, 256),
    *(_dense("fp8", size, 16, causal) for size in (128, 256) for causal in (False, True)),
    Sage("feature/sage", 2, 16384, (16, 16), (128, 128)),
    Float8Cache("decode/fp8-cache", 64, 8192),
    MLA(16, 64, 8192, "GB/s"),
    MLA(128, 64, 8192, "TFLOP/s"),
    MLA(128, 64, 8192, "TFLOP/s", is_fp8=True),
    Merge(2, 16384),
    Merge(8, 4096),
    Merge(128, 64),
    *programmable.ROWS.values(),
    *sparse.ROWS,
    *indexer.ROWS,
    *drop_in.ROWS,
)
