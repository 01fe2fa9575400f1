PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The torch that the tests are run with. `make test TORCH=torch==2.4.1` tries another.
TORCH ?= torch==2.13.0
export OMP_NUM_THREADS := 1
# Hundreds of tests start gradlint, and each would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

# The demo is a broken script, so the probe must exit with 1.
demo: $(VENV)/probe-installed
	cd fixtures/cases/core-blend-by-vector/broken && { $(BIN)/gradlint probe train.py; test $$? -eq 1; }

# Three workers keep two cores busy, since many tests wait for a child process.
test: $(VENV)/dev-installed
	PATH="$(BIN):$$PATH" $(BIN)/pytest -q -n 3 --dist worksteal

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict gradlint
	$(BIN)/lint-imports

bench: $(VENV)/dev-installed
	@missed=0; for script in tests/benchmarks/bench_*.py; do \
		echo "== $$script"; PATH="$(BIN):$$PATH" PYTHONPATH=tests $(BIN)/python $$script || missed=1; \
	done; exit $$missed

$(VENV)/probe-installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e ".[probe]"
	touch $@

$(VENV)/dev-installed: $(VENV)/probe-installed
	$(BIN)/pip install -q -e ".[probe,dev,stacks]" "$(TORCH)"
	touch $@
