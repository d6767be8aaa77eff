PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# libtpu, which test-tpu adds, must not look for a cloud metadata server on a machine without a TPU.
CPU := TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu

# Each test file stays in one process, because the tests of a file share costly fixtures.
PYTEST = $(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile

.PHONY: quickstart test test-slow test-accelerators test-tpu test-versions test-colab test-newest lint docs install install-dev check-tools

quickstart: install
	$(BIN)/python launch/train.py --config=configs/quickstart.py

test: install
	$(CPU) $(PYTEST)

# Parity with PyTorch, the real benchmarks, pods, killed runs, the notebook and the wheel.
test-slow: install-dev
	$(CPU) $(PYTEST) -m 'slow and not accelerator and not tpu'

# Runs an accelerator's code on the CPU, compiles it for GPUs and lowers it for a TPU. JAX's CUDA plugin gets a virtual
# environment of its own, because without a GPU it prints errors, and its libraries clash with PyTorch's.
test-accelerators: BIN := $(VENV)-cuda/bin
test-accelerators:
	$(MAKE) install VENV=$(VENV)-cuda PINS="'jax[cuda12]==0.10.2'"
	$(CPU) $(PYTEST) -m accelerator

# Compiles programs for TPUs that are not here.
test-tpu: $(VENV)/.installed-libtpu
	$(CPU) $(PYTEST) -m tpu

# The tests again on Python 3.13.
PYTHON313 ?= python3.13
test-versions: test-colab test-newest

# As in the notebook: installed on top of the old JAX of Colab's TPU image, which pip must replace.
test-colab:
	$(PYTHON313) -m venv --clear .venv-colab
	.venv-colab/bin/python -m pip install jax==0.7.2 flax optax orbax-checkpoint
	$(MAKE) test PYTHON=$(PYTHON313) VENV=.venv-colab

test-newest:
	$(PYTHON313) -m venv --clear .venv-newest
	$(MAKE) test PYTHON=$(PYTHON313) VENV=.venv-newest
	$(CPU) .venv-newest/bin/python -m pytest -m slow tests/hardware/test_pod.py -k two_hosts_resume

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Writes the table of config fields from their declarations.
docs: install
	$(BIN)/python docs/write_fields.py

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

# uv downloads and builds side by side, which pip does not. It ignores pip's settings, so it is told pip's index.
# Use `make INSTALLER=pip` on a machine where pip needs more settings than that.
INSTALLER ?= uv
install_with_pip = $(BIN)/python -m pip install
install_with_uv = $(install_with_pip) --quiet uv && \
  index=$${PIP_INDEX_URL:-$$($(BIN)/python -m pip config get global.index-url 2>/dev/null || true)} && \
  $(BIN)/uv pip install --python $(BIN)/python $${index:+--default-index "$$index"}

# uv leaves Python's modules uncompiled, since most are never imported. Python must then be allowed to keep those that
# it compiles. The import below does that for the slowest ones, and shows that the install works.
unexport PYTHONDONTWRITEBYTECODE

# The build of TextWorld's planner calls `python`, which stock Debian and Ubuntu have only inside a virtual environment.
$(VENV)/.installed: export PATH := $(abspath $(BIN)):$(PATH)
$(VENV)/.installed: export CMAKE_TOOLCHAIN_FILE ?= $(CURDIR)/envs/alfworld/planner.cmake
$(VENV)/.installed: pyproject.toml
	@$(MAKE) --no-print-directory check-tools
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). On x86_64, a first install compiles TextWorld's planner for a minute or two."
	@$(install_with_$(INSTALLER)) -e '.[dev]' $(PINS)
	@$(CPU) TRANSFORMERS_VERBOSITY=error $(BIN)/python -c 'import pcsd_jax.training.loop; from transformers import AutoTokenizer'
	touch $@

# Only x86_64 gets TextWorld (see pyproject.toml), so only x86_64 needs a compiler.
check-tools:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "error: Python 3.11 or later is needed. Install it, then name it: make PYTHON=python3.12" >&2; exit 2; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
	  { echo "error: $(PYTHON) cannot make a virtual environment. On Debian or Ubuntu, run:" \
	    "sudo apt install $(notdir $(PYTHON))-venv" >&2; exit 2; }
	@test "$$(uname -m)" != x86_64 || { command -v $(firstword $(CC)) && command -v $(firstword $(CXX)); } >/dev/null || \
	  { echo "error: TextWorld needs a C and a C++ compiler. On Debian or Ubuntu, run:" \
	    "sudo apt install build-essential" >&2; exit 2; }

# gem-llm pins an old nltk and Python, and works without either pin.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install torch==2.13.0 gcsfs peft trl==1.20.0 wandb reasoning-gym==0.1.23 ipykernel nbclient openai
	$(BIN)/python -m pip install openai-agents langgraph langchain-openai smolagents
	$(BIN)/python -m pip install --no-deps --ignore-requires-python gem-llm==0.1.0
	touch $@

# Pinning jax keeps it as it is, and adds the libtpu that goes with it. libtpu exists only for Linux on x86_64.
$(VENV)/.installed-libtpu: $(VENV)/.installed
	$(BIN)/python -m pip install "jax[tpu]==$$($(BIN)/python -c 'import importlib.metadata as m; print(m.version("jax"))')"
	touch $@
