"""One suite for every implementation. JAX_FMHA_REQUIRE_GPU=1 makes GPU tests fail, not skip."""

import functools
import gc
import os
import re
import tempfile
import zlib
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")  # Workers share the GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["KERAS_BACKEND"] = "jax"
if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import hypothesis
import jax
import pytest
from hypothesis.internal.conjecture import providers

from jax_fmha import _extension
from jax_fmha._ffi import routes
from jax_fmha._jax import operation
from jax_fmha._xla import blocks
from tests import _on_cpu
from tests.support import selection

jax.config.update("jax_num_cpu_devices", 8)
for target, handler in _on_cpu.handlers().items():
    jax.ffi.register_ffi_target(target, handler, platform="cpu")
if _on_cpu.handlers():
    _extension.locate_nvrtc(_on_cpu)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # Shrinking takes many minutes.
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws constants from the library's source, so mending a case would change it.
if hasattr(providers, "Constants"):
    providers._get_local_constants = providers.Constants

GPU_TIMEOUT_SECONDS = 150


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=1, help="of the random campaign")
    parser.addoption("--share", default="1/1", help="2/8 runs the second of every eight tests")
    parser.addoption(
        "--second-run", action="store_true", help="keeps what depends on the version of JAX"
    )


def pytest_configure(config):
    if not os.environ.get("JAX_FMHA_CACHE_DIR"):
        # Workers start after this, and so share their compiled kernels.
        kernels = tempfile.TemporaryDirectory(prefix="jax_fmha_kernels")
        config.add_cleanup(kernels.cleanup)
        os.environ["JAX_FMHA_CACHE_DIR"] = kernels.name
    # On the CPU, the tests' time goes into tracing, lowering and compiling.
    if jax.config.jax_platforms != "cpu":
        return
    gc.set_threshold(50_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if not jax.config.jax_compilation_cache_dir:
        # The handlers pick the family of kernels as they run, so both share a compiled program.
        folder = tempfile.TemporaryDirectory(prefix="jax_fmha_tests")
        config.add_cleanup(folder.cleanup)
        jax.config.update("jax_compilation_cache_dir", folder.name)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # Programs for the H100 cannot be loaded without one, and are compiled again.
        config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation")


def pytest_generate_tests(metafunc):
    if "campaign_round" in metafunc.fixturenames:
        rounds = range(metafunc.config.getoption("rounds"))
        metafunc.parametrize("campaign_round", rounds, ids="seed{:03}".format)


@pytest.hookimpl(trylast=True)  # After -k and -m, so that the shares are equal.
def pytest_collection_modifyitems(config, items):
    share = re.fullmatch(r"(\d+)/(\d+)", config.getoption("share"))
    if not share or not 1 <= int(share[1]) <= int(share[2]):
        raise pytest.UsageError("--share must be like 2/8, and counts from 1")
    kept = [item for item in items if not selection.is_redundant(item.nodeid)]
    if config.getoption("second_run"):
        kept = [item for item in kept if selection.depends_on_jax(item.nodeid)]
    kept = kept[int(share[1]) - 1 :: int(share[2])]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = selection.side_by_side(kept)
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.timeout(GPU_TIMEOUT_SECONDS))


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    gpus = _extension.local_gpus()
    reason = _extension.platform_unsupported_reason("cuda") if gpus else "no NVIDIA GPU"
    reason = reason or _extension.gpu_unsupported_reason(gpus[:1])
    if reason and os.environ.get("JAX_FMHA_REQUIRE_GPU") == "1":
        pytest.fail(f"JAX_FMHA_REQUIRE_GPU is set, but: {reason}")
    if reason:
        pytest.skip(reason)


@pytest.fixture
def emulator(request):
    """Gives each test its own order of warps. Call the result to change a setting."""
    seed = zlib.crc32(request.node.name.encode(), int(os.environ.get("JAX_FMHA_EMULATOR_SEED", 0)))
    configure = functools.partial(_on_cpu.configure_emulator, seed=seed)
    configure()
    return configure


@pytest.fixture
def emulated(monkeypatch, emulator):
    """Makes implementation="cuda" run the kernels on the CPU, through tools/ptx_emulator."""
    if not _on_cpu.handlers():
        pytest.skip("there are no kernels to emulate, because the build found no nvcc")
    monkeypatch.setattr(_extension, "platform_unsupported_reason", lambda platform: None)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def _implementation(request):
    if request.param.startswith("cpu-handlers"):
        request.getfixturevalue("emulated")
    if "portable" in request.param:
        request.getfixturevalue("monkeypatch").setenv("JAX_FMHA_KERNELS", "portable")
    return "xla" if request.param == "xla" else "cuda"


EMULATED = ["cpu-handlers", "cpu-handlers-portable"]
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=EMULATED)
def cpu_handlers(request):
    """Emulates each family of kernels."""
    _implementation(request)


@pytest.fixture(params=["xla", *EMULATED, GPU])
def implementation(request):
    return _implementation(request)


@pytest.fixture(
    params=[
        "xla",
        *EMULATED,
        *(f"{name}-whole" for name in EMULATED),
        GPU,
        pytest.param("cuda-whole", marks=pytest.mark.gpu),
    ]
)
def choices(request):
    """A small problem gets small tiles or split keys, unless it is reproducible."""
    return {"implementation": _implementation(request), "reproducible": "whole" in request.param}


@pytest.fixture(params=[*EMULATED, GPU])
def kernels(request):
    """The implementations that go through a custom call."""
    return _implementation(request)


@pytest.fixture(params=["xla", *EMULATED])
def on_cpu_devices(request, emulator):
    """The implementations that can run on a mesh of eight CPU devices."""
    with jax.default_device(jax.devices("cpu")[0]):
        implementation = _implementation(request)
        emulator(num_sms=4)  # Many small launches spend their time on idle blocks.
        yield implementation


@pytest.fixture
def little_room(monkeypatch):
    """Small masks go the way of large ones: bounds, several chunks and several rounds."""
    monkeypatch.setattr(blocks, "_SMALL_MASK_PAIRS", 0)
    monkeypatch.setattr(blocks, "_CHUNK_PAIRS", 7 * 128 * 128)
    monkeypatch.setattr(blocks, "_PARTIAL_PER_EDGE", 1)


@pytest.fixture
def never_short(monkeypatch):
    """Small calls run the families' kernels, as large ones do."""
    monkeypatch.setattr(routes, "is_short", lambda *_: False)


@pytest.fixture
def never_decode(monkeypatch):
    """Paged calls of few rows run the families' kernels, as those with functions do."""
    monkeypatch.setattr(routes, "decode_queries", lambda *_: 0)


@pytest.fixture(scope="module", autouse=True)
def few_memory_maps():
    """Each compiled program keeps some, and by default Linux allows a process 65,530."""
    if Path("/proc/self/maps").read_text().count("\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def exact_float32():
    """On a GPU, float32 products are otherwise only as exact as TF32."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def fresh_warnings():
    operation._warn_once.cache_clear()
    jax.clear_caches()
