"""The other forms of attention, called or checked like the dense one."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from jax_fmha import from_zigzag, paged_attention, ragged_attention, ring_attention, to_zigzag
from tests.support.inputs import cotangents_for
from tests.support.options import both_passes


def check_ragged(implementation, batch, function=ragged_attention, **options):
    cotangents = cotangents_for(*batch.ragged()[:3])
    for cotangent in cotangents:
        cotangent[batch.query_offsets[-1] :] = np.nan
    results, gradients, learned = both_passes(
        function,
        batch.ragged()[:3],
        cotangents,
        query_offsets=batch.query_offsets,
        key_value_offsets=batch.key_offsets,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, **options)
    batch.assert_gradients(gradients, cotangents, learned, **options)


def check_paged(implementation, batch, page_size, function=paged_attention, **options):
    left = options.get("local_window_size", (None,))[0]
    results = function(
        batch.query,
        *batch.paged(page_size, "NHD", left, options.get("global_keys", 0)),
        query_offsets=batch.query_offsets,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, **options)


def pack(layout, query, key, value):
    if layout == "key_value":
        return query, jnp.stack([key, value], -3)
    if layout == "stacked":
        return (jnp.stack([query, key, value], -3),)
    groups = query.reshape(*key.shape[:-1], -1, key.shape[-1])
    return (jnp.concatenate([groups, key[..., None, :], value[..., None, :]], -2),)


def attend_packed(layout, *inputs, **options):
    if layout == "key_value":
        return jax_fmha.packed_kv_attention(*pack(layout, *inputs), **options)
    return jax_fmha.packed_qkv_attention(*pack(layout, *inputs), layout=layout, **options)


def ring_under_vmap(attend, shards=4):
    def mapped(*arrays):
        cut = jax.tree.map(lambda x: x.reshape(x.shape[0], shards, -1, *x.shape[2:]), arrays)
        results = jax.vmap(attend, 1, 1, axis_name="ring")(*cut)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), results)

    return mapped


def whole_ring(spread, shards, layout, axis_name="ring"):
    """With the arguments and results of `dot_product_attention`."""

    def reordered(function, arrays):
        return jax.tree.map(lambda x: function(x, shards) if layout == "zigzag" else x, arrays)

    def attend(query, key, value, segment_ids=None, key_ranges=None, **options):
        def on_shard(query, key, value, ids, ranges):
            own = options | {"segment_ids": ids, "key_ranges": ranges}
            return ring_attention(query, key, value, axis_name=axis_name, layout=layout, **own)

        arrays = reordered(to_zigzag, (query, key, value, segment_ids, key_ranges))
        return reordered(from_zigzag, spread(on_shard)(*arrays))

    return attend
