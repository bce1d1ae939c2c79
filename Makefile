PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# uv compiles no bytecode. If none could be written either, each process would spend 10 s compiling TensorFlow.
unexport PYTHONDONTWRITEBYTECODE

# TensorFlow imports JAX wherever it finds it. So each framework has a folder, which only its tests put on the path.
FRAMEWORKS := $(abspath $(VENV))/frameworks
JAX := $(FRAMEWORKS)/jax/.installed
TORCH := $(FRAMEWORKS)/torch/.installed
export TFSPEED_TEST_FRAMEWORKS := $(FRAMEWORKS)

.PHONY: demo test test-torch lint benchmarks

demo: $(READY)
	$(BIN)/tfspeed demo

# Tracing and optimizing graphs touch many small objects, which huge pages make about 5% quicker.
test: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000
test: $(READY) $(JAX)
	$(BIN)/pytest -n 3 --dist worksteal

test-torch: $(READY) $(TORCH)
	$(BIN)/pytest -n 2 --dist worksteal -m torch

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pick parts with, say, make benchmarks PARTS="traps chess".
benchmarks: $(READY) $(JAX)
	$(BIN)/python -m benchmarks $(PARTS)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check uv
	$(BIN)/uv pip install --python $(BIN)/python --editable '.[dev]'
	touch $@

# What JAX needs is in the environment already, and a second NumPy must not hide the first.
$(JAX): $(READY)
	$(BIN)/uv pip install --python $(BIN)/python --target $(@D) --no-deps jax jaxlib
	touch $@

$(TORCH): $(READY)
	$(BIN)/python -m pip install --disable-pip-version-check --upgrade --target $(@D) torch==2.13.0
	touch $@
