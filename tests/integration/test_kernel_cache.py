"""Kernels that NVRTC compiles at run time, and their cache on disk."""

import math
import re
import types
import uuid
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import _extension, dot_product_attention
from tests import _on_cpu
from tests.support.programs import run

pytestmark = pytest.mark.usefixtures("emulated")

FILL = """#include "arch/warp.cuh"
template <int kFactor>
__global__ void fill(int* out) { out[threadIdx.x] = kFactor * fmha::lane_index(); }
"""
# It spares itself the import of JAX.
PROCESS = """import sys
import numpy as np
from tests import _on_cpu
source, kernel, library, version, capability = sys.argv[1:]
if library:
    _on_cpu.locate_nvrtc(library, version)
_on_cpu.configure_emulator(capability=int(capability))
out = np.zeros(32, np.int32)
try:
    _on_cpu.run_source(source, kernel, [out])
except RuntimeError as error:
    sys.exit(print(error))
assert (out == int(kernel[5:-1]) * np.arange(32)).all()
print("ran", "with" if "libnvrtc" in open("/proc/self/maps").read() else "without", "NVRTC")
"""
COMPILED, CACHED = "ran with NVRTC", "ran without NVRTC"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_FMHA_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def pips_nvrtc():
    found = {}
    _extension.locate_nvrtc(types.SimpleNamespace(locate_nvrtc=found.__setitem__))
    return found.popitem()


def in_new_process(source=FILL, kernel="fill<3>", library=None, version=None, capability=90):
    library = pips_nvrtc()[0] if library is None else library
    version = pips_nvrtc()[1] if version is None else version
    output = run("-c", PROCESS, source, kernel, library, version, str(capability))
    return output.splitlines()[-1]


def test_a_second_process_does_not_even_load_nvrtc(folder):
    assert [in_new_process(), in_new_process()] == [COMPILED, CACHED]
    assert len(list(folder.iterdir())) == 1


def test_whatever_shapes_a_kernel_is_in_its_key(folder):
    changes = [{}, {"source": FILL + "\n"}, {"kernel": "fill<4>"}, {"capability": 80}]
    changes.append({"version": "13.99"})
    assert [in_new_process(**change) for change in changes] == [COMPILED] * len(changes)
    entries = [path.read_text() for path in folder.iterdir()]
    assert len(entries) == len(changes)
    assert all(re.search(r"(?s)\nheaders [0-9a-f]{64}\n.*--ftz=true", text) for text in entries)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-1],
        lambda entry: entry[:-100] + bytes([entry[-100] ^ 1]) + entry[-99:],
    ],
    ids=["empty", "truncated", "flipped"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    in_new_process()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [in_new_process(), in_new_process()] == [COMPILED, CACHED]


def test_another_kernels_entry_is_not_used(folder):
    in_new_process()
    (path,) = folder.iterdir()
    in_new_process(kernel="fill<4>")
    (other,) = set(folder.iterdir()) - {path}
    other.replace(path)
    assert in_new_process() == COMPILED


def test_processes_may_write_one_entry_at_once(folder):
    with ThreadPoolExecutor(6) as pool:
        outcomes = set(pool.map(lambda _: in_new_process(), range(6)))
    assert outcomes <= {COMPILED, CACHED}
    assert len(list(folder.iterdir())) == 1
    assert in_new_process() == CACHED


def fill(source):
    out = np.zeros(32, np.int32)
    _on_cpu.run_source(source, "fill<3>", [out])
    np.testing.assert_array_equal(out, 3 * np.arange(32))


def new_source():
    return f"{FILL}// {uuid.uuid4()}"


def test_where_the_cache_is(tmp_path, monkeypatch):
    places = {"JAX_FMHA_CACHE_DIR": ".", "XDG_CACHE_HOME": "jax_fmha", "HOME": ".cache/jax_fmha"}
    for variable in places:
        monkeypatch.setenv(variable, str(tmp_path / variable))
    for variable, below in places.items():
        fill(new_source())
        assert len(list((tmp_path / variable / below).iterdir())) == 1
        monkeypatch.setenv(variable, "")


# Permissions would not stop root, but no one can make a folder in /proc or below a file.
@pytest.mark.parametrize("home", [None, "/proc", __file__], ids=["none", "read-only", "a-file"])
def test_without_a_usable_home(monkeypatch, home):
    for variable in ("JAX_FMHA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    if home:
        monkeypatch.setenv("HOME", home)
    fill(new_source())


def test_threads_compile_each_kernel_once(monkeypatch, capfd):
    monkeypatch.setenv("JAX_FMHA_CACHE_DIR", __file__)  # So that the disk cannot help.
    monkeypatch.setenv("JAX_FMHA_LOG_COMPILES", "1")
    _on_cpu.take_launches()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fill, [new_source(), new_source()] * 8))
    assert len(re.findall(r"compiled fill<3> for compute_\w+ in", capfd.readouterr().err)) == 2
    assert _on_cpu.take_launches() == ["_Z4fillILi3EEvPi"]


def test_a_missing_nvrtc_names_the_extra_and_spares_cached_kernels(folder, tmp_path):
    missing = str(tmp_path / "libnvrtc.so.13")
    assert "install jax_fmha[cuda]" in in_new_process(library=missing)
    in_new_process()
    assert in_new_process(library=missing) == CACHED


def test_nvrtc_on_the_loaders_path(folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", pips_nvrtc()[0].rpartition("/")[0])
    assert in_new_process(library="") == COMPILED


def test_an_error_has_the_compilers_log_and_is_not_cached(folder):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'(?s)could not compile fill<3>.*"mistake"'):
            fill(f"{FILL} int x = mistake;")
    assert not folder.exists()


@pytest.mark.parametrize(
    ("family", "arguments", "architecture"),
    [
        ("sm90_forward", "d128_masked, false", "sm_90a"),
        ("sm90_backward", "d128_masked", "sm_90a"),
        ("sm80_forward", "wide_d128_general, false", "sm_80"),
        ("sm80_backward", "both_d128", "sm_80"),
    ],
)
def test_attention_kernels_compile_to_machine_code_without_spills(
    monkeypatch, capfd, family, arguments, architecture
):
    monkeypatch.setenv("JAX_FMHA_LOG_COMPILES", "1")
    source = f"""#include "kernels/{family.replace("_", "/")}/kernel.cuh"
    using namespace fmha::{family};
    using Shape = Config<fmha::Bfloat16, fmha::{family}_variants::{arguments}>;"""
    assert _on_cpu.compile_source(source, f"attention_{family[5:]}<Shape>", architecture) > 10_000
    log = capfd.readouterr().err
    assert " 0 bytes stack frame" in log
    assert not re.search("warning|Performance Loss", log), log


def wrapped(values):
    return values.astype(np.int32)


def saturated(values, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(np.trunc(values)), limits.min, limits.max).astype(dtype)


# Of the floats x and y, and the integers i and j.
FLOAT_FUNCTIONS = {
    "expf(x)": lambda x, y: np.exp(x),
    "exp2f(x)": lambda x, y: np.exp2(x),
    "expm1f(x)": lambda x, y: np.expm1(x),
    "logf(x)": lambda x, y: np.log(x),
    "log1pf(x)": lambda x, y: np.log1p(x),
    "tanhf(x)": lambda x, y: np.tanh(x),
    "powf(x, y)": np.power,
    "sqrtf(x)": lambda x, y: np.sqrt(x),
    "rsqrtf(x)": lambda x, y: 1 / np.sqrt(x),
    "cbrtf(x)": lambda x, y: np.cbrt(x),
    "sinf(x)": lambda x, y: np.sin(x),
    "cosf(x)": lambda x, y: np.cos(x),
    "erff(x)": lambda x, y: np.vectorize(math.erf)(x),
    "fmodf(x, y)": np.fmod,
    "x / y": np.divide,
    "__fdividef(x, 3.f)": lambda x, y: x / 3,
    "floorf(x)": lambda x, y: np.floor(x),
    "ceilf(x)": lambda x, y: np.ceil(x),
    "rintf(x)": lambda x, y: np.rint(x),
    "roundf(x)": lambda x, y: np.trunc(x + np.copysign(0.5, x)),
    "copysignf(y, x)": lambda x, y: np.copysign(y, x),
    "least(x, y)": np.minimum,
    "__half2float(__float2half_rn(x))": lambda x, y: x.astype(np.float16),
    "__bfloat162float(__float2bfloat16_rn(x))": lambda x, y: x.astype(jnp.bfloat16),
    "__float2int_rz(x)": lambda x, y: saturated(x, np.int32),
    "__float2uint_rz(x)": lambda x, y: saturated(x, np.uint32),
}
INTEGER_FUNCTIONS = {
    "i / j": lambda i, j: np.trunc(i / j).astype(np.int64),
    "i % j": np.fmod,
    "i / 7": lambda i, j: np.trunc(i / 7).astype(np.int64),
    "unsigned(i) / unsigned(j)": lambda i, j: (i % 2**32) // (j % 2**32),
    "unsigned(i) % unsigned(j)": lambda i, j: (i % 2**32) % (j % 2**32),
    "__popc(i)": lambda i, j: np.bitwise_count(i % 2**32),
    "__clz(i)": lambda i, j: 32 - np.frexp(i % 2**32)[1],
    "i >> (j & 31)": lambda i, j: i >> (j & 31),
    "__funnelshift_lc(0, i, j & 63)": lambda i, j: i << np.minimum(j & 63, 32),
    "abs(i)": lambda i, j: abs(i),
    "__shfl_up_sync(~0u, i, 1)": lambda i, j: np.r_[i[0], i[:-1]],
    "__shfl_down_sync(~0u, i, 1)": lambda i, j: np.r_[i[1:], i[-1]],
    "__shfl_sync(~0u, i, j & 31)": lambda i, j: i[j & 31],
    "local[j & 7]": lambda i, j: i * (j & 7),
}
EVERY_FUNCTION = """
struct Params {
  const float* floats; const int* integers; float* reals; int* wholes; unsigned long long* total;
  int zeros[2000];
};
float least(float a, float b) {
  asm("min.NaN.f32 %%0, %%0, %%1;" : "+f"(a) : "f"(b));
  return a;
}
__global__ void evaluate(const __grid_constant__ Params p) {
  const int lane = threadIdx.x + p.zeros[1900 + threadIdx.x];
  const float x = __ldg(p.floats + lane), y = __ldg(p.floats + 32 + lane);
  const int i = p.integers[lane], j = p.integers[32 + lane];
  volatile int local[8];
  for (int index = 0; index < 8; ++index) local[index] = i * index;
  const float reals[] = {%s};
  const int wholes[] = {%s};
  for (int n = 0; n < sizeof(reals) / 4; ++n) p.reals[32 * n + lane] = reals[n];
  for (int n = 0; n < sizeof(wholes) / 4; ++n) p.wholes[32 * n + lane] = wholes[n];
  asm volatile("red.global.add.u64 [%%0], %%1;" ::"l"(p.total), "l"(long{i} << 20) : "memory");
}"""


@pytest.mark.parametrize("capability", [80, 90])
def test_the_emulator_runs_what_score_functions_compile_to(emulator, capability):
    emulator(capability=capability)
    random = np.random.default_rng(0)
    floats = random.normal(0, 3, (2, 32)).astype(np.float32)
    floats[0, :12] = [0, 0.5, -2.5, 1e-4, 80, 1e6, -3e9, 1e30, np.inf, -np.inf, np.nan, -2]
    floats[1, 11] = 3
    integers = (random.integers(-(2**31), 2**31, (2, 32)) >> random.integers(0, 28, (2, 32))) | 1
    reals = np.zeros((len(FLOAT_FUNCTIONS), 32), np.float32)
    wholes, total = np.zeros((len(INTEGER_FUNCTIONS), 32), np.int32), np.zeros(1, np.int64)
    source = EVERY_FUNCTION % (
        ", ".join(map("float({})".format, FLOAT_FUNCTIONS)),
        ", ".join(map("int({})".format, INTEGER_FUNCTIONS)),
    )
    _on_cpu.run_source(source, "evaluate", [floats, wrapped(integers), reals, wholes, total])

    with np.errstate(all="ignore"):
        for (name, function), actual in zip(FLOAT_FUNCTIONS.items(), reals, strict=True):
            expected = function(*floats.astype(np.float64)).astype(np.float32)
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-38, err_msg=name)
    for (name, function), actual in zip(INTEGER_FUNCTIONS.items(), wholes, strict=True):
        np.testing.assert_array_equal(actual, wrapped(function(*integers)), err_msg=name)
    assert total[0] == integers[0].sum() << 20


@pytest.mark.parametrize("steps", [3, 12], ids=["unrolled", "in a loop"])
def test_a_nonlinear_functions_backward_kernel_hardly_spills(monkeypatch, capfd, folder, steps):
    """A few words come and go with ptxas. One more value for each pair would be 128 bytes."""
    if pips_nvrtc()[1].startswith("13.0."):
        pytest.skip("NVRTC 13.0 needs more registers")

    def score_mod(score, *_):
        for _step in range(steps):
            score = 1.3 * jnp.tanh(score) + 0.21 * score
        return score

    def loss(x):
        out = dot_product_attention(x, x, x, score_mod=score_mod, implementation="cuda")
        return out.sum(dtype=jnp.float32)

    monkeypatch.delenv("JAX_FMHA_KERNELS", raising=False)
    jax.grad(loss)(jnp.ones((1, 130, 1, 128), jnp.bfloat16)).block_until_ready()
    # The emulator stopped at PTX. An entry's key ends with the kernel's name and its source.
    pattern = re.compile(rb"\n(fmha::sm90_backward::[^\n]*)\n([^\0]*)")
    [found] = filter(None, (pattern.search(entry.read_bytes()) for entry in folder.iterdir()))
    monkeypatch.setenv("JAX_FMHA_LOG_COMPILES", "1")
    _on_cpu.compile_source(found[2].decode(), found[1].decode(), "sm_90a")
    log = capfd.readouterr().err
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 32
    assert "Performance Loss" not in log
