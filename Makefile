PYTHON ?= python3
BIN := .venv/bin
ARGS ?=

.PHONY: reproduce test lint gate

reproduce: .venv/.core
	$(BIN)/segrepro reproduce $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

gate: .venv/.core
	scripts/gate-demo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.core

.PHONY: bench gpu-check
OUT ?= runs/gpu-check

bench: .peers/.installed
	PYTHONPATH=$(CURDIR)/.peers $(BIN)/python scripts/bench.py $(ARGS)

.peers/.installed: scripts/bench-peers | .venv/.dev
	scripts/bench-peers $(BIN)/python
	touch $@

# Given PYTHON, this installs nothing, and so needs no network.
ifeq ($(origin PYTHON),file)
gpu-check: private PYTHON := $(BIN)/python
gpu-check: .venv/.dev
endif
gpu-check:
	$(PYTHON) scripts/gpu-check.py "$(OUT)"
