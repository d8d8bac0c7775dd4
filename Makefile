PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test export bench

demo: .venv/installed
	$(BIN)/winordx demo

bench: .venv/installed
	$(BIN)/winordx bench

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# After editing a notebook: format it, strip what should not be committed, and rewrite the package.
export: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: settings.ini constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: settings.ini constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev,text,dask]"
	touch $@ .venv/installed
