# Every target sets up .venv first. Pass overrides as ARGS: make train ARGS="model=smolvlm"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train quick test test-gpu lint docs reference

train: $(VENV)/.core
	$(BIN)/python train.py $(ARGS)

quick: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-gpu: $(VENV)/.dev
	@$(BIN)/python -m pytest tests/gpu --gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/python -m manual.site_source
	$(BIN)/zensical build --clean --strict
	@echo "Open site/index.html. For its search, serve it: $(BIN)/python -m http.server -b 127.0.0.1 -d site"

reference: $(VENV)/.dev
	$(BIN)/python -m manual

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[docs]"
	touch $@ $(VENV)/.core

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ $(VENV)/.core $(VENV)/.docs
