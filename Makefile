PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The cuda extra needs no GPU, but exists only for Linux. The demo takes it only where there is one.
CUDA := $(if $(filter Linux,$(shell uname -s)),$(VENV)/.cuda)
GPU := $(if $(wildcard /dev/nvidiactl /usr/lib/wsl/lib/libcuda.so),$(CUDA))
# So does hip, and only for x86-64. Its tests also need ROCm's libraries, and skip without them.
HIP := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(VENV)/.hip)
GPU += $(if $(wildcard /dev/kfd),$(HIP))

.PHONY: demo test amd sanitize lint format

demo: $(VENV)/.base $(GPU)
	$(BIN)/opkit demo

test: $(VENV)/.test $(CUDA) $(HIP)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

# On an AMD card. It installs into $(PYTHON), which must have PyTorch's ROCm build, not into $(VENV).
amd:
	$(PYTHON) -c 'import torch; assert torch.version.hip, "this PyTorch is not a ROCm build"'
	$(PYTHON) -m pip install -q -e '.[hip,test,plot]'
	OPKIT_BACKEND=hip $(PYTHON) -m opkit demo
	$(PYTHON) -m pytest --opkit-backend=hip -k hip
	$(PYTHON) -m opkit bench --tuning partial --json >amd-bench.json

# On an NVIDIA card, with the toolkit's compute-sanitizer and a $(PYTHON) that has the cuda and test
# extras. A driver call that fails is no finding: opkit raises those that matter.
SANITIZE := compute-sanitizer --error-exitcode 1 --report-api-errors no --print-limit 10
FAMILIES := $(PYTHON) -m pytest -q tests/test_kernel_families.py --opkit-backend=cuda
sanitize: export OPKIT_TEST_CACHE ?= $(CURDIR)/.pytest_cache/binaries
sanitize:
	$(SANITIZE) --tool memcheck $(FAMILIES)
	$(SANITIZE) --tool racecheck $(FAMILIES) -k 'not wgmma'
	$(SANITIZE) --tool racecheck $(FAMILIES) -k wgmma

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror kernels/*.h backends/*/*.h
	$(BIN)/mypy --strict opkit
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i kernels/*.h backends/*/*.h

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.cuda: $(VENV)/.base
	$(BIN)/pip install -q -e '.[cuda]'
	@touch $@

$(VENV)/.hip: $(VENV)/.base
	$(BIN)/pip install -q -e '.[hip]'
	@touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/pip install -q --no-compile -e '.[test,plot]' torch==2.13.0 jax==0.10.2 transformers==5.27.1
	@touch $@

$(VENV)/.lint: $(VENV)/.test
	$(BIN)/pip install -q ruff==0.17.8 mypy==2.5.0 clang-format==23.1.5 import-linter==2.16
	@touch $@
