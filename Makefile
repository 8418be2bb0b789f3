PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo reference test test-newest test-vllm test-vllm-ascend test-sglang lint

# Plan a DeepSeek-V3 transfer, then move a small one between local processes.
demo: .venv/demo-ready
	$(BIN)/eeplan transfer --model deepseek-v3 --prefill tp=8,dcp=2,block_size=128 --decode tp=4,block_size=64 --tokens 5000
	@echo
	$(BIN)/eeplan rehearse --model deepseek-v3 --prefill tp=2,dcp=2,block_size=128 --decode pp=2,block_size=64 --tokens 1000

# The API reference, from the docstrings of the public modules. Open build/reference/index.html.
reference: .venv/dev-ready
	$(BIN)/python -m tests.reference build/reference

test: lint
	$(BIN)/pytest -q -n 3

# The adapters against the newest wheel of each framework.
test-newest: .venv/dev-ready
	$(BIN)/pip install -q "pip>=25.1"
	EEPLAN_NEWEST=1 $(BIN)/pytest -q -n 3 -m interface

# Real servers on a CPU. The first run downloads a few GB into .cache/.
test-vllm: .venv/dev-ready
	tests/vllm/run

test-vllm-ascend: .venv/dev-ready
	tests/vllm_ascend/run

test-sglang: .venv/dev-ready
	tests/sglang/run

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 -e .
	touch $@

.venv/dev-ready: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
