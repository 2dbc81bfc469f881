# Each target installs what it needs, and starts and stops its own servers.
PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin
NEED := sh tests/rig/install.sh

.PHONY: demo test lint soak bench servers test-kubernetes

demo: .venv/.product
	@$(NEED) postgres
	$(BIN)/outbox demo $(ARGS)

test: servers
	$(BIN)/python -m tests.rig.tools helm promtool
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal $(ARGS)

# Needs micromamba on x86, or kube-apiserver and etcd on PATH.
test-kubernetes: .venv/.dev
	@$(NEED) openssl
	$(BIN)/pytest tests/deploy/api_server.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/writer/typed_calls.py
	$(BIN)/lint-imports

soak: servers
	$(BIN)/python -m tests.faults $(ARGS) $(SEEDS)

bench: servers .venv/.bench
	$(BIN)/python -m tests.bench $(ARGS)

servers: .venv/.dev
	@$(NEED) postgres pgbouncer java maven openssl git ps
	$(BIN)/python -m tests.rig.kafka

$(BIN)/pip:
	@PYTHON=$(PYTHON) $(NEED) venv
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[bench]'
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.product
