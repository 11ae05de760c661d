PYTHON ?= python3
BIN := .venv/bin
# Most tests wait on servers, so three at a time suit even two cores.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# uv compiles no bytecode, and without any a worker takes three times as long to start.
unexport PYTHONDONTWRITEBYTECODE

# The tests' processes fill the cores already, and idle BLAS threads spin.
test test-unit test-ops test-all: export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test test-all test-unit test-ops lint docs benchmarks

demo: .venv/local
	$(BIN)/hybridrec demo $(ARGS)

test: .venv/test
	$(BIN)/hybridrec compile
	$(PYTEST) -m "not ops" $(ARGS)

# These start no server.
test-unit: .venv/test
	$(BIN)/hybridrec compile
	$(PYTEST) -m "not integration and not ops" $(ARGS)

# These need chromium, prometheus and promtool on PATH.
test-ops: .venv/test
	$(PYTEST) -m ops $(ARGS)

# `test` and `test-ops` in one session, which collects the tests and starts the shared servers once.
test-all: .venv/test
	$(BIN)/hybridrec compile
	$(PYTEST) $(ARGS)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/test
	$(BIN)/python docs/generate.py

benchmarks: .venv/benchmark

# One of the extras in pyproject.toml: local, test or benchmark. uv installs far faster than pip.
.venv/%: pyproject.toml constraints.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install -q -c constraints.txt uv; }
	$(BIN)/uv pip install --system-certs --python $(BIN)/python -q -c constraints.txt -e ".[$*]"
	touch $@
