PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

PROFILE ?= cpu

.PHONY: demo test export bench figures docs

demo: .venv/installed
	$(BIN)/winordx demo

bench: .venv/installed
	$(BIN)/winordx bench

# Hours of work, which goes on where it stopped. ARGS takes, for example, --minutes 30 or --only synthetic.
figures: .venv/installed-dev
	$(BIN)/winordx reproduce --profile $(PROFILE) $(ARGS)
	WINORDX_PROFILE=$(PROFILE) $(BIN)/nbdev-test nbs/16_figures --save
	$(BIN)/nbdev-clean

docs: .venv/installed-dev
	@command -v quarto > /dev/null || { echo "make docs needs Quarto on the path: see https://quarto.org"; exit 1; }
	PATH="$(CURDIR)/$(BIN):$$PATH" nbdev-docs

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --maxschedchunk 1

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
