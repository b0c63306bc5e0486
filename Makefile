# Needs g++ 12 or later, make and Python 3.11 or later. Everything else goes into .venv and build.
PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
JOBS := $(shell nproc)
export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

INSTALL = $(BIN)/pip install --quiet --no-build-isolation --config-settings=build-dir=build
CXX_FILES = $(shell find include src tests/cpp examples/cpp -name '*.cpp' -o -name '*.h')

.PHONY: build build-tests demo chat-demo test lint format bench costs memory loops estimates clean
.PHONY: ops models random-programs random-caps sanitize fuzz two-hosts kill-saves installs
.PHONY: gpu-check gpu-build gpu-test gpu-bench gpu-one-card

$(BIN)/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) 'scikit-build-core>=0.11' 'cmake>=3.25' ninja
	touch $@

build: $(BIN)/.ready
	@echo "Building plait. The first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'

demo: build
	$(BIN)/python examples/write_corpus.py
	$(BIN)/plait train examples/demo.toml

# Fine-tunes SmolLM2-135M-Instruct on chat records, and checks the export in plain transformers.
chat-demo: build
	$(BIN)/python examples/write_chats.py
	$(BIN)/plait train examples/chat.toml
	$(BIN)/python examples/check_chat_export.py

build-tests: build
	tests/cpp/get_googletest.sh
	cmake -S . -B build -DPLAIT_TESTS=ON > /dev/null
	cmake --build build

test: build-tests
	ctest --test-dir build --output-on-failure --no-tests=error
	$(BIN)/pytest

lint: build-tests
	@clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check
	ruff check
	mypy
	@echo $(filter src/%.cpp tests/%.cpp,$(CXX_FILES)) | xargs -n 4 -P $(JOBS) clang-tidy --quiet -p build

format: $(BIN)/.ready
	@clang-format -i $(CXX_FILES)
	ruff check --fix-only --quiet
	ruff format --quiet

bench: $(BIN)/.ready
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py $(ARGS)

costs: build
	$(BIN)/python benchmarks/costs.py

memory: build
	$(BIN)/python benchmarks/memory.py $(ARGS)

loops: build
	$(BIN)/python benchmarks/library_loops.py $(ARGS)

estimates: build
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/automatic.py

# For a machine with a GPU and PyTorch 2.11 or later. These use no network, and install only into build/gpu.
GPU_SITE := build/gpu/site
GPU_PYTHON = PYTHONPATH="$(CURDIR)/$(GPU_SITE)$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONUNBUFFERED=1 $(PYTHON)
GPU_TESTS = $(filter-out %/test_gpu_check.py,$(wildcard tests/python/test_gpu*.py))
if_installed = $(shell $(PYTHON) -c 'import $(1)' 2> /dev/null && echo $(2))

# A failed part does not stop the later ones.
gpu-check: gpu-build
	status=0; for part in gpu-test gpu-bench gpu-one-card; do $(MAKE) $$part || status=1; done; exit $$status

gpu-build:
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps --no-index \
	  --upgrade --target $(GPU_SITE) --config-settings=build-dir=build/gpu .
	touch $(GPU_SITE)/.ready

$(GPU_SITE)/.ready: CMakeLists.txt $(shell find cmake include python src -type f -not -name '*.pyc')
	$(MAKE) gpu-build

gpu-test: $(GPU_SITE)/.ready
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest $(call if_installed,xdist,--numprocesses=14 --dist=worksteal) \
	  $(call if_installed,pytest_timeout,--timeout=180 --timeout-method=thread) $(GPU_TESTS) $(PYTEST_ARGS)

gpu-bench: $(GPU_SITE)/.ready
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

# Skips itself where the card has under 70 GiB, or the host under 100 GiB.
gpu-one-card: $(GPU_SITE)/.ready
	$(GPU_PYTHON) benchmarks/one_card.py

# The long forms of checks that `make test` runs a slice of.
ops: build
	$(BIN)/python tests/python/op_sweep.py

models: build
	$(BIN)/python tests/python/model_sweep.py

random-programs: build
	$(BIN)/python tests/python/random_programs.py

random-caps: build
	$(BIN)/python tests/python/test_memory_random.py $(ARGS)

kill-saves: build
	PLAIT_TEST_KILLS=100 $(BIN)/pytest tests/python/test_checkpoints.py -k being_killed

two-hosts: build
	tests/python/two_hosts.sh

# Installs the last commit from a wheel and from git, in new environments, and trains with each.
installs:
	PYTHON=$(PYTHON) tests/python/installs.sh

sanitize: build
	tests/cpp/get_googletest.sh
	tests/cpp/sanitize.sh $(ARGS)

# Needs clang with libFuzzer (on Debian: clang and libclang-rt-dev).
FUZZ_SECONDS ?= 60
fuzz:
	mkdir -p build/fuzz
	clang++ -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Isrc -o build/fuzzer \
	  tests/cpp/fuzz/hlo_parser.cpp src/sharding/hlo_parser.cpp src/sharding/axis.cpp
	build/fuzzer build/fuzz -dict=tests/cpp/fuzz/hlo_parser.dict -timeout=2 -max_total_time=$(FUZZ_SECONDS)

clean:
	rm -rf build
