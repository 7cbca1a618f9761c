PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
BIN := .venv/bin
READY := .venv/.ready
PROJECT ?= hgr_lightning

.PHONY: setup demo test lint format dashboard bench gpu-check

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python -m hgr_lightning.run +experiment=demo

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix --exit-zero .
	$(BIN)/ruff format .

dashboard: $(READY)
	$(BIN)/python -m hgr_lightning.commands.dashboard $(PROJECT) $(if $(ENTITY),--entity $(ENTITY))

bench: $(READY)
	$(BIN)/python -m experiments.bench "$(or $(OUTPUT),outputs/bench)" "$(or $(DATA),$(error Give DATA=ccp_root))"

gpu-check: $(READY)
	$(BIN)/python -m experiments.gpu_check "$(or $(OUTPUT),outputs/gpu_check)" $(if $(DATA),--data "$(DATA)")
