# `make demo` and `make test` do all set-up. They need Python 3.11 or later and a C++20 compiler.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# No test and no benchmark reads or fills the user's cache.
export ORTBRIDGE_CACHE_DIR := off
JOBS := $(shell nproc)

CXX_FILES := $(shell find src tests examples -name '*.cpp' -o -name '*.h' -o -name '*.cuh')
BUILD_FILES := CMakeLists.txt cmake/Dependencies.cmake cmake/engine_requirement.py

.PHONY: demo test test-cpp test-python test-variants test-oldest-messages test-torchao test-slow compile-arm test-arm wheel test-avx512 test-oldest test-torch test-providers test-gpu gpu-kit bench-gpu test-install lint format bench bench-more bench-avx2 conformance soak sanitize install clean

# PyTorch comes first and alone: with an open range, pip would fetch a CUDA build of several GB.
.venv/ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	pip install --quiet --disable-pip-version-check $$(grep '^torch==' requirements-dev.txt)
	pip install --quiet --disable-pip-version-check -r requirements-dev.txt
	touch $@

.venv/installed: .venv/ready pyproject.toml $(BUILD_FILES) $(filter src/%,$(CXX_FILES))
	@echo "Building ortbridge. The first build takes a few minutes."
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) pip install --quiet --disable-pip-version-check \
		--no-build-isolation --no-deps -Cbuild-dir=build -Ccmake.define.ORTBRIDGE_TESTS=ON --editable .
	touch $@

install: .venv/installed

demo: install
	python examples/demo.py

# Each of the first two has a step that keeps only one core busy.
test: install
	$(MAKE) --jobs 2 --output-sync=line lint test-cpp
	$(MAKE) test-python
	$(MAKE) test-variants

test-cpp: install
	cmake --build build --target ortbridge_tests --parallel $(JOBS)
	build/ortbridge_tests --gtest_brief=1

# Two processes whose threads spin would take twice as long.
test-python: install
	OMP_WAIT_POLICY=PASSIVE pytest --quiet --numprocesses $(JOBS) --dist loadfile

test-slow: install
	pytest --quiet -m 'slow and not gpu'
	env -u OMP_WAIT_POLICY pytest --quiet tests/endurance/test_processes.py tests/ops/test_layers.py

# These two need Debian's g++-aarch64-linux-gnu, and test-arm also its qemu-user and googletest.
ARM := -G Ninja --toolchain $(CURDIR)/cmake/aarch64.cmake -DCMAKE_BUILD_TYPE=Release \
	-DORTBRIDGE_CONDA_DIR=$(CURDIR)/build/conda -DORTBRIDGE_PYTHON=OFF
ARM_TILES := $(patsubst %,CMakeFiles/kernels.dir/%.o,$(wildcard src/kernels/gemm/micro/*.cpp) \
	$(filter-out %/format.cpp,$(wildcard src/kernels/gemm/formats/*.cpp)))
ARM_ENGINE := $(CURDIR)/build/arm/engine

# The code that is Arm's own.
compile-arm: .venv/ready
	cmake -S . -B build/arm $(ARM) --log-level=WARNING
	cmake --build build/arm --target $(ARM_TILES) CMakeFiles/kernels.dir/src/kernels/core/simd.cpp.o
	cd build/arm && python ../../tests/arm/spills.py $(ARM_TILES)

test-arm: install compile-arm
	cmake -S . -B build/arm -DORTBRIDGE_TESTS=ON -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest
	cmake --build build/arm --target ortbridge_kernel_tests ortbridge_ops --parallel $(JOBS)
	cmake --install build/arm --prefix $(CURDIR)/build/arm/installed
	pip install --quiet --disable-pip-version-check --no-deps --upgrade --only-binary=:all: \
		--platform manylinux_2_28_aarch64 --target $(ARM_ENGINE) $$(grep '^onnxruntime==' requirements-dev.txt)
	ln -sf $(ARM_ENGINE)/onnxruntime/capi/libonnxruntime.so.* $(ARM_ENGINE)/libonnxruntime.so.1
	cmake -S examples/run_exported -B build/arm/example $(ARM) --no-warn-unused-cli \
		-DONNXRUNTIME_LIBRARY=$(ARM_ENGINE)/libonnxruntime.so.1 -DCMAKE_PREFIX_PATH=$(CURDIR)/build/arm/installed
	cmake --build build/arm/example --target run_exported
	pytest --quiet -m arm --numprocesses $(JOBS) tests/arm

# The weight formats on an emulated Tiger Lake, for a machine that has no AVX-512.
test-avx512: install
	cmake --build build --target ortbridge_kernel_tests --parallel $(JOBS)
	tests/cpp/in_bochs.sh $(KERNEL) build/ortbridge_kernel_tests --gtest_filter='Formats.*'

# Each package of ONNX Runtime gets a folder of its own, as they all install the same module.
ENGINES := build/engines
OLDEST := onnxruntime==1.24.1
OPENVINO := onnxruntime-openvino==1.24.1
# transformers would import this wherever it is installed.
TORCHAO := torchao==0.18.0
CUDA := onnxruntime-gpu==1.32.0
engine = pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(ENGINES)/$1 $($1)

# With OpenMP's default policy, as users have it, our kernels run on PyTorch's threads. And the
# messages that we rely on must be those of the oldest ONNX Runtime too.
test-variants: install
	env -u OMP_WAIT_POLICY pytest --quiet tests/runtime/test_engine.py tests/runtime/test_cores.py \
		tests/ops/test_matmul.py
	OMP_WAIT_POLICY=PASSIVE $(MAKE) --jobs 2 test-oldest-messages test-torchao

test-oldest-messages: install
	$(call engine,OLDEST)
	PYTHONPATH=$(ENGINES)/OLDEST pytest --quiet tests/runtime/test_engine_messages.py tests/runtime/test_session_values.py

test-torchao: install
	$(call engine,TORCHAO)
	PYTHONPATH=$(ENGINES)/TORCHAO pytest --quiet tests/quantize/test_checkpoints.py -k torchao

test-oldest: install
	$(call engine,OLDEST)
	PYTHONPATH=$(ENGINES)/OLDEST $(MAKE) test-python

# Another release of PyTorch, in a folder of its own. On PyPI that is a CUDA build of several GB.
TORCH ?= 2.10.0
test-torch: install
	pip install --quiet --disable-pip-version-check --upgrade --target build/torch-$(TORCH) torch==$(TORCH)
	PYTHONPATH=$(CURDIR)/build/torch-$(TORCH) $(MAKE) test-python

test-providers: install
	$(call engine,OPENVINO)
	PYTHONPATH=$(ENGINES)/OPENVINO pytest --quiet tests/providers/test_openvino.py
	$(call engine,CUDA)
	PYTHONPATH=$(ENGINES)/CUDA python tests/providers/cuda_stand_in.py $(ENGINES)/stand-in
	PYTHONPATH=$(ENGINES)/CUDA LD_LIBRARY_PATH=$(ENGINES)/stand-in ORTBRIDGE_CUDA_STAND_IN=1 \
		pytest --quiet tests/providers/test_cuda_placement.py

test-gpu: install
	@python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch in .venv sees no CUDA device.")'
	$(call engine,CUDA)
	PYTHONPATH=$(ENGINES)/CUDA pytest --quiet -m gpu --numprocesses auto --maxprocesses 8

# For a machine with a GPU and no network: the last commit, and all that it needs but PyTorch and
# the build tools. KIT_PYTHON is that machine's Python.
KIT_PYTHON ?= 3.12
KIT := dist/ortbridge-gpu
gpu-kit: install
	rm -rf $(KIT) && mkdir -p $(KIT)
	git archive HEAD | tar -x -C $(KIT)
	cmake --install build --component headers --prefix $(KIT)/kit > /dev/null
	pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
		--python-version $(KIT_PYTHON) --dest $(KIT)/kit/wheels \
		$(CUDA) $$(grep '^expecttest==' requirements-dev.txt)
	tar -cf $(KIT).tar -C dist ortbridge-gpu
	@echo "Unpack $(KIT).tar there, and run ortbridge-gpu/tests/gpu/offline.sh"

# For Python 3.12 and later, and glibc 2.28. It needs micromamba.
wheel:
	cmake/build_wheel.sh

test-install: .venv/ready
	pip install --quiet --disable-pip-version-check build
	tests/install/check.sh

lint: install
	ruff check .
	ruff format --check .
	@clang-format --dry-run --Werror $(CXX_FILES)
	mypy
	python .ci/layers.py
	python .ci/tidy.py

format: .venv/ready
	ruff check --fix .
	ruff format .
	@clang-format -i $(CXX_FILES)

# These are only for benchmarks, so they stay out of .venv.
build/peers/ready: .venv/ready
	pip install --quiet --disable-pip-version-check --no-deps --upgrade --target build/peers \
		openvino==2026.5.1 sentence-transformers==6.3.0 scikit-learn scipy joblib threadpoolctl narwhals \
		cloudpickle
	touch $@

bench: install build/peers/ready
	python benchmarks/suite.py --json build/suite.json
	PYTHONPATH=build/peers python benchmarks/serving.py
	python benchmarks/handoff.py

bench-more: install build/peers/ready
	python benchmarks/suite.py --models bert-odd t5-encoder mobilenet efficientnet convnext
	python benchmarks/whole_step.py
	python benchmarks/trainer.py
	python benchmarks/other_kinds.py
	python benchmarks/single_operators.py
	python benchmarks/formats.py
	python benchmarks/latency.py
	python benchmarks/first_call.py
	python benchmarks/start.py
	python benchmarks/sharing.py
	PYTHONPATH=build/peers python benchmarks/libraries.py
	python benchmarks/generation.py
	python benchmarks/peak_memory.py
	python benchmarks/frozen_memory.py
	python benchmarks/autocast.py
	python benchmarks/exporting.py
	GLOO_SOCKET_IFNAME=lo python -m torch.distributed.run --nproc-per-node 2 benchmarks/collectives.py

# ONNX Runtime's own kernels have no such setting.
bench-avx2: install
	ORTBRIDGE_AVX2=1 ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
		python benchmarks/suite.py --peers eager

bench-gpu: install
	$(call engine,CUDA)
	PYTHONPATH=$(ENGINES)/CUDA python benchmarks/gpu_training.py --json build/gpu_training.json

conformance: install
	cd tests && python -m conformance --processes $(JOBS)

soak: install
	python benchmarks/soak.py

# Each set of sanitizers has a build of its own. On an abort, the fuzzer prints its case.
sanitize: .venv/ready
	set -e; for kinds in address,undefined thread; do \
		folder=build/sanitize-$${kinds%,*}; \
		cmake -S . -B $$folder -G Ninja -DORTBRIDGE_PYTHON=OFF -DORTBRIDGE_TESTS=ON \
			-DORTBRIDGE_SANITIZE=$$kinds; \
		cmake --build $$folder --target ortbridge_tests --parallel $(JOBS); \
		ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1 \
			TSAN_OPTIONS=abort_on_error=1:halt_on_error=1 $$folder/ortbridge_tests --gtest_brief=1; \
	done

clean:
	rm -rf build .venv/installed
