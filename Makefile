PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The cuda extra needs no GPU, but exists only for Linux. The demo takes it only where there is one.
CUDA := $(if $(filter Linux,$(shell uname -s)),$(VENV)/.cuda)
GPU := $(if $(wildcard /dev/nvidiactl /usr/lib/wsl/lib/libcuda.so),$(CUDA))
# Drivers before release 580 serve only CUDA 12.
DRIVER = $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null)
CUDA_EXTRA ?= $(if $(filter 57%,$(DRIVER)),cuda12,cuda)
# The hip extra needs no GPU either, and is only for x86-64. Its tests skip without ROCm's libraries.
HIP := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(VENV)/.hip)
GPU += $(if $(wildcard /dev/kfd),$(HIP))

HEADERS := $(shell find kernels backends -name '*.h')
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-exhaustive cuda12 amd sanitize lint format

demo: $(VENV)/.base $(GPU)
	$(BIN)/opkit demo

test: $(VENV)/.test $(CUDA) $(HIP)
	$(PYTEST) -m 'not exhaustive'

test-exhaustive: $(VENV)/.test $(CUDA) $(HIP)
	$(PYTEST) -m exhaustive

# Compiles every operator with the oldest CUDA that opkit supports, and exports the binaries. The
# pins are those of PyTorch 2.10. NVRTC 13 is there too, as in many an environment.
CUDA12 := $(VENV)/cuda12
cuda12: export OPKIT_TEST_CACHE := $(abspath $(CUDA12))/cache
cuda12: $(CUDA12)/.installed
	rm -rf $(OPKIT_TEST_CACHE)
	$(CUDA12)/bin/opkit info | grep 'cuda:sm_90a.* with NVRTC 12\.8'
	$(CUDA12)/bin/python -m pytest -n auto --maxprocesses 4 tests/backends/test_cuda.py tests/ops/test_gpu_compilation.py \
		tests/ops/test_kernel_families.py -k 'not on_cuda and not is_clean and not gfx'
	OPKIT_CACHE_DIR=$(OPKIT_TEST_CACHE) $(CUDA12)/bin/opkit cache export $(CUDA12)/cache.zip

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
FAMILIES := $(PYTHON) -m pytest -q tests/ops/test_kernel_families.py::test_it_is_clean --opkit-backend=cuda
sanitize: export OPKIT_TEST_CACHE ?= $(CURDIR)/.pytest_cache/binaries
sanitize:
	$(SANITIZE) --tool memcheck $(FAMILIES)
	$(SANITIZE) --tool racecheck $(FAMILIES) -k 'not wgmma'
	$(SANITIZE) --tool racecheck $(FAMILIES) -k wgmma

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(HEADERS)
	$(BIN)/mypy --strict opkit
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(HEADERS)

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.cuda: $(VENV)/.base
	$(BIN)/pip install -q -e '.[$(CUDA_EXTRA)]'
	@touch $@

$(CUDA12)/.installed: setup.cfg
	$(PYTHON) -m venv $(CUDA12)
	$(CUDA12)/bin/pip install -q --no-compile -e '.[cuda12]' pytest pytest-xdist \
		cuda-bindings==12.9.4 nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-nvrtc==13.0.88
	@touch $@

$(VENV)/.hip: $(VENV)/.base
	$(BIN)/pip install -q -e '.[hip]'
	@touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/pip install -q --no-compile -e '.[test,plot]' torch==2.13.0 jax==0.10.2 transformers==5.27.1 \
		accelerate==1.16.0 peft==0.22.0
	@touch $@

$(VENV)/.lint: $(VENV)/.test
	$(BIN)/pip install -q ruff==0.17.8 mypy==2.5.0 clang-format==23.1.5 import-linter==2.16
	@touch $@
