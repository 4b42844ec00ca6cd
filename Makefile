# `make demo` and `make test` set up everything that they need in .venv.
PYTHON ?= python3
# The release that development uses. The package itself takes 2.11 and later.
TORCH ?= torch==2.13.0
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
PYTEST := -m pytest -q
TORCHRUN := -m torch.distributed.run --nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

.PHONY: build demo test test-full test-gpu bench lint format clean

build: .venv/built

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "$(TORCH)" "setuptools>=77" nanobind cmake
	$(BIN)/python -m pip install -q --no-build-isolation -e ".[mpich,cuda,hf,thunder,test,lint]"
	touch $@ .venv/built

.venv/built: $(NATIVE) | .venv/installed
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

demo: build
	$(BIN)/meshfuser run -n 2 examples/sharded_linear.py
	$(BIN)/meshfuser run -n 2 examples/mlp.py

test: export MESHFUSER_CACHE_DIR := $(CURDIR)/build/test-kernels
test: export PYTHONMALLOC := debug
test: build
	$(BIN)/python $(PYTEST) -n auto -m "not mpi"
	for ranks in 1 2 3 4; do $(BIN)/mpirun -np $$ranks $(BIN)/python $(PYTEST) --only-mpi tests/mpi || exit; done
	$(BIN)/python $(TORCHRUN) --nproc-per-node 3 $(PYTEST) --only-mpi tests/mpi

test-full: export MESHFUSER_CACHE_DIR := $(CURDIR)/build/test-kernels
test-full: build
	$(BIN)/python $(PYTEST) -n auto --full tests/test_ops.py tests/test_random_programs.py
	for ranks in 1 2 3 4; do $(BIN)/meshfuser run -n $$ranks $(PYTEST) --only-mpi --full tests/mpi/test_real_models.py || exit; done

# Uses $(PYTHON)'s own torch, nanobind, CMake, cuda-bindings, pytest, pytest-xdist and hypothesis, and downloads nothing.
test-gpu: export PATH := $(subst $(BIN):,,$(PATH))
test-gpu: export PYTHONPATH := $(CURDIR)/build/gpu
test-gpu: export MESHFUSER_CACHE_DIR := $(CURDIR)/build/test-kernels
# GPU containers often run as root, which Open MPI refuses unless it is told twice.
test-gpu: export OMPI_ALLOW_RUN_AS_ROOT := 1
test-gpu: export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1
test-gpu: LAUNCH = $(if $(shell command -v mpirun),-m meshfuser run -n,$(TORCHRUN) --nproc-per-node)
test-gpu:
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --upgrade --target build/gpu .
	$(PYTHON) -m meshfuser doctor
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'make test-gpu needs a CUDA GPU')"
	OMP_NUM_THREADS=1 $(PYTHON) $(PYTEST) -n auto --maxprocesses 12 -m "not mpi"
	for ranks in 2 4; do $(PYTHON) $(LAUNCH) $$ranks $(PYTEST) --only-mpi tests/mpi || exit; done
	$(PYTHON) $(TORCHRUN) --nproc-per-node 3 $(PYTEST) --only-mpi tests/mpi
	$(PYTHON) benchmarks/gpu.py

# JAX is a peer if it is installed. Both kernel caches start empty, so that first calls can be compared.
bench: export MESHFUSER_CACHE_DIR := $(CURDIR)/build/bench/kernels
bench: export TORCHINDUCTOR_CACHE_DIR := $(CURDIR)/build/bench/inductor
bench: build
	$(BIN)/python -m pip install -q matplotlib
	rm -rf build/bench
	$(BIN)/meshfuser run -n 2 benchmarks/peers.py build/bench
	$(BIN)/meshfuser run -n 2 benchmarks/decoding.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/meshfuser run -n 2 benchmarks/cpu.py
	$(BIN)/python benchmarks/planning.py

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE))

format: build
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(filter csrc/%,$(NATIVE))

clean:
	rm -rf .venv build python/*.egg-info python/meshfuser/_core.*
