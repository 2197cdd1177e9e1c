PYTHON ?= python3
BIN := .venv/bin

.PHONY: clip-benchmark setup demo test lint

setup: .venv/installed

# Bytecode is compiled here because imports take several times as long without it.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade --constraint constraints.txt pip
	$(BIN)/python -m pip install --quiet --compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/shardyard demo .

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The outside judge of `export` and `convert`. It pins its own torch, so it lives apart.
clip-benchmark: .venv-clip-benchmark/installed

.venv-clip-benchmark/installed: tests/clip-benchmark-requirements.txt pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $< --editable .
	touch $@
