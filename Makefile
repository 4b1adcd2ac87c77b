PYTHON ?= python3
VENV ?= .venv
NEWEST ?= $(VENV)-newest
JOBS ?= auto
RESULTS ?= build/performance
SEED ?= 7
PEERS ?= --peers benchmarks/peers

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest
# A file stays with one worker, so that its fixtures are built once.
ON_CPU := -n $(JOBS) --dist loadfile
# The tests start dozens of processes, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-cpu test-newest test-gpu performance

demo: $(VENV)/.installed
	$(BIN)/tilewright demo

test: lint test-cpu

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test-cpu: $(VENV)/.installed-dev
	$(PYTEST) $(ON_CPU) -m "not gpu"

# What a new user installs, in an environment of its own.
test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/python -m pytest $(ON_CPU) -m "newest and not gpu"

# Without torch's caching allocator, each tensor is an allocation whose bounds the sanitizer knows. API errors
# are not counted, as cuda-bindings probes the driver for entry points that are newer than it.
test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("test-gpu needs a GPU; torch finds none")'
	$(PYTEST) -m gpu
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 $(BIN)/python -m tilewright selftest

# A sweep would continue from the rows in its file, so the old ones go first.
performance: $(VENV)/.installed-dev
	mkdir -p "$(RESULTS)"
	rm -f "$(RESULTS)"/sweep-1.jsonl "$(RESULTS)"/sweep-10[12].jsonl
	$(BIN)/tilewright bench large mid decode odd epilogue $(PEERS) --json "$(RESULTS)/dense.json"
	$(BIN)/tilewright bench random-decode random-mid random-odd short-k thin random-grouped-odd random-fp8 fp32 --seed $(SEED) $(PEERS) --json "$(RESULTS)/unseen.json"
	$(BIN)/tilewright bench random --seed 1 --json "$(RESULTS)/random.json"
	$(BIN)/tilewright bench random --multiple-of 8 --json "$(RESULTS)/aligned.json"
	$(BIN)/tilewright bench large --backend triton --json "$(RESULTS)/portable.json"
	$(BIN)/tilewright bench grouped grouped-decode grouped-odd grouped-sparse lora $(PEERS) --json "$(RESULTS)/grouped.json"
	$(BIN)/tilewright bench moe mlp --backend auto $(PEERS) --json "$(RESULTS)/layers.json"
	$(BIN)/tilewright bench stream-k budget collective-rank host startup --json "$(RESULTS)/others.json"
	$(BIN)/tilewright bench fp8 --json "$(RESULTS)/fp8.json"
	$(BIN)/tilewright bench four-bit --backend auto $(PEERS) --json "$(RESULTS)/four-bit.json"
	$(BIN)/tilewright bench models --json "$(RESULTS)/models.json"
	$(BIN)/tilewright sweep --random 2000 --seed 1 --out "$(RESULTS)/sweep-1.jsonl"
	$(BIN)/tilewright sweep --random 200 --seed 101 --plans menu --out "$(RESULTS)/sweep-101.jsonl"
	$(BIN)/tilewright sweep --random 200 --seed 102 --multiple-of 8 --plans menu --out "$(RESULTS)/sweep-102.jsonl"
	$(BIN)/tilewright report "$(RESULTS)"/*.json "$(RESULTS)"/*.jsonl --update docs/performance.md

$(BIN)/python $(NEWEST)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[interpreter]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,interpreter,plot,transformers]"
	touch $@ $(VENV)/.installed

$(NEWEST)/.installed: pyproject.toml requirements-newest.txt | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --requirement requirements-newest.txt --editable ".[dev,plot,transformers]"
	touch $@
