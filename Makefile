# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long lint bench bench-gpu chaos

demo: $(VENV)/.examples
	$(BIN)/python examples/cartpole.py

# Tests start hundreds of interpreters, which must not each compile the package where bytecode is not written.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q remote
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses auto -m "not long" $(ARGS)

test-long: $(VENV)/.test
	$(BIN)/python -m compileall -q remote
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses auto -m long $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers get an environment of their own, so that their pins cannot change what the tests run on.
bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.bench
	.venv-bench/bin/python -m benchmarks $(ARGS)

bench-gpu:
	$(MAKE) VENV=.venv-gpu .venv-gpu/.gpubench
	.venv-gpu/bin/python -m benchmarks.sharing $(ARGS)

chaos: $(VENV)/.test
	$(BIN)/python -m tests.chaos $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
