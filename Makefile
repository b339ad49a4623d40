PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# The Triton kernels need Python 3.12 and a newer JAX than requirements.lock, so their tests have an environment of their own.
KERNEL_PYTHON ?= python3.12
KERNEL_VENV ?= .venv-kernels
PYTEST_FLAGS := --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install quickstart lint test test-kernels test-slow lock

install: $(INSTALLED)

$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/python -m swin_flax.train --config quickstart

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

# The plugin and nvcc compile for a GPU. They need neither the device nor NVIDIA's other libraries for that.
$(KERNEL_VENV)/.installed: requirements-cuda.lock pyproject.toml
	$(KERNEL_PYTHON) -m venv $(KERNEL_VENV)
	$(KERNEL_VENV)/bin/python -m pip install --quiet --constraint requirements-cuda.lock \
		--editable ".[triton]" jax-cuda13-plugin nvidia-cuda-nvcc pytest pytest-xdist
	touch $@

test-kernels: $(KERNEL_VENV)/.installed
	$(KERNEL_VENV)/bin/python -m pytest $(PYTEST_FLAGS) tests/ops/gpu

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow

# Needs uv.
lock:
	uv pip compile pyproject.toml --extra dev --python-version 3.11 --no-header --no-annotate --quiet --output-file requirements.lock
	uv pip compile pyproject.toml --extra dev --extra cuda --python-version 3.12 --no-header --no-annotate --quiet \
		--output-file requirements-cuda.lock
