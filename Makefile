PYTHON ?= python3
VERSIONS ?= tested-versions.txt
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEV_INSTALLED := $(VENV)/.installed-dev
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint $(VERSIONS) --editable
# Two context-parallel ranks, unless the machine has exactly one GPU.
RANKS ?= $(shell $(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")

.PHONY: install demo test lint gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(VERSIONS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) .
	touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(PIP_INSTALL) ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/sksa-train launch --ranks $(RANKS) train demo parallel.cp=$(RANKS)

test: $(DEV_INSTALLED)
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup

# It installs nothing, since a machine with GPUs often has no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
