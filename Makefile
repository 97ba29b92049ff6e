# Each target makes the virtual environment and the build that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BUILD ?= build
JOBS ?= 2
CUDA_TORCH ?= torch==2.14.1
OLD_TRANSFORMERS ?= transformers[kernels]==5.17.0

BIN := $(abspath $(VENV))/bin
OWN_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Python compiles the few modules that it imports, and must keep them. pip would compile them all.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := pip install --quiet --no-compile

SOURCES := $(shell find csrc -type f) CMakeLists.txt setup.py tools/cuda.cmake
CPP := $(shell find csrc tests/cpp tests/support/stand_in -name '*.cpp' -o -name '*.h' -o -name '*.cu')
TORCH_DIR = $(shell $(BIN)/python -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
CONFIGURE = $(BIN)/cmake -S . -G Ninja -DANYSHARD_TORCH_DIR=$(TORCH_DIR) -DPython_EXECUTABLE=$(BIN)/python \
	-DANYSHARD_WERROR=ON -DANYSHARD_GOOGLETEST_DIR=$(abspath $(BUILD))/googletest --log-level=WARNING -Wno-deprecated

.PHONY: demo test-quick test test-long test-stand-in test-cuda gpu-check census fuzz bench headlines \
	lint format sanitize test-install clean

demo: $(VENV)/.built
	$(BIN)/torchrun --nproc-per-node 5 examples/chat.py
	$(BIN)/python -m anyshard info
	$(BIN)/python examples/gpt2_vocab_parallel.py $(ARGS)

test-quick: $(VENV)/.built
	$(BIN)/pytest --no-ranks -m "not (ranks or gpu or long)" $(ARGS)

test: $(VENV)/.built $(BUILD)/googletest
	$(CONFIGURE) -B $(BUILD)/main -DANYSHARD_TESTS=ON
	$(BIN)/cmake --build $(BUILD)/main --target cpp_tests
	$(BIN)/ctest --test-dir $(BUILD)/main --output-on-failure -j $(JOBS)
	$(BIN)/pytest $(ARGS)

test-long: $(VENV)/.built
	$(BIN)/pytest -m long --timeout 3600 $(ARGS)
	STAND_IN=1 $(BIN)/pytest -m "gpu and long" --timeout 3600 $(ARGS)

# In a run of their own, since the stand-in gives its whole process an accelerator.
test-stand-in: $(VENV)/.built
	STAND_IN=1 $(BIN)/pytest -m "gpu and not long" $(ARGS)

# What differs with CUDA and on other releases of torch and transformers. It needs nvcc, but no GPU.
test-cuda: $(VENV)-cuda/.built
	$(VENV)-cuda/bin/pytest -m "(gpu or internals) and not long" $(ARGS)

# For a machine with a GPU and maybe no network: it uses $(PYTHON) as it is, and all the cores.
gpu-check:
	CMAKE_BUILD_PARALLEL_LEVEL=$$(nproc) PATH="$(OWN_PATH)" $(PYTHON) tools/gpu_check.py $(ARGS)

# OF names another script of tests/censuses, such as model_census.
OF ?= census
census: $(VENV)/.built
	PYTHONPATH=tests/support $(BIN)/python tests/censuses/$(OF).py $(ARGS)

fuzz:
	$(MAKE) census OF=fuzz

bench: $(VENV)/.built $(VENV)/.peers
	$(BIN)/python benchmarks/run.py $(ARGS)

# The README's figures and chart. A test fails until its text has the new figures too.
headlines: $(VENV)/.built $(VENV)/.peers
	$(BIN)/python benchmarks/run.py compiled tp-plan backend loss sampling --json docs/results.json --chart docs/speed.svg

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(CONFIGURE) -B $(BUILD)/tidy -DANYSHARD_UNITY=ON
	$(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p $(BUILD)/tidy -source-filter '.*\.(cpp|cxx)' \
		-config-file .clang-tidy

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# ThreadSanitizer gets the tests that have threads, the CUDA kernels' among them. Its memory layout needs address
# randomisation off on recent kernels.
sanitize: $(VENV)/.tools $(BUILD)/googletest
	$(CONFIGURE) -B $(BUILD)/tsan -DANYSHARD_TESTS=ON -DANYSHARD_EXTENSION=OFF -DANYSHARD_SANITIZE=thread
	$(BIN)/cmake --build $(BUILD)/tsan --target cpp_tests
	setarch -R $(BUILD)/tsan/tests/cpp/core_test --gtest_filter='Shm.*:SerialQueue.*:Pairs.*'
	OMP_NUM_THREADS=1 setarch -R $(BUILD)/tsan/tests/cpp/kernels_test --gtest_filter='CudaOnHost.*'
	$(CONFIGURE) -B $(BUILD)/asan -DANYSHARD_TESTS=ON -DANYSHARD_EXTENSION=OFF -DANYSHARD_SANITIZE=address,undefined
	$(BIN)/cmake --build $(BUILD)/asan --target cpp_tests
	setarch -R $(BIN)/ctest --test-dir $(BUILD)/asan --output-on-failure -j $(JOBS)

test-install: $(VENV)/.tools
	tests/support/check_install.sh $(ARGS)

clean:
	rm -rf $(BUILD) $(VENV)/.built python/anyshard/*.so python/anyshard/_built_with.txt

$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(INSTALL) '$(TORCH)' -r requirements-dev.txt
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml $(SOURCES)
	@echo "Building anyshard. The first time takes a few minutes."
	ANYSHARD_BUILD_DIR=$(BUILD)/main $(BIN)/$(INSTALL) --no-build-isolation --editable '.[test]'
	touch $@

$(VENV)-cuda/.torch:
	$(PYTHON) -m venv $(VENV)-cuda
	$(VENV)-cuda/bin/$(INSTALL) '$(CUDA_TORCH)'
	touch $@

# From an sdist and with no extra flag, so that this one build also tests how users install.
$(VENV)-cuda/.built: $(VENV)-cuda/.torch $(VENV)/.tools pyproject.toml $(SOURCES) $(shell find python -name '*.py')
	rm -rf $(BUILD)/sdist
	$(BIN)/python -m build --quiet --sdist --no-isolation --outdir $(BUILD)/sdist
	$(VENV)-cuda/bin/pip uninstall --quiet --yes anyshard
	. $(VENV)-cuda/bin/activate && CMAKE_ARGS="-DANYSHARD_CUDA=ON $(CMAKE_ARGS)" \
		$(INSTALL) "$$(echo $(BUILD)/sdist/*.tar.gz)[test]" '$(OLD_TRANSFORMERS)'
	$(VENV)-cuda/bin/pip freeze | grep -x '$(CUDA_TORCH)'
	$(VENV)-cuda/bin/python -m anyshard info | grep 'CUDA kernels  *built'
	touch $@

# DeepSpeed and llama.cpp are built from source, and are left out where that fails.
$(VENV)/.peers: pyproject.toml | $(VENV)/.built
	ANYSHARD_BUILD_DIR=$(BUILD)/main $(BIN)/$(INSTALL) --no-build-isolation --editable '.[bench]'
	-DS_ACCELERATOR=cpu $(BIN)/$(INSTALL) deepspeed
	-$(BIN)/$(INSTALL) --no-binary llama-cpp-python llama-cpp-python
	touch $@

$(BUILD)/googletest:
	tools/fetch_googletest.sh $@
