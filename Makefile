PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench chaos docs

demo: .venv/ready
	rm -rf demo-output
	FETCH_ML_HOME="$(CURDIR)/demo-output" sh -c \
	  'trap "$(BIN)/fetchml down --force" EXIT; $(BIN)/fetchml run examples/digits && $(BIN)/fetchml ls'

test: .venv/ready
	$(BIN)/python -m compileall -q fetchml_ray
	$(BIN)/pytest $(ARGS)

bench: .venv/ready
	$(BIN)/python -m compileall -q fetchml_ray
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/ready
	$(BIN)/python -m tests.chaos $(ARGS)

docs: .venv/ready
	$(BIN)/python docs/generate.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
	  --constraint constraints.txt --editable '.[dev]'
	touch $@
