# docs/install.md describes these targets. Each sets up what it needs.
PYTHON ?= python3
VENV ?= .venv
OUT ?= reports
WHEELS ?= .wheels

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
KERNEL_TESTS := tests/backends tests/gpu
OLD_TRITON := $(VENV)/triton-3.6
# gpu-check installs nothing: it takes the Python it is given, or else the venv's if there is one.
CHECK_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

.PHONY: help serve test lint test-triton-3.6 compile-matrix clients soak gpu-check gpu-rehearsal gpu-wheels

help:
	@echo "make serve, test or lint. docs/install.md lists the other targets."

serve: $(VENV)/.runtime
	$(BIN)/octavo serve $(or $(MODEL),HuggingFaceTB/SmolLM2-135M-Instruct) $(ARGS)

test: lint
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

test-triton-3.6: $(VENV)/.development $(OLD_TRITON)
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(BIN)/python -m pytest -n 2 $(KERNEL_TESTS) $(ARGS)

compile-matrix: $(VENV)/.development
	$(BIN)/python tests/gpu/walk.py $(ARGS)

clients: $(VENV)/.development
	$(BIN)/python tests/clients/run.py $(ARGS)

soak: $(VENV)/.development
	$(BIN)/python tests/soak/run.py $(ARGS)

gpu-check:
	$(CHECK_PYTHON) tests/gpu_check/run.py --out "$(OUT)" --wheels "$(WHEELS)" $(if $(MODEL),--model "$(MODEL)") $(PARTS)

gpu-rehearsal: $(VENV)/.development
	$(BIN)/python tests/gpu_check/run.py --rehearse --out "$(OUT)" $(PARTS)

# The web stack, which a GPU host with PyTorch and transformers but no network tends to lack.
gpu-wheels: HOST_PYTHON_VERSION ?= 3.12
gpu-wheels: $(BIN)/python
	$(BIN)/python -m pip download -c constraints.txt -d "$(WHEELS)" --only-binary=:all: \
		--python-version $(HOST_PYTHON_VERSION) \
		$(foreach tag,manylinux_2_31 manylinux_2_28 manylinux_2_17 manylinux2014 manylinux1,--platform $(tag)_x86_64) \
		fastapi uvicorn httptools pydantic llguidance

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.runtime

$(OLD_TRITON): | $(BIN)/python
	$(INSTALL) --no-deps --target $@ 'triton==3.6.*'
