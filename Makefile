PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# uv compiles no bytecode. If none could be written either, each process would spend 10 s compiling TensorFlow.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmarks

demo: $(READY)
	$(BIN)/tfspeed demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pick parts with, say, make benchmarks PARTS="traps chess".
benchmarks: $(READY)
	$(BIN)/python -m benchmarks $(PARTS)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check uv
	$(BIN)/uv pip install --python $(BIN)/python --editable '.[dev]'
	touch $@
