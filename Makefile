PYTHON ?= python3
BIN := .venv/bin
PINNED := --constraint constraints.txt
# Imports take several times as long without bytecode, which some machines forbid Python to write.
BYTECODE := $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)

.PHONY: bench clip-benchmark models setup demo quick test test-gpu lint

setup: .venv/installed

# pip goes first, so that its own settings choose the build of torch. uv installs the rest several
# times as fast, but reads no pip.conf, so pip takes over where uv reaches no index.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --no-compile $(PINNED) torch uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(BYTECODE) $(PINNED) --editable '.[dev]' \
		|| $(BIN)/python -m pip install --quiet $(PINNED) --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/shardyard demo .

# One process more than two cores, since many tests wait for a server or a clock.
test: setup
	$(BIN)/pytest --numprocesses 3 --dist worksteal --junitxml .pytest_cache/times.xml

quick: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-gpu: setup
	$(BIN)/pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pretrained models for the tests, which read them from Hugging Face's cache and download nothing.
models: setup
	for name in facebook/dinov2-small google-t5/t5-small; do \
		$(BIN)/hf download --quiet $$name --exclude '*/*' --include '*.json' \
			--include '*.safetensors' --include '*.model' --include '*.txt' || exit; \
	done

# The outside judge of `export` and `convert`. It pins its own torch, so it lives apart.
clip-benchmark: .venv-clip-benchmark/installed

.venv-clip-benchmark/installed: tests/clip-benchmark-requirements.txt .venv/installed
	test -x $(@D)/bin/python || $(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirement $< --editable .
	touch $@

bench: .venv-peers/installed models
	$(BIN)/python -m benchmarks

# LitData needs torchvision, each version of which needs one version of torch, so they live apart.
.venv-peers/installed: .venv/installed
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps --no-compile $(PINNED) torch
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python $(BYTECODE) $(PINNED) \
		--editable '.[demo,s3]' torchvision==0.28.0 litdata==0.2.76 spdl==0.8.0 webdataset \
		nvidia-nvimgcodec-cu12 scikit-image
	touch $@
