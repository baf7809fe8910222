PYTHON ?= python3
BIN := .venv/bin
ARGS ?=
# `make test LOCK=` tries the newest releases instead, in a checkout that has no .venv yet.
LOCK ?= requirements.lock
INSTALL = $(BIN)/pip install --quiet $(if $(LOCK),--constraint $(LOCK)) --editable

.PHONY: reproduce test lint gate lock rehearse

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

# Pins what pyproject.toml has gained. ARGS=--upgrade renews every version.
lock: | $(BIN)/python
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dev --universal --python-version 3.11 \
		--system-certs --no-header --no-annotate --output-file requirements.lock $(ARGS)

# Every benchmark at a tiny size, with no target asserted. Those whose peer is not installed are skipped.
rehearse: .venv/.dev
	OMP_NUM_THREADS=1 SEGREPRO_BENCH_SMALL=1 $(BIN)/pytest tests/benchmarks -m 'not long' --quiet --benchmark-quiet $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml $(LOCK) | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml $(LOCK) | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.core

.PHONY: bench gpu-check gpu-budgets test-gpu test-t4 test-ampere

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
	$(PYTHON) scripts/gpu-check.py $(if $(OUT),"$(OUT)") $(ARGS)

SIMULATE = OMP_NUM_THREADS=1 $(BIN)/python tests/simulator/simulate.py
GPU_TESTS = pytest -q -p no:cacheprovider -m "(cuda or simulator) and not detectron2"

# One core for each card. Two slow sets of tests do not depend on the card, so only one runs them.
test-gpu: .venv/.dev
	$(MAKE) --jobs 2 --keep-going --output-sync=target test-t4 test-ampere

test-t4: .venv/.dev
	$(SIMULATE) t4 $(GPU_TESTS) -k "not inductor and not unfit_machines" $(ARGS)

test-ampere: .venv/.dev
	$(SIMULATE) ampere $(GPU_TESTS) $(ARGS)

gpu-budgets: .venv/.dev
	$(SIMULATE) --gib 80 ampere python tests/support/footprints.py $(ARGS)
	$(SIMULATE) t4 python tests/support/full_size.py $(ARGS)
