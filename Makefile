# Every target sets up .venv first. Pass overrides as ARGS: make train ARGS="model=smolvlm"
PYTHON ?= python3
VENV ?= .venv
# The tested versions. `make CONSTRAINTS=` takes the newest that pyproject.toml allows.
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
PIP ?= $(BIN)/python -m pip
INSTALL := $(PIP) install --quiet $(addprefix --constraint ,$(CONSTRAINTS))
# Each file runs in one worker, which builds its fixtures once. tests/conftest.py puts the files in order.
WORKERS := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: train quick test test-gpu lint docs reference constraints

train: $(VENV)/.core
	$(BIN)/python train.py $(ARGS)

quick: $(VENV)/.dev
	$(BIN)/python -m pytest $(WORKERS) -m "not slow" $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(WORKERS) $(ARGS)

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

# Pins the packages that pyproject.toml names, and three of their dependencies that decide how a model runs. Platform
# wheels, and a build's suffix such as +cpu, are left to pip.
NAMED = $(shell grep -oE '"[A-Za-z0-9-]+' pyproject.toml | tr -d '"' | sed 's/-/[-_]/g')
PINNED = $(NAMED) kernels pytorch-lightning tokenizers

constraints: $(VENV)/.dev
	@echo "# The tested versions. Written by \`make constraints\`." > constraints.txt
	@$(BIN)/python -m pip list --format=freeze --exclude-editable | grep -i $(PINNED:%=-e '^%==') \
		| sed 's/+.*//' >> constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/.docs: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) -e ".[docs]"
	touch $@ $(VENV)/.core

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.core $(VENV)/.docs
