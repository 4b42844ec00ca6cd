# `make demo` and `make test` set up everything that they need in .venv.
PYTHON ?= python3
# The release that development uses. The package itself takes 2.11 and later.
TORCH ?= torch==2.13.0
# With MPI=system, .venv gets no MPI of its own.
MPI ?= mpich
RANKS ?= 1 2 3 4
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
COMMA := ,
PYTEST := -m pytest -q
mpi_tests = $(patsubst %,tests/mpi/test_%.py,$(1))
TORCHRUN := -m torch.distributed.run --nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1

# Open MPI refuses to run as root, as containers do, or with more ranks than cores, unless it is told.
export OMPI_ALLOW_RUN_AS_ROOT := 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1
export OMPI_MCA_rmaps_base_oversubscribe := 1
export PRTE_MCA_rmaps_default_mapping_policy := :oversubscribe

.PHONY: build demo test test-ranks test-slow test-stand-ins test-full test-gpu test-packages sanitize bench lint format clean

# Installing builds the extension too. Only a make that starts afterwards sees that it need not be built again.
build: .venv/installed
	@$(MAKE) -s .venv/built
	@$(BIN)/python -m compileall -q python  # as pip does for a package, and not for an editable one

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "$(TORCH)" "setuptools>=77" nanobind cmake
	$(BIN)/python -m pip install -q --no-build-isolation -e ".[$(if $(filter mpich,$(MPI)),mpich$(COMMA))cuda,hf,thunder,test,lint]"
	touch $@ .venv/built

.venv/built: $(NATIVE)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

demo: build
	$(BIN)/meshfuser run -n 2 examples/sharded_linear.py
	$(BIN)/meshfuser run -n 2 examples/mlp.py

test test-ranks test-slow test-stand-ins test-full: export MESHFUSER_CACHE_DIR := $(CURDIR)/build/test-kernels
test: build
	for ranks in 1 2 3; do mpirun -np $$ranks $(BIN)/python $(PYTEST) --only-mpi --alternate tests/mpi || exit; done
	mpirun -np 4 $(BIN)/python $(PYTEST) --only-mpi --stand-ins tests/mpi
	$(BIN)/python $(PYTEST) -n $$(($$(nproc) + 1)) --dist worksteal --ignore tests/mpi  # some tests mostly wait
	$(BIN)/python $(TORCHRUN) --nproc-per-node 3 $(PYTEST) --only-mpi \
		$(call mpi_tests,collectives dtensors examples large rank_checks tensor_parallel)

test-slow: build
	$(BIN)/python $(PYTEST) -n auto --slow -m "slow and not mpi"
	for ranks in 2 3; do mpirun -np $$ranks $(BIN)/python $(PYTEST) --only-mpi --slow -m slow tests/mpi || exit; done
	mpirun -np 4 $(BIN)/python $(PYTEST) --only-mpi --slow tests/mpi

test-stand-ins: build
	for ranks in 2 3 4; do mpirun -np $$ranks $(BIN)/python $(PYTEST) --only-mpi --stand-ins tests/mpi || exit; done
	$(BIN)/python $(PYTEST) -n auto --slow --stand-ins tests/test_faults.py

test-ranks: build
	for ranks in $(RANKS); do mpirun -np $$ranks $(BIN)/python $(PYTEST) --only-mpi tests/mpi || exit; done

test-full: build
	$(BIN)/python $(PYTEST) -n auto --full tests/test_cuda.py tests/test_ops.py tests/test_random_programs.py tests/test_misuse.py
	$(BIN)/meshfuser run -n 2 $(PYTEST) --only-mpi --full tests/mpi/test_large.py tests/mpi/test_random_habits.py
	for ranks in $(RANKS); do $(BIN)/meshfuser run -n $$ranks $(PYTEST) --only-mpi --full tests/mpi/test_real_models.py || exit; done

test-packages:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" .ci/packages

# The extension and the generated CPU kernels, under ASan and UBSan. Python itself leaks, so leaks are not looked for.
# NVRTC cannot find its own libraries under ASan.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -g1
SANITIZED = PYTHONPATH=$(CURDIR)/build/sanitize MESHFUSER_CACHE_DIR=$(CURDIR)/build/sanitize/kernels \
	LD_PRELOAD="$(shell g++ -print-file-name=libasan.so) $(shell g++ -print-file-name=libstdc++.so)" PYTHONMALLOC=malloc \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 CXX="env LD_PRELOAD= g++ $(SANITIZERS) -O1"
sanitize: build
	cmake -S . -B build/sanitize/cmake -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="$(SANITIZERS) -O1" \
		-DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	cmake --build build/sanitize/cmake --target _core --parallel $$(nproc)
	rm -rf build/sanitize/meshfuser
	cp -r python/meshfuser build/sanitize/
	cp build/sanitize/cmake/_core.*.so build/sanitize/meshfuser/
	$(SANITIZED) $(BIN)/python $(PYTEST) --capture=sys --slow -n auto -m "not nvrtc and not gpu" \
		$(patsubst %,tests/test_%.py,ir misuse errors kernels kernel_forms products grouped decoding sharding random_programs random_values streams threads symbols in_place)
	mpirun -np 2 env $(SANITIZED) $(BIN)/python $(PYTEST) --capture=sys --only-mpi \
		$(call mpi_tests,collectives examples mailbox tensor_parallel)

# These use $(PYTHON)'s own torch, nanobind, CMake, cuda-bindings, transformers, pytest, pytest-xdist and hypothesis,
# and download nothing. The parts come in the order of their worth, and each can run alone.
GPU_PARTS := $(addprefix test-gpu-,nccl kernels frontends models faults speed)
.PHONY: $(GPU_PARTS)
$(GPU_PARTS): export PATH := $(subst $(BIN):,,$(PATH))
$(GPU_PARTS): export PYTHONPATH := $(CURDIR)/build/gpu
$(GPU_PARTS): export MESHFUSER_CACHE_DIR := $(CURDIR)/build/test-kernels
$(GPU_PARTS): build/gpu/installed
LAUNCH = $(PYTHON) $(if $(shell command -v mpirun),-m meshfuser run -n,$(TORCHRUN) --nproc-per-node)
ON_GPU := OMP_NUM_THREADS=1 $(PYTHON) $(PYTEST) -n auto --maxprocesses 12 -m "gpu and not mpi"
ON_GPUS := $(PYTEST) --only-mpi -m gpu
GPU_NCCL := $(call mpi_tests,gpu_ranks collectives tensor_parallel examples)
GPU_FRONTENDS := $(call mpi_tests,training compiled_programs dtensors dtensor_behaviours batched_ops sharded_numbers)
GPU_MODELS := $(call mpi_tests,models model_calls padding sharded_layers parameters data_parallel training_memory)

build/gpu/installed: $(NATIVE) $(shell find python -name '*.py')
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'make test-gpu needs a CUDA GPU')"
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --upgrade --target build/gpu .
	$(PYTHON) -m meshfuser doctor
	touch $@

test-gpu: $(GPU_PARTS)

test-gpu-nccl:
	for ranks in 2 4; do $(LAUNCH) $$ranks $(ON_GPUS) $(GPU_NCCL) || exit; done

test-gpu-kernels:
	$(ON_GPU) --ignore tests/test_faults.py

test-gpu-frontends:
	for ranks in 2 4; do $(LAUNCH) $$ranks $(ON_GPUS) $(GPU_FRONTENDS) || exit; done

test-gpu-models:
	$(LAUNCH) 2 $(ON_GPUS) $(GPU_MODELS)

test-gpu-faults:
	$(ON_GPU) tests/test_faults.py
	$(LAUNCH) 2 $(ON_GPUS) tests/mpi $(addprefix --ignore ,$(GPU_NCCL) $(GPU_FRONTENDS) $(GPU_MODELS))

test-gpu-speed:
	$(LAUNCH) 2 benchmarks/gpu_calls.py
	$(PYTHON) benchmarks/gpu.py

# JAX and llama.cpp are peers if they are installed. Both kernel caches start empty, so that first calls can be compared.
bench: export MESHFUSER_CACHE_DIR := $(CURDIR)/build/bench/kernels
bench: export TORCHINDUCTOR_CACHE_DIR := $(CURDIR)/build/bench/inductor
bench: build
	$(BIN)/python -m pip install -q matplotlib
	rm -rf build/bench
	$(BIN)/python benchmarks/fusions.py
	$(BIN)/meshfuser run -n 2 benchmarks/peers.py build/bench
	$(BIN)/python benchmarks/decoding.py
	$(BIN)/python benchmarks/quantizing.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/meshfuser run -n 2 benchmarks/first_call.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/meshfuser run -n 2 benchmarks/shapes.py
	$(BIN)/python benchmarks/starting.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/sharing.py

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
