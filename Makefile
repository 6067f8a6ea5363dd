PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench chaos docs

demo: $(VENV)/ready
	rm -rf demo-output
	FETCH_ML_HOME="$(CURDIR)/demo-output" sh -c \
	  'trap "$(BIN)/fetchml down --force" EXIT; $(BIN)/fetchml run examples/digits && $(BIN)/fetchml ls'

test: $(VENV)/ready
	$(BIN)/python -m compileall -q fetchml_ray
	$(BIN)/pytest $(ARGS)

bench: $(VENV)/ready
	$(BIN)/python -m compileall -q fetchml_ray
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/ready
	$(BIN)/python -m tests.chaos $(ARGS)

docs: $(VENV)/ready
	$(BIN)/python docs/generate.py

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
	  --constraint constraints.txt --editable '.[dev]'
	touch $@
