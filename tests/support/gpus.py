"""GPUs that are not here, and a model of cuDNN's attention that has all its sharp edges."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Gpu(NamedTuple):
    device_kind: str
    compute_capability: str


T4, H100, B200 = Gpu("Tesla T4", "7.5"), Gpu("NVIDIA H100 80GB HBM3", "9.0"), Gpu("B200", "10.0")


def cudnn_model(
    query, key, value, *, scale, is_causal, key_value_seq_lengths, local_window_size, implementation
):
    """Stands in for `jax.nn.dot_product_attention`. Dead NaN spreads, and an empty row is NaN."""
    assert implementation == "cudnn"
    assert query.shape[1] % 2 == key.shape[1] % 2 == 0
    rows, columns = jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1])
    visible = (columns <= rows) | (not is_causal)
    if local_window_size is not None:
        assert is_causal
        assert query.shape[1] <= key.shape[1]
        visible &= columns >= rows - local_window_size[0]
    if key_value_seq_lengths is not None:
        visible = visible & (columns < key_value_seq_lengths[:, None, None, None])
    return _attend(scale, query, key, value, visible)


def _product(pattern, first, second):
    """Rounds `first`, and repeats KV heads."""
    heads = first.shape[1 if pattern.startswith("bnts") else 2]
    first, second = first.astype(second.dtype), second.repeat(heads // second.shape[2], 2)
    return jnp.einsum(pattern, first.astype("f4"), second.astype("f4"))


def _logits(scale, query, key, visible):
    return jnp.where(visible, scale * _product("btnd,bsnd->bnts", query, key), -jnp.inf)


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _attend(scale, *operands):
    return _forward(scale, *operands)[0]


def _forward(scale, query, key, value, visible):
    logits = _logits(scale, query, key, visible)
    lse = jax.nn.logsumexp(logits, -1)
    out = _product("bnts,bsnd->btnd", jax.nn.softmax(logits), value).astype(query.dtype)
    return out, (query, key, value, visible, out, lse)


def _backward(scale, residuals, dout):
    query, key, value, visible, out, lse = residuals
    probs = jnp.exp(_logits(scale, query, key, visible) - lse[..., None])
    delta = (out.astype("f4") * dout.astype("f4")).sum(-1).mT
    ds = probs * (_product("btnd,bsnd->bnts", dout, value) - delta[..., None])
    dq = scale * _product("bnts,bsnd->btnd", ds, key)
    dk = scale * _product("bnts,btnd->bsnd", ds, query)
    dv = _product("bnts,btnd->bsnd", probs, dout)
    dk, dv = (each.reshape(*key.shape[:3], -1, key.shape[3]).sum(3) for each in (dk, dv))
    return *(each.astype(query.dtype) for each in (dq, dk, dv)), None


_attend.defvjp(_forward, _backward)
