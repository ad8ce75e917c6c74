# Each target makes a virtual environment in $(VENV) and installs what it needs there.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: molecules test lint docs examples colab benchmarks gpu

molecules: $(VENV)/.with-molecules
	$(BIN)/python examples/molecules.py

test: $(VENV)/.with-test
	$(BIN)/python -m pytest $(PYTEST)
PYTEST ?= -q -n auto --maxprocesses 8

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python functad

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict

examples: $(VENV)/.with-test $(VENV)/.with-examples
	$(BIN)/python -m pytest -q -n 2 -m example tests/test_examples.py

# It makes an environment of its own, from Colab's published pins or from a copy in $(PINS).
colab:
	$(COLAB_PYTHON) .ci/colab.py $(if $(PINS),--pins $(PINS)) $(NOTEBOOKS)
COLAB_PYTHON ?= python3.13

benchmarks: $(VENV)/.with-benchmarks
	$(BIN)/python benchmarks/all.py

# The benchmarks run even if a test fails.
gpu: $(VENV)/.with-test $(VENV)/.with-benchmarks $(VENV)/.with-cuda
	$(BIN)/python -c "import jax; jax.devices('gpu')"
	$(BIN)/python -m pytest $(PYTEST); tests=$$?; $(BIN)/python benchmarks/all.py && exit $$tests

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
