PYTHON ?= python3
BIN := .venv/bin

# Each of the many test processes would compile everything again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-local test-quick test-sdks test-docker test-slurm test-kubernetes test-vm lint benchmark

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	@$(BIN)/python examples/demo/demo.py

# test-vm is left out, since it would take this too near to half an hour on a slow machine.
test: test-local test-docker test-slurm test-kubernetes

test-local: setup test-sdks
	$(BIN)/pytest --numprocesses 4 --dist worksteal -m 'not (docker or slurm or kubernetes or vm)'

test-quick: setup
	$(BIN)/pytest --numprocesses 4 --dist worksteal -m 'not (docker or slurm or kubernetes or vm or slow or browser)'

test-sdks:
	$(MAKE) --jobs 3 --output-sync -C tests/sdks PYTHON=$(PYTHON)

test-docker: setup
	$(BIN)/pytest tests/backends -m docker

# These mostly wait for Slurm's timers, so more of them run at once than there are cores.
test-slurm: setup
	$(BIN)/pytest --numprocesses 8 --maxschedchunk 1 -m slurm

test-kubernetes: setup
	$(BIN)/pytest --numprocesses 4 --maxschedchunk 1 -m kubernetes

# Each process boots a machine of its own, and only one of them has to start NFS.
test-vm: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/vm -m vm

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# GNU parallel is left out unless it is installed.
benchmark: setup
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet doit snakemake --editable .
	PATH="$(CURDIR)/.venv/peers/bin:$$PATH" $(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/open_run.py
	PATH="$(CURDIR)/.venv/peers/bin:$$PATH" $(BIN)/python benchmarks/scaling.py
