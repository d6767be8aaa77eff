PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# libtpu, which install-dev adds, must not look for a cloud metadata server on a machine without a TPU.
CPU := TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu

.PHONY: quickstart test test-slow test-versions test-colab test-newest lint install install-dev

quickstart: install
	$(BIN)/python launch/train.py --config=configs/quickstart.py

test: install
	$(CPU) $(BIN)/python -m pytest

# Parity with PyTorch, the real benchmarks, compiling for a TPU, pods and the wheel.
test-slow: install-dev
	$(CPU) $(BIN)/python -m pytest -m slow

# The tests again on Python 3.13.
PYTHON313 ?= python3.13
test-versions: test-colab test-newest

# As in the notebook: installed on top of the packages of Colab's TPU image, keeping its JAX.
test-colab:
	$(PYTHON313) -m venv --clear .venv-colab
	.venv-colab/bin/python -m pip install jax==0.11.2 flax==0.11.2 optax==0.2.8 orbax-checkpoint==0.12.8
	$(MAKE) test PYTHON=$(PYTHON313) VENV=.venv-colab PINS=jax==0.11.2

test-newest:
	$(PYTHON313) -m venv --clear .venv-newest
	$(MAKE) test PYTHON=$(PYTHON313) VENV=.venv-newest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[dev]' $(PINS)
	touch $@

# Pinning jax keeps it as it is, and adds the libtpu that goes with it.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install torch==2.13.0
	test "$$(uname -sm)" != "Linux x86_64" || \
	  $(BIN)/python -m pip install "jax[tpu]==$$($(BIN)/python -c 'import importlib.metadata as m; print(m.version("jax"))')"
	touch $@
