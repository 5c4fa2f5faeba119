"""What the tests of 8-bit attention share."""

import jax
import numpy as np

from tests.support.inputs import normal
from tests.support.options import random_mask, random_ranges, runs

OPTIONS = {
    "window": {"local_window_size": (150, 7), "scale": -0.1},
    "cap and sinks": {"logits_soft_cap": 2.0, "sinks": np.float32([3, -2, 8, 0])},
    "masks": {
        "segment_ids": (runs([130, 70]), runs([300, 200])),
        "key_ranges": random_ranges((2, 200), 500),
        "global_keys": 140,
        "mask": random_mask((200, 500), 128),
    },
    "bias, slopes and dropout": {
        "bias": normal((200, 500)),
        "alibi_slopes": np.float32([0.01, 0, 0.02, 0]),
        "dropout_rate": 0.2,
        "dropout_rng": jax.random.key(0),
    },
}


def relative_error(actual, exact):
    return np.linalg.norm(np.asarray(actual).astype(float) - exact) / np.linalg.norm(exact)
