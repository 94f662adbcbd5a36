# These SDKs pin conflicting packages, so each gets its own virtual environment. uv builds one in seconds.
PYTHON ?= python3
UV := .venv/uv/bin/uv

flytekit := flytekit==1.16.31
flyte := flyte==2.12.1
dsub := dsub==0.5.6
# Each job of a workflow starts Snakemake again, so it is compiled once.
snakemake := snakemake==9.27.2 --compile-bytecode
ipython7 := ipython==7.34.0 py4j
ipython8 := "ipython==8.*" py4j ipykernel papermill nbconvert

.PHONY: test
.PRECIOUS: .venv/%/installed

test: test-snakemake test-flytekit test-flyte test-dsub test-ipython7 test-ipython8

test-%: .venv/%/installed
	.venv/$*/bin/pytest --quiet --confcutdir . with_$(patsubst ipython%,ipython,$*).py

.venv/%/installed: Makefile ../../pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --no-project --no-python-downloads --python .venv/uv/bin/python .venv/$*
	$(UV) pip install --quiet --python .venv/$* $($*) pytest pytest-timeout --editable ../..
	touch $@

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv
