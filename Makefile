# docs/install.md describes these targets. Each sets up what it needs.
PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
OUT ?= reports
WHEELS ?= .wheels
# The oldest supported, the one that the CUDA build of torch brings, and the venv's own.
TRITON ?= 3.6 3.7.1 venv

BIN := $(VENV)/bin
PIP_INSTALL := pip install --disable-pip-version-check
INSTALL := $(BIN)/python -m $(PIP_INSTALL)
KERNEL_TESTS := tests/backends tests/gpu
CUDA_PYTHON := $(CUDA_VENV)/bin/python
# With ===, no local build such as +cpu can stand for that version.
CUDA_TORCH := $(subst ==,===,$(shell grep '^torch==' constraints.txt))
# gpu-check installs nothing: it takes the Python it is given, or else the venv's if there is one.
CHECK_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

.PHONY: help serve test lint test-cuda test-cuda-compiles test-image test-triton-3.6 compile-matrix bench-host
.PHONY: clients soak gpu-check gpu-rehearsal gpu-wheels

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

test-cuda: $(CUDA_VENV)/.cuda
	$(CUDA_PYTHON) -m pytest -n 2 tests/cuda $(ARGS)

test-cuda-compiles: $(CUDA_VENV)/.cuda
	$(CUDA_PYTHON) -m pytest -n 2 tests/gpu/test_compiles.py $(ARGS)

test-image: $(CUDA_VENV)/.cuda
	BASE_IMAGE="$(BASE_IMAGE)" $(CUDA_PYTHON) -m pytest tests/cuda/test_image.py $(ARGS)

test-triton-3.6: $(VENV)/.development $(VENV)/triton-3.6
	PYTHONPATH=$(abspath $(VENV)/triton-3.6) $(BIN)/python -m pytest -n 2 $(KERNEL_TESTS) $(ARGS)

# There is no folder triton-venv, so that round finds the venv's own Triton.
compile-matrix: $(VENV)/.development $(addprefix $(VENV)/triton-,$(filter-out venv,$(TRITON)))
	status=0; for version in $(TRITON); do \
		export PYTHONPATH=$(abspath $(VENV))/triton-$$version; \
		$(BIN)/python -c 'import triton; print("Triton", triton.__version__)'; \
		$(BIN)/python tests/gpu/walk.py $(ARGS) || status=1; \
	done; exit $$status

bench-host: $(CUDA_VENV)/.cuda
	PYTHONPATH=tests $(CUDA_PYTHON) benchmarks/host_step.py $(ARGS)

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

$(BIN)/python $(CUDA_PYTHON):
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.runtime

$(CUDA_VENV)/.cuda: pyproject.toml constraints.txt | $(CUDA_PYTHON)
	$(CUDA_PYTHON) -m $(PIP_INSTALL) -c constraints.txt '$(CUDA_TORCH)' -e . pytest pytest-xdist
	touch $@

$(VENV)/triton-%: | $(BIN)/python
	$(INSTALL) --no-deps --target $@ 'triton==$*.*'
