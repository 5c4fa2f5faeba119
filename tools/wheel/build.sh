# Puts the source distribution and the manylinux wheels in dist/, and checks them. See `make wheel`.
set -euo pipefail
work=$PWD/.venv-wheel
rm -rf dist "$work"

create=("$CONDA" create --yes --quiet --override-channels --channel conda-forge --prefix)
# The sysroot, and not this machine, decides which glibc the module needs.
"${create[@]}" "$work/tools" python=3.12 pip gxx_linux-64=15 sysroot_linux-64=2.28 cmake ninja patchelf \
  mimalloc
"${create[@]}" "$work/python3.11" python=3.11 pip
export PATH=$work/tools/bin:$work/python3.11/bin:$PATH
export CXX=x86_64-conda-linux-gnu-g++ CUDAHOSTCXX=x86_64-conda-linux-gnu-g++
# Systems with that glibc have a libstdc++ too old for this compiler.
export LDFLAGS=-static-libstdc++
# The compiler would add its own folder to the module's search path, and auditwheel leaves that in.
sed -i 's/-rpath [^}]*//' "$work"/tools/lib/gcc/*/*/specs

python3.12 -m pip install --quiet auditwheel
# Both Pythons share these, since the wheels must be built with the same nvcc and headers.
python3.12 -m pip install --quiet --target "$work/packages" 'build>=1.6' 'scikit-build-core>=1.0'
python3.12 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))
  ['tool']['scikit-build']['build']['requires'], sep='\n')" > "$work/requirements.txt"
python3.12 -m pip install --quiet --no-deps --no-compile --target "$work/packages" \
  -r "$work/requirements.txt"
build() { PYTHONPATH=$work/packages "$1" -m build --no-isolation --skip-dependency-check "${@:2}"; }

build python3.12 --sdist
python3.12 tools/wheel/check.py dist/*.tar.gz

# The stable ABI serves Python 3.12 and later. 3.11 needs its own module, around the same kernels.
wheel=(--wheel --outdir "$work/linux" dist/*.tar.gz)
# nvcc spends much of its time in malloc.
LD_PRELOAD=$work/tools/lib/libmimalloc.so build python3.12 "${wheel[@]}" -Cbuild-dir="$work/build"
JAX_FMHA_KERNELS_FROM=$work/build build python3.11 "${wheel[@]}"
auditwheel repair --plat manylinux_2_27_x86_64 --only-plat --wheel-dir dist "$work"/linux/*.whl

python3.12 tools/wheel/check.py dist/*-abi3-*.whl
python3.11 tools/wheel/check.py dist/*-cp311-*.whl
