"""Fast fused attention for JAX on NVIDIA GPUs."""

import pkgutil

# Python started in a checkout imports these sources. This lets it find an installed copy's kernels.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_fmha._extension import EXPORT_DISABLED_CHECKS
from jax_fmha._jax.operation import FallbackWarning
from jax_fmha._ops.attention_derivatives import RESIDUAL_NAME
from jax_fmha._problem import Rotary
from jax_fmha._quantized import Quantized
from jax_fmha.attention import dot_product_attention
from jax_fmha.block_mask import BlockMask, and_masks, create_block_mask, or_masks
from jax_fmha.cache import check_metadata, write_pages
from jax_fmha.cascade import CascadeLevel, cascade_attention
from jax_fmha.context_parallel import context_parallel_attention
from jax_fmha.indexer import top_k_keys
from jax_fmha.packed import packed_kv_attention, packed_qkv_attention
from jax_fmha.paged import paged_attention, paged_mla_attention
from jax_fmha.positions import alibi_slopes, multi_item_ranges
from jax_fmha.quantized import quantize, sage_attention
from jax_fmha.ragged import ragged_attention
from jax_fmha.ring import from_zigzag, ring_attention, to_zigzag
from jax_fmha.rotary import apply_rotary
from jax_fmha.sparse import sparse_attention
from jax_fmha.states import merge_state, merge_states, merge_states_across, sum_states
from jax_fmha.step import append_and_attend

__version__ = "0.2.0"

__all__ = [
    "EXPORT_DISABLED_CHECKS",
    "RESIDUAL_NAME",
    "BlockMask",
    "CascadeLevel",
    "FallbackWarning",
    "Quantized",
    "Rotary",
    "alibi_slopes",
    "and_masks",
    "append_and_attend",
    "apply_rotary",
    "cascade_attention",
    "check_metadata",
    "context_parallel_attention",
    "create_block_mask",
    "dot_product_attention",
    "from_zigzag",
    "merge_state",
    "merge_states",
    "merge_states_across",
    "multi_item_ranges",
    "or_masks",
    "packed_kv_attention",
    "packed_qkv_attention",
    "paged_attention",
    "paged_mla_attention",
    "quantize",
    "ragged_attention",
    "ring_attention",
    "sage_attention",
    "sparse_attention",
    "sum_states",
    "to_zigzag",
    "top_k_keys",
    "write_pages",
]
