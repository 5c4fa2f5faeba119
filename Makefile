# Everything is set up inside VENV, and the compiled modules are put beside the sources.
PYTHON ?= python3
VENV ?= .venv
# The JAX to test with, such as jax==0.10.0.
JAX ?= jax
# A regular expression for the kernel variants to build, such as 'd128|d64.*'. Empty builds all.
VARIANTS ?=
# The compute capabilities to build for, such as 8.0,9.0. Empty builds all.
ARCHITECTURES ?=
# Another VENV, whose kernels are up to date and need not be compiled again.
KERNELS_FROM ?=
PYTEST_FLAGS ?=
# Of the random campaign, with 90 cases each.
ROUNDS ?= 25
SANITIZED ?= every_variant or empty_sequences or any_page_size or stacked_parts or bad_offsets or bad_metadata \
  or ends_inside_a_block or index_out_of_range or share_a_row_of_blocks or size_of_hidden_data \
  or outside_all_sequences or sequences_in_a_tile or blocks_of_rows or far_outside or lengths_of_lists \
  or bad_page_spoils or pages_of_any_size or lengths_around_steps or outside_the_pool_scores
# How many processes share those tests.
SHARES ?= 8
# It fetches the compiler and the Pythons for `make wheel`.
CONDA ?= micromamba

BIN := $(abspath $(VENV))/bin
TOOLS := $(abspath $(VENV))/build-requirements
BUILD := $(VENV)/build
CUDA_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
# Slow tests stand side by side, so idle workers must be able to take them over.
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 12 --dist worksteal
CC_FILES = $(shell find cc tests/cc tools -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test campaign sanitize memcheck racecheck initcheck build wheel benchmark lint format clean

# The tests need JAX's CUDA plugin, which prints a traceback where it finds no GPU.
demo: build
	$(if $(CUDA_EXTRA),,JAX_PLATFORMS=cpu) $(BIN)/python examples/prefill.py

test: build
	$(PYTEST) $(PYTEST_FLAGS)

campaign: build
	$(PYTEST) tests/integration/test_campaign.py --rounds $(ROUNDS) \
	  $(if $(CUDA_EXTRA),-m gpu,-k cpu-handlers) $(PYTEST_FLAGS)

# Only memcheck's reports fail this. docs/development.md explains those of the others.
sanitize: memcheck racecheck initcheck

memcheck: TOOL_FLAGS = --error-exitcode 1
racecheck: TOOL_FLAGS = --kernel-name kns=fmha
initcheck: TOOL_FLAGS = --kernel-name-exclude kns=backward_postprocess --check-api-memory-access no
# The fusions that XLA's autotuner picks may write through TMA, which this tool does not see.
initcheck: export XLA_FLAGS += --xla_gpu_autotune_level=0

# With a pool of BLAS threads in each process, the reference takes many times as long.
memcheck racecheck initcheck: build
	seq $(SHARES) | JAX_FMHA_REQUIRE_GPU=1 OPENBLAS_NUM_THREADS=1 xargs -P $(SHARES) -I INDEX \
	  compute-sanitizer --tool $@ $(TOOL_FLAGS) --target-processes application-only \
	  --report-api-errors no --show-backtrace no \
	  $(BIN)/python -m pytest -q -m gpu -k '$(SANITIZED)' --share INDEX/$(SHARES) $(PYTEST_FLAGS)

benchmark: build
	$(BIN)/python -m benchmarks --write-docs

build: $(VENV)/installed
	PATH="$(BIN):$$PATH" PYTHONPATH="$(TOOLS)" cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING \
	  -DPython_EXECUTABLE="$(BIN)/python" -DJAX_FMHA_TESTING=ON -DJAX_FMHA_VARIANTS='$(VARIANTS)' \
	  -DJAX_FMHA_ARCHITECTURES='$(ARCHITECTURES)' \
	  -DJAX_FMHA_KERNELS_FROM='$(if $(KERNELS_FROM),$(abspath $(KERNELS_FROM))/build)'
	PYTHONPATH="$(TOOLS)" $(BIN)/cmake --build $(BUILD)
	$(BIN)/cmake --install $(BUILD) --prefix .

wheel:
	CONDA='$(CONDA)' JAX_FMHA_VARIANTS='$(VARIANTS)' JAX_FMHA_ARCHITECTURES='$(ARCHITECTURES)' \
	  bash tools/wheel/build.sh

lint: build
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CC_FILES)
	$(BIN)/python .ci/check_ptxas.py $(BUILD)

format: $(VENV)/installed
	$(BIN)/ruff format . .ci
	$(BIN)/ruff check --fix . .ci
	$(BIN)/clang-format -i $(CC_FILES)

clean:
	rm -rf $(BUILD) .venv-wheel build dist jax_fmha/*.so tests/*.so

# The build requirements get their own folder, because they pin an older jaxlib.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	JAX_FMHA_PYTHON_ONLY=1 $(BIN)/pip install --quiet --upgrade cmake ninja '$(JAX)' \
	  --editable '.[examples,test,lint$(CUDA_EXTRA)]'
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb')) \
	  ['tool']['scikit-build']['build']['requires'], sep='\n')" > $(VENV)/build-requirements.txt
	rm -rf "$(TOOLS)"
	$(BIN)/pip install --quiet --no-deps --no-compile --target "$(TOOLS)" -r $(VENV)/build-requirements.txt
	touch $@
