PYTHON ?= python3
VENV ?= .venv
# The release that the tests run on. The package itself allows a range.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-all lint bench

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

test-all: lint
	$(PYTEST) --all

# For example: make bench BENCH="quantizing --text wikitext-2-raw"
bench: install
	$(BIN)/python -m benchmarks $(BENCH)
