PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test test-vllm lint compile api readme

# Checks each operator, and times one small case of each family.
run: $(VENV)/installed
	@$(BIN)/fusewright tour

test: $(VENV)/installed-test
	$(BIN)/pytest

# The plugin in vLLM's real engine, on a CPU. vLLM gets an environment of its own, which shares the tests' torch.
test-vllm: $(VENV)/vllm/installed
	$(VENV)/vllm/bin/python -m pytest tests/in_vllm

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiles every config for every target. It needs no GPU.
compile: $(VENV)/installed
	$(BIN)/fusewright compile

# Records the public interface, which a test compares.
api: $(VENV)/installed-test
	$(BIN)/python tests/test_public_api.py

# Makes the figures in the README, docs/speed.md and docs/distributed.md from benchmarks/results, and
# the table of models.
readme: $(VENV)/installed-test
	$(BIN)/python benchmarks/headline.py
	$(BIN)/python tools/model_table.py
	$(BIN)/python benchmarks/distributed_scaling.py --page docs/distributed.md

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/vllm/installed: $(VENV)/installed-test .ci/install-vllm
	.ci/install-vllm $(VENV) $(VENV)/vllm
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[$*]"
	touch $@
