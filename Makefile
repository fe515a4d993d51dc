# `make demo` and `make test` install what they need in .venv.
PYTHON ?= python$(shell cat .python-version)
# Neither server has a build for the project's Python.
SERVER_PYTHON ?= python3.11
BIN := .venv/bin
# The tests' tensors are small, so processes use the cores better than threads do.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: demo test test-fast lint servers

demo: .venv/.installed
	$(BIN)/iid-correct demo

test: .venv/.installed-dev
	$(PYTEST) --cov

test-fast: .venv/.installed-dev
	$(PYTEST) -m 'not (slow or real_data or browser or server or gpu)'

# The inference servers that the tests start. Each pins its own packages, so each gets a venv.
servers: .venv/triton/.installed .venv/mlserver/.installed

# mypy and import-linter cannot resolve exporters/ inside the package, so they check a copy.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -Rp iid_correct build/lint/ && cp -Rp exporters build/lint/iid_correct/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache iid_correct
	cd build/lint && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/triton/.installed: PACKAGES := nvidia-pytriton==0.7.0 'numpy<2' onnxruntime
.venv/mlserver/.installed: PACKAGES := mlserver==1.7.1 onnxruntime
.venv/%/.installed:
	$(SERVER_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PACKAGES)
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[hf,benchmarks,dev]'
	touch $@
