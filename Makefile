# Each target sets up what it needs in $(VENV). Pass flags on with ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A version of JAX for a new $(VENV), in place of the newest.
JAX ?=
# The accelerators' plugins take gigabytes and change how JAX starts, so they live apart.
COMPILERS ?= .venv-accelerators
DEVICE ?= cuda13
ON_DEVICE := .venv-$(DEVICE)

.PHONY: demo test test-all mutants lint bench accelerators device notebooks docs

demo: $(VENV)/.plot
	@$(BIN)/python -m ampgrad.demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m "not slow and not exhaustive" $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup $(ARGS)

mutants: $(VENV)/.dev
	$(BIN)/python -m tests.mutate $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

accelerators: $(COMPILERS)/.ready
	TF_CPP_MIN_LOG_LEVEL=3 $(COMPILERS)/bin/python -m benchmarks.accelerators $(ARGS)

# conftest.py is left out, because it switches the compiler's optimisations off.
device: $(ON_DEVICE)/.ready
	@$(ON_DEVICE)/bin/python -c 'import jax, sys; sys.exit(jax.default_backend() == "cpu")' \
		|| { echo "JAX finds no GPU or TPU. Set DEVICE to cuda12, cuda13 or tpu."; exit 1; }
	$(ON_DEVICE)/bin/python -m pytest -q --noconftest tests/device
	$(ON_DEVICE)/bin/python -m benchmarks.accelerators --timed $(ARGS)

notebooks: $(VENV)/.notebooks
	$(BIN)/python -m notebooks $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/python -m zensical build --strict --clean $(ARGS)

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "ampgrad needs Python 3.11 or newer: add PYTHON=python3.12, say."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e . $(if $(JAX),'jax==$(JAX)')
	@touch $@

$(VENV)/.dev $(VENV)/.docs $(VENV)/.notebooks $(VENV)/.plot: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@

$(COMPILERS)/.ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' \
		|| { echo "The compilers need Python 3.12 or newer: add PYTHON=python3.12, say."; exit 1; }
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e '.[accelerators]' 'jax[cuda12]'
	$(@D)/bin/python -m pip install -q -e . 'jax[tpu]'"==$$($(@D)/bin/python -c \
		'from importlib.metadata import version; print(version("jax"))')" \
		|| echo "libtpu cannot be installed here, so only the H100 is compiled for."
	@touch $@

$(ON_DEVICE)/.ready: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e '.[accelerators]' 'jax[$(DEVICE)]'
	@touch $@
