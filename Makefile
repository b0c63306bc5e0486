# Needs g++ 12 or later, make and Python 3.11 or later. Everything else goes into .venv and build.
PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
JOBS := $(shell nproc)
export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

INSTALL = $(BIN)/pip install --quiet --no-build-isolation --config-settings=build-dir=build
CXX_FILES = $(shell find include src tests/cpp examples/cpp -name '*.cpp' -o -name '*.h')

.PHONY: build build-tests demo chat-demo test lint format bench costs estimates clean
.PHONY: ops random-programs sanitize fuzz two-hosts kill-saves installs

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

estimates: build
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/automatic.py

# The long forms of checks that `make test` runs a slice of.
ops: build
	$(BIN)/python tests/python/op_sweep.py

random-programs: build
	$(BIN)/python tests/python/random_programs.py

kill-saves: build
	PLAIT_TEST_KILLS=100 $(BIN)/pytest tests/python/test_checkpoints.py -k being_killed

two-hosts: build
	tests/python/two_hosts.sh

# Installs the last commit from a wheel and from git, in new environments, and trains with each.
installs:
	PYTHON=$(PYTHON) tests/python/installs.sh

sanitize: build
	tests/cpp/get_googletest.sh
	tests/cpp/sanitize.sh

# Needs clang with libFuzzer (on Debian: clang and libclang-rt-dev).
FUZZ_SECONDS ?= 60
fuzz:
	mkdir -p build/fuzz
	clang++ -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Isrc -o build/fuzzer \
	  tests/cpp/fuzz/hlo_parser.cpp src/sharding/hlo_parser.cpp src/sharding/axis.cpp
	build/fuzzer build/fuzz -dict=tests/cpp/fuzz/hlo_parser.dict -timeout=2 -max_total_time=$(FUZZ_SECONDS)

clean:
	rm -rf build
