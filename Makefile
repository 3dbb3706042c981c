PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench-tdm

demo: $(VENV)/.installed
	$(BIN)/jaxfluid demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

# Paddle 1.8.5 runs only on Python 3.7 and older.
PYTHON37 ?= python3.7

bench-tdm: $(VENV)/.installed .venv-paddle18/.installed
	$(BIN)/python -m benchmarks.tdm .venv-paddle18/bin/python

.venv-paddle18/.installed:
	$(PYTHON37) -m venv $(@D)
	$(@D)/bin/python -m pip install -q paddlepaddle==1.8.5 "protobuf<3.21"
	touch $@
