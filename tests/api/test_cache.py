"""Writing pages, checking metadata, and a server's whole loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jax_fmha import check_metadata, paged_attention, write_pages
from tests.support.batches import Batch, offsets_of
from tests.support.inputs import normal

TABLE = np.array([[3, 1, 5], [0, 2, 4], [6, 6, 6]], np.int32)


def written(pool, tokens, table, lengths, counts):
    """`write_pages` as a loop, on "NHD" pages."""
    pool, page_size, rows = pool.copy(), pool.shape[1], iter(tokens)
    for pages, length, count in zip(table, lengths, counts, strict=True):
        for position in range(length - count, length):
            row = next(rows)
            if 0 <= position < len(pages) * page_size and 0 <= pages[position // page_size] < len(
                pool
            ):
                pool[pages[position // page_size], position % page_size] = row
    return pool


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("rows", "counts", "lengths", "table"),
    [
        ((3,), [1, 1, 1], [5, 12, 0], TABLE),
        ((3, 3), [3, 3, 3], [6, 2, 0], TABLE),
        ((12,), [7, 0, 2], [9, 3, 2], TABLE),
        ((12,), [7, 4, 1], [9, 14, -(2**31)], TABLE),
        ((12,), [9, 3, 0], [9, 3, 0], np.array([[-1, 1, 7], [0, 2, 4], [6, 6, 6]])),
    ],
    ids=["idle", "negative-positions", "offsets", "bad-lengths", "bad-pages"],
)
def test_writing(layout, rows, counts, lengths, table):
    pools = tuple(normal((7, 4, 2, size), np.float32, seed=size) for size in (8, 5))
    tokens = tuple(normal((*rows, 2, size), np.float32) for size in (8, 5))
    as_laid_out = (lambda pool: pool) if layout == "NHD" else (lambda pool: pool.swapaxes(1, 2))
    results = write_pages(
        tuple(map(as_laid_out, pools)),
        tokens,
        jnp.asarray(table),
        jnp.asarray(lengths),
        query_offsets=offsets_of(counts) if rows == (12,) else None,
        page_layout=layout,
    )
    for result, pool, new in zip(results, pools, tokens, strict=True):
        expected = written(pool, new.reshape(-1, *new.shape[-2:]), table, lengths, counts)
        np.testing.assert_array_equal(as_laid_out(result), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": np.ones((3, 2, 8), np.float16)}, "tokens must have the dtype of pages"),
        ({"tokens": np.ones((3, 1, 8), np.float32)}, "tokens must end with the heads"),
        ({"tokens": np.ones((2, 2, 8), np.float32)}, "tokens must have shape"),
        ({"pages": (np.ones((7, 4, 2, 8), np.float32),) * 2}, "tokens must be a tuple of 2"),
        ({"page_table": TABLE + 4}, "page_table must name pages from 0 to 6"),
        ({"key_value_seq_lengths": [1, 13, 1]}, "key_value_seq_lengths must lie from 0 to 12"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {
        "pages": np.ones((7, 4, 2, 8), np.float32),
        "tokens": np.ones((3, 2, 8), np.float32),
    }
    arguments |= {"page_table": TABLE, "key_value_seq_lengths": [1, 1, 1]}
    with pytest.raises((ValueError, TypeError), match=message):
        write_pages(**arguments | changes)


@pytest.mark.parametrize(
    ("table", "lengths", "offsets", "message"),
    [
        (TABLE, [12, 0, 3], [0, 1, 1, 4], None),
        ([[3, 1, -1], [9, 9, 9], [6, 9, 9]], [8, 0, 4], [0, 1, 1, 4], None),
        ([[3, 1, -1], [9, 9, 9], [6, 7, 9]], [8, 0, 5], [0, 1, 1, 4], "page_table.*sequence 2"),
        (TABLE, [12, 13, 3], [0, 1, 1, 4], "key_value_seq_lengths.*sequence 1"),
        (TABLE + 1, [12, 0, 3], [1, 2, 0, 0], None),
        (TABLE + 1, [12, 0, 3], [1, 2, 0, 3], "page_table.*sequence 2"),
    ],
)
def test_checking_device_values(table, lengths, offsets, message):
    def check(table, lengths, offsets):
        check_metadata(jnp.zeros((7, 4, 2, 8)), table, lengths, query_offsets=offsets)

    error, _ = jax.jit(checkify.checkify(check))(*map(jnp.array, (table, lengths, offsets)))
    if message is None:
        assert error.get() is None
    else:
        with pytest.raises(ValueError, match=message):
            error.throw()


def test_pages_left_of_a_window_may_be_freed():
    pool, table = jnp.zeros((7, 4, 2, 8)), jnp.array([[-1, 1, 2]])
    check_metadata(pool, table, [12], local_window_size=(7, 0))
    with pytest.raises(ValueError, match="page_table"):
        check_metadata(pool, table, [12], local_window_size=(8, 0))


class Server:
    """Requests arrive, are read in chunks, decode, and leave their pages to others."""

    SLOTS, ROWS, PAGES, PAGE_SIZE, WIDTH = 6, 96, 300, 8, 50

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.free = list(range(self.PAGES))
        self.requests = [None] * self.SLOTS

    def schedule(self):
        """Returns each slot's count of new tokens, and the pages that were freed."""
        counts, freed = [], []
        for slot, request in enumerate(self.requests):
            if request and request["length"] >= request["end"]:
                freed += request["pages"]
                request = None
            if not request and self.random.random() < 0.3:
                prompt = int(self.random.integers(1, 350))
                end = prompt + int(self.random.integers(1, 40))
                request = {"length": 0, "prompt": prompt, "end": end, "pages": []}
            self.requests[slot] = request
            wanted = max(request["prompt"] - request["length"], 1) if request else 0
            counts.append(min(wanted, self.ROWS - sum(counts)))
        self.free += freed
        for request, count in zip(self.requests, counts, strict=True):
            if request:
                request["length"] += count
                while len(request["pages"]) * self.PAGE_SIZE < request["length"]:
                    request["pages"].append(self.free.pop())
        return counts, freed

    def metadata(self):
        table = np.full((self.SLOTS, self.WIDTH), -1, np.int32)
        for row, request in zip(table, self.requests, strict=True):
            pages = request["pages"] if request else []
            row[: len(pages)] = pages
        return table, np.array([each["length"] if each else 0 for each in self.requests], np.int32)


def test_a_server_matches_dense_attention_at_every_step(implementation):
    server, traces = Server(), []

    @jax.jit(donate_argnums=0)
    def step(pools, is_freed, query, tokens, table, lengths, offsets):
        traces.append(None)
        pools = tuple(jnp.where(is_freed[:, None, None, None], jnp.nan, pool) for pool in pools)
        pools = write_pages(pools, tokens, table, lengths, query_offsets=offsets)
        options = {"return_lse": True, "implementation": implementation}
        return pools, paged_attention(
            query, *pools, table, lengths, query_offsets=offsets, **options
        )

    pools = tuple(
        jnp.full((server.PAGES, server.PAGE_SIZE, 2, 16), jnp.nan, jnp.bfloat16) for _ in "kv"
    )
    history = np.zeros((2, server.SLOTS, server.WIDTH * server.PAGE_SIZE, 2, 16), jnp.bfloat16)
    for turn in range(300):
        counts, freed = server.schedule()
        table, lengths = server.metadata()
        batch = Batch(
            np.stack([counts, lengths], 1),
            (4, 2),
            (16, 16),
            spare=server.ROWS - sum(counts),
            seed=turn,
        )
        tokens = normal((2, server.ROWS, 2, 16), seed=turn)
        for slot, (rows, keys) in enumerate(batch.sequences()):
            history[:, slot, lengths[slot] - counts[slot] : lengths[slot]] = tokens[:, rows]
            batch.key[keys], batch.value[keys] = history[:, slot, : lengths[slot]]
        is_freed = np.isin(np.arange(server.PAGES), freed)
        pools, results = step(
            pools, is_freed, batch.query, tuple(tokens), table, lengths, batch.query_offsets
        )
        batch.assert_attention(results, is_causal=True)
    assert len(traces) == 1
