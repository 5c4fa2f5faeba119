"""Which cases run on the oldest JAX and on the portable kernels, and in what order."""

import os
import re


def _any_of(*patterns):
    return re.compile("|".join(patterns)).search


# These are about tracing, transformations and lowering. The campaign covers every function's code.
_is_about_jax = _any_of(
    r"test_(arguments|cache|campaign|differentiation|dispatch|gpu_compilation|limits|programs"
    r"|public_api|released|sharding|slices|threads|vmap|wide_integers)\.py",
    r"test_(block_mask|block_operands|graph|mask_bounds|programmable|programmable_flax"
    r"|score_hoisting|score_ops)\.py",
    r"test_higher_derivatives\.py::(?!test_(memory|learned|other_forms))",
    r"test_context_parallel(_programs)?\.py",
    r"test_symbolic_sizes\.py::\w*(dense|masks|ragged|paged|gpu|axes)",
    r"test_docs\.py::test_(code_blocks|signatures)",
    r"test_flax\.py::(?!test_nnx_outputs.*(causal|cross)|.*only_noise)",
    r"test_flax_options\.py::(?!.*cpu-handlers)|test_optional_frameworks\.py::test_linen",
    r"test_(equinox|keras)\.py::test_(16_bits.*xla|saved|mixed_precision.*xla)",
    r"test_states\.py::.*(a_list|donated|where|derivatives|gradients)",
    r"::test_bad_arguments",
    r"::test_(a_long_call_on_a_mesh|a_mesh_gets_no_collective)",
)
# JAX's own rules transform the `xla` cases of these. The kernels' cases depend on the library's.
_transforms = _any_of(
    r"test_(option_transformations|ring|serving_programs)\.py",
    r"::\w*(vmap|mesh|sharded|ring_whose|no_gradient(s|_in_16_bits_either)?\[)",
)
# They pick the family themselves, are sized for Hopper's variants, or are about its sums.
_is_for_one_family = _any_of(
    r"test_(portable|short)\.py|test_hopper_|test_long_sums",
    r"test_(attention|backward)\.py::test_every_variant",
)


def depends_on_jax(name):
    return bool(_is_about_jax(name) or ("cpu-handlers" in name and _transforms(name)))


def is_redundant(name):
    """`.ci/run` has the portable kernels run the cases that depend on JAX, on the oldest one."""
    return "cpu-handlers-portable" in name and bool(
        os.environ.get("JAX_FMHA_KERNELS") or _is_for_one_family(name) or depends_on_jax(name)
    )


def side_by_side(items):
    """Gathers the cases that differ only in their implementation, since they share most work."""
    groups = {}
    for item in items:
        problem = re.sub(r"\b(xla|cuda|cpu-handlers)(-portable)?(-whole)?\b", "", item.nodeid)
        groups.setdefault(problem, []).append(item)
    return [item for group in groups.values() for item in group]
