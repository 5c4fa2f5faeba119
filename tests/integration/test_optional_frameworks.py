"""The frameworks are optional, and so is the half of Flax that a new JAX may break."""

from tests.support.programs import run_python


def test_the_package_needs_no_framework():
    source = """
        import importlib, sys
        import jax_fmha
        frameworks = "flax", "keras", "equinox"
        assert not sys.modules.keys() & frameworks
        for name in frameworks:
            sys.modules[name] = None
            try:
                importlib.import_module(f"jax_fmha.{name}")
            except ModuleNotFoundError as error:
                print(error)
    """
    printed = run_python(source, JAX_PLATFORMS="cpu")
    for advice in ("jax_fmha[flax]", "jax_fmha[keras]", "jax_fmha[equinox]", "KERAS_BACKEND=jax"):
        assert advice in printed


def test_linen_works_where_nnx_cannot_be_imported():
    source = """
        import functools, sys
        sys.modules["flax.nnx"] = None
        import jax, numpy as np
        from flax import linen
        from jax_fmha.flax import attention_fn

        x = np.random.default_rng(0).normal(size=(1, 5, 8))

        def run(**keywords):
            layer = linen.MultiHeadDotProductAttention(2, **keywords)
            return layer.init_with_output(jax.random.key(0), x, sow_weights=True, mutable=True)

        attend = functools.partial(attention_fn, implementation="xla")
        functions = attend, functools.partial(attend, scale=0.5)
        expected, *others = jax.jit(lambda: [run(), *(run(attention_fn=f) for f in functions)])()
        assert "intermediates" in expected[1]
        for actual in others:
            jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)
        try:
            from jax_fmha.flax import MultiHeadAttention
        except ImportError as error:
            print(error)
    """
    printed = run_python(source, JAX_PLATFORMS="cpu")
    assert "MultiHeadAttention needs flax.nnx" in printed
    assert "jax_fmha[flax]" in printed
