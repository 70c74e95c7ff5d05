PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Two context-parallel ranks, unless the machine has exactly one GPU.
RANKS ?= $(shell $(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")

.PHONY: install demo test lint gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml tested-versions.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint tested-versions.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc-per-node $(RANKS) --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
		--local-addr 127.0.0.1 -m sksa_train train demo parallel.cp=$(RANKS)

test: $(INSTALLED)
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup

gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
