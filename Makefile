PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest
NEWEST_TRITON := $(abspath $(VENV))/triton-newest

.PHONY: demo test lint test-cpu test-newest-triton test-gpu

demo: $(VENV)/.installed
	$(BIN)/tilewright demo

test: lint test-cpu test-newest-triton

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test-cpu: $(VENV)/.installed-dev
	$(PYTEST) -n $(JOBS) -m "not gpu"

# Compiling and simulating need no GPU, so they work with a Triton that this torch does not pin. It has wheels
# for Linux only.
test-newest-triton: $(VENV)/.installed-dev
ifeq ($(shell uname -s),Linux)
	test -d "$(NEWEST_TRITON)/triton" || $(BIN)/python -m pip install --no-deps --target "$(NEWEST_TRITON)" triton
	PYTHONPATH="$(NEWEST_TRITON)" $(PYTEST) -n $(JOBS) -m "not gpu" -k "simulator or offline"
endif

# Without torch's caching allocator, each tensor is an allocation whose bounds the sanitizer knows. API errors
# are not counted, as cuda-bindings probes the driver for entry points that are newer than it.
test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("test-gpu needs a GPU; torch finds none")'
	$(PYTEST) -m gpu
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 $(BIN)/python -m tilewright selftest

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[interpreter]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,interpreter,plot,transformers]"
	touch $@ $(VENV)/.installed
