"""What programs rely on. A release may add to this, but not rename, reorder or change a default."""

import inspect
import re

import jax_fmha
from jax_fmha import _extension, flax
from jax_fmha._frontend.options import Given

SIGNATURES = """
BlockMask.from_dense(visible, *, block_size=128, mask_mod=None)
BlockMask.from_indices(indices, kv_len, *, block_size=128, mask_mod=None)
BlockMask.to_dense(self)
CascadeLevel(query_offsets, page_table, key_value_seq_lengths)
Quantized(values, scale, block_size=None, head_axis=-2)
Rotary(cos, sin, interleaved=False)
alibi_slopes(num_heads)
and_masks(*mask_mods)
append_and_attend(query, key, value, pools, page_table, key_value_seq_lengths, *, rotary=None,
    positions=None, **paged_options)
apply_rotary(x, rotary, positions)
cascade_attention(query, key_pages, value_pages, levels, *, is_causal=True, page_layout='NHD',
    scale=None, logits_soft_cap=None, sinks=None, return_lse=False, out_dtype=None,
    reproducible=False, precision=None, implementation=None)
check_metadata(pages, page_table, key_value_seq_lengths, *, query_offsets=None, page_layout='NHD',
    local_window_size=None, is_causal=True, key_ranges=None, global_keys=None, query_tokens=None)
context_parallel_attention(query, key, value, *, axis_name, mesh=None, strategy='auto',
    layout='contiguous', **options)
create_block_mask(mask_mod, q_len, kv_len, *, batch=None, heads=None, first_query_position=0)
dot_product_attention(query, key, value, bias=None, mask=None, *, scale=None, is_causal=False,
    query_seq_lengths=None, key_value_seq_lengths=None, local_window_size=None,
    implementation=None, return_residual=False, first_query_position=0, segment_ids=None,
    key_ranges=None, global_keys=None, logits_soft_cap=None, alibi_slopes=None, sinks=None,
    dropout_rate=0.0, dropout_rng=None, broadcast_dropout=False, return_lse=False, out_dtype=None,
    out_scale=None, reproducible=False, precision=None, return_max_logit=False, score_mod=None,
    mask_mod=None, block_mask=None)
from_zigzag(x, num_shards, axis=1)
merge_state(out, lse, other_out, other_lse, *, where=None, implementation=None)
merge_states(outs, lses, *, offsets=None, out_dtype=None, implementation=None)
merge_states_across(out, lse, axis_name)
multi_item_ranges(position_in_item, *, first_query_position=0, query_offsets=None)
or_masks(*mask_mods)
packed_kv_attention(query, key_value, **options)
packed_qkv_attention(qkv, *, layout='stacked', **options)
paged_attention(query, key_pages, value_pages, page_table, key_value_seq_lengths, *,
    query_offsets=None, is_causal=True, page_layout='NHD', scale=None, local_window_size=None,
    key_ranges=None, global_keys=None, mask=None, logits_soft_cap=None, alibi_slopes=None,
    sinks=None, return_lse=False, out_dtype=None, out_scale=None, reproducible=False,
    precision=None, implementation=None, score_mod=None, mask_mod=None, draft_parents=None,
    key_indices=None, block_size=1)
paged_mla_attention(query, latent_pages, page_table, key_value_seq_lengths, *, scale,
    value_dim=512, query_offsets=None, is_causal=True, return_lse=False, out_dtype=None,
    reproducible=False, implementation=None, local_window_size=None, mask=None, sinks=None,
    draft_parents=None, key_indices=None)
quantize(x, dtype=float8_e4m3fn, *, block_size=None, head_axis=-2)
ragged_attention(query, key, value, query_offsets, key_value_offsets=None, *, is_causal=False,
    scale=None, local_window_size=None, key_ranges=None, global_keys=None, mask=None,
    logits_soft_cap=None, alibi_slopes=None, sinks=None, dropout_rate=0.0, dropout_rng=None,
    broadcast_dropout=False, return_lse=False, out_dtype=None, out_scale=None, reproducible=False,
    precision=None, return_max_logit=False, implementation=None, score_mod=None, mask_mod=None)
ring_attention(query, key, value, *, axis_name, layout='contiguous', scale=None, is_causal=False,
    local_window_size=None, segment_ids=None, logits_soft_cap=None, alibi_slopes=None, sinks=None,
    return_lse=False, out_dtype=None, reproducible=False, precision=None, return_max_logit=False,
    implementation=None, score_mod=None, mask_mod=None, query_seq_lengths=None,
    key_value_seq_lengths=None, key_ranges=None, global_keys=None, dropout_rate=0.0,
    dropout_rng=None, broadcast_dropout=False)
sage_attention(query, key, value, **options)
sparse_attention(query, key, value, key_indices, *, block_size=1, value_dim=None, is_causal=False,
    first_query_position=0, key_value_seq_lengths=None, scale=None, logits_soft_cap=None,
    sinks=None, return_lse=False, out_dtype=None, reproducible=False, implementation=None)
sum_states(outs, *, offsets=None, out_dtype=None, implementation=None)
to_zigzag(x, num_shards, axis=1)
top_k_keys(query, key, weights, k, *, is_causal=True, first_query_position=0,
    key_value_seq_lengths=None, page_table=None, query_offsets=None, implementation=None)
write_pages(pages, tokens, page_table, key_value_seq_lengths, *, query_offsets=None,
    page_layout='NHD')
Quantized.dequantize(self)
flax.attention_fn(query, key, value, bias=None, mask=None, broadcast_dropout=True,
    dropout_rng=None, dropout_rate=0.0, deterministic=False, dtype=None, precision=None,
    module=None, *, is_causal=False, force_fp32_for_softmax=False, qk_attn_weights_einsum=None,
    attn_weights_value_einsum=None, reproducible=False, implementation=None, score_mod=None,
    mask_mod=None, block_mask=None, scale=None, query_seq_lengths=None, key_value_seq_lengths=None,
    local_window_size=None, first_query_position=None, segment_ids=None, key_ranges=None,
    global_keys=None, logits_soft_cap=None, alibi_slopes=None, sinks=None, out_dtype=None,
    rotary=None, positions=None, input_positions=None, **refused)
flax.MultiHeadAttention(self, *arguments, local_window_size=None, logits_soft_cap=None,
    alibi_slopes=None, sinks=None, reproducible=False, implementation=None, scale=None, rotary=None,
    score_mod=None, mask_mod=None, **keywords)
flax.MultiHeadAttention.__call__(self, inputs_q, inputs_k=None, inputs_v=None, *, mask=None,
    deterministic=None, rngs=None, sow_weights=False, decode=None, is_causal=False,
    out_sharding=None, qkv_sharding=None, input_positions=None, query_seq_lengths=None,
    key_value_seq_lengths=None, segment_ids=None, score_mod=None, mask_mod=None, block_mask=None,
    bias=None, key_ranges=None, global_keys=None, first_query_position=None, rotary=None,
    positions=None, return_lse=False, return_max_logit=False)
flax.MultiHeadAttention.init_cache(self, input_shape, dtype=None)
"""
PINNED = dict(re.findall(r"(?m)^(\S+?)\((.*)\)$", SIGNATURES.replace("\n    ", " ")))


def signature(function):
    """Without annotations, and with dtypes by name."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    return re.sub(r"<class 'jax.numpy.(\w+)'>", r"\1", str(inspect.Signature(parameters)))[1:-1]


def public():
    names = {name: getattr(jax_fmha, name) for name in jax_fmha.__all__}
    return names | {
        "BlockMask.from_dense": jax_fmha.BlockMask.from_dense,
        "BlockMask.from_indices": jax_fmha.BlockMask.from_indices,
        "BlockMask.to_dense": jax_fmha.BlockMask.to_dense,
        "Quantized.dequantize": jax_fmha.Quantized.dequantize,
        "flax.attention_fn": flax.attention_fn,
        "flax.MultiHeadAttention": flax.MultiHeadAttention.__init__,
        "flax.MultiHeadAttention.__call__": flax.MultiHeadAttention.__call__,
        "flax.MultiHeadAttention.init_cache": flax.MultiHeadAttention.init_cache,
    }


def test_signatures():
    others = {"EXPORT_DISABLED_CHECKS", "RESIDUAL_NAME", "BlockMask", "FallbackWarning"}
    assert others <= public().keys()
    assert {
        name: signature(each) for name, each in public().items() if name not in others
    } == PINNED


def test_names_that_are_stored():
    assert jax_fmha.RESIDUAL_NAME == "jax_fmha_residuals"
    operations = ["forward", "backward", "merge", "quantize"]
    operations += ["sparse_forward", "sparse_backward", "top_k"]
    assert set(_extension.TARGETS) == {f"jax_fmha_{operation}_v1" for operation in operations}


def test_every_option_travels():
    """`Given.among` would silently drop an option that is only in a signature."""
    _, _, _, *options = inspect.signature(jax_fmha.dot_product_attention).parameters.values()
    assert {each.name: each.default for each in options} == Given._field_defaults
    of_forms = {"query_offsets", "page_layout", "value_dim", "axis_name", "layout", "draft_parents"}
    of_forms |= {"key_indices", "block_size"}
    for form in ("ragged", "paged", "paged_mla", "cascade", "ring", "sparse"):
        parameters = inspect.signature(getattr(jax_fmha, f"{form}_attention")).parameters.values()
        keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
        assert keywords - of_forms <= set(Given._fields), form
