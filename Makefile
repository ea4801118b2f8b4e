# The Python of .python-version where it is installed, and otherwise the default one.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED_PYTHON) -c '' 2>/dev/null && echo $(PINNED_PYTHON) || echo python3)
# The extra for this machine's accelerator: tpu, cuda, cuda13 or none.
EXTRA ?= $(shell bash launch/detect_extra.sh)
VENV ?= .venv
BIN := $(VENV)/bin
CORE_TESTS := forest kernels sampler scoring update training mesh tokenizer verifier demonstrations
# These start several processes or train for long, and depend little on the versions of Python and JAX.
SLOW_TESTS := host or processes or teaches_the_box
PYTEST := pytest -q -n 2 --dist loadfile --no-loadscope-reorder
COMMA := ,

.PHONY: automaton quickstart qualify test test-installed lint benchmark

automaton quickstart: $(VENV)/.runtime
	$(BIN)/python -m rpt_jax.main train --config=$@ --workdir=runs/$@

qualify: $(VENV)/.runtime
	$(BIN)/python -m rpt_jax.main qualify

test: $(VENV)/.test
	$(BIN)/python -m $(PYTEST)

# The core tests on the installed package, without PyTorch: make test-installed PYTHON=python3.12 PINS=jax==0.11.2
test-installed: INSTALLED = $(VENV)/installed-$(notdir $(PYTHON))
test-installed:
	$(PYTHON) -m venv $(INSTALLED)
	$(INSTALLED)/bin/pip install --quiet --no-compile --upgrade . $(PINS) hypothesis pytest pytest-xdist
	PYTHONSAFEPATH=1 $(INSTALLED)/bin/$(PYTEST) -k "not ($(SLOW_TESTS))" $(CORE_TESTS:%=tests/test_%.py)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.benchmark
	$(BIN)/python benchmarks/cpu.py

$(VENV)/.runtime: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e '.$(patsubst %,[%],$(EXTRA))'
	touch $@

$(VENV)/.test $(VENV)/.benchmark: $(VENV)/.%: $(VENV)/.runtime
	$(BIN)/pip install -e '.[$*$(addprefix $(COMMA),$(EXTRA))]'
	touch $@
