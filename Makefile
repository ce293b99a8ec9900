# Every target sets up what it needs: tools and the package in $(VENV), compiler output in $(BUILD).
#
#   make run         train a model with GRPO; ARGS go to `shoal grpo`
#   make test        the C++ tests under ASan and UBSan, then the Python ones; ARGS go to pytest, which runs
#                    TEST_JOBS files at once
#   make test-slow   learning runs and builds from scratch; ARGS go to pytest
#   make test-restricted   the Python tests as an ordinary user, with process_vm_readv denied
#   make test-frameworks   the adapters against heavy frameworks, each in an environment of its own
#   make test-kubernetes   the Kubernetes engine on a real control plane; needs root and micromamba
#   make lint        ruff, mypy, import-linter, clang-format and clang-tidy
#   make sanitize    the C++ tests under ASan and UBSan, then under TSan
#   make develop     only sets up $(VENV), with all that the tests and lint need
#   make fuzz        each parser for FUZZ_SECONDS under libFuzzer, which needs clang 16 or later; then hypothesis
#   make chaos       seeded faults under checked traffic; ARGS go to it. make soak: ten million calls, and more
#   make chaos-serving   overlapping faults over pools and queues; ARGS go to it
#   make chaos-grpo  half an hour of asynchronous training under kills, and then an audit; ARGS go to it
#   make bench       Shoal beside Ray and Monarch; ARGS go to the benchmarks. Also bench-weights, -starts, -growth
#   make bench-hosts calls and pushes between test hosts; needs root
#   make bench-scale a driver with up to 1,280 simulated hosts, beside real test hosts; needs root
#   make bench-serving   pools and queues beside Ray's and TransferQueue; between hosts it needs root
#   make bench-rollouts  asynchronous RL on simulated engines, and a turn's CPU time beside Ray's
#   make bench-verl  the same verl workers on Shoal and on Ray
#   make bench-vllm  a sharded trainer's push into a real vLLM, between test hosts; needs root
#   make bench-frameworks   weight syncs in whole jobs, beside the frameworks' own back ends; needs root
#   make bench-watch what `shoal watch` adds to a Ray call
#   make bench-dashboard   what an open page costs; make bench-large-runs, the doctor, status and the page at 10,240 ranks
#   make bench-grpo  `shoal grpo` beside TRL; make bench-offline, `shoal offline` beside d3rlpy and RLlib
#
# These use the packages that $(PYTHON) already has, its torch above all, and need no network. See docs/gpus.md.
#
#   make test-gpu    calls, pushes and recipes on a GPU; ARGS go to pytest. make bench-gpu: their benchmark
#   make gpu-wheels  beforehand, with a network: small packages that the GPU's machine may lack

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
CLANG ?= $(shell command -v clang++-19 || echo clang++)
TEST_JOBS ?= 4
FUZZ_SECONDS ?= 60
FUZZ_EXAMPLES ?= 2000
DEVICE = cuda
GPU_SECONDS ?= 540
RESULTS ?= $(BUILD)/gpu
WHEELS ?= $(BUILD)/wheels

BIN := $(abspath $(VENV))/bin
STAMPS := $(VENV)/stamps
OWN_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# pip compiles nothing, so that only the modules in use are compiled, once, by their first import.
unexport PYTHONDONTWRITEBYTECODE

PIP := $(BIN)/python -m pip install --disable-pip-version-check --no-compile --constraint requirements/constraints.txt
# An isolated build gets new paths each time, and so would compile everything again.
PIP_BUILD := $(PIP) --no-build-isolation --config-settings build-dir=$(abspath $(BUILD))/package
CONFIGURE := $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DSHOAL_TESTS=ON

# Many tests mostly wait. A file's tests share fixtures, and tests/pacing.py puts the long files first.
PYTEST_FILES_AT_ONCE = $(BIN)/pytest --numprocesses $(TEST_JOBS) --dist loadfile --no-loadscope-reorder --durations 20

PACKAGE_SOURCES = CMakeLists.txt pyproject.toml $(sort $(shell find src python -type f -not -name '*.pyc'))
CPP_FILES = $(sort $(shell find src tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cc'))

.PHONY: run test test-cpp test-python test-slow test-frameworks test-kubernetes test-gpu bench bench-weights bench-starts bench-hosts bench-gpu
.PHONY: fuzz fuzz-cpp fuzz-python test-restricted bench-dashboard bench-large-runs bench-verl bench-vllm bench-watch bench-grpo bench-offline install develop clean always
.PHONY: gpu-wheels chaos chaos-serving chaos-grpo soak bench-frameworks bench-growth bench-scale bench-serving bench-rollouts lint lint-python lint-format lint-tidy sanitize sanitize-thread sanitized-builds googletest libraries
# The steps share one environment and already use every core. Only the core's build and the downloads overlap well.
ifneq ($(MAKECMDGOALS),develop)
.NOTPARALLEL:
endif

run: $(STAMPS)/llm
	$(BIN)/shoal grpo $(ARGS)

bench: $(STAMPS)/bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-growth: $(STAMPS)/bench $(STAMPS)/llm
	$(BIN)/python -m benchmarks.growth $(ARGS)

bench-weights: $(STAMPS)/bench $(STAMPS)/llm
	$(BIN)/python -m benchmarks.weights $(ARGS)

bench-starts: $(STAMPS)/bench $(STAMPS)/llm
	$(PIP) --quiet --requirement benchmarks/starts/requirements.txt
	$(BIN)/python -m benchmarks.starts $(ARGS)

bench-hosts: $(STAMPS)/bench $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.hosts $(ARGS)

bench-scale: $(STAMPS)/package $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-serving: $(STAMPS)/bench $(STAMPS)/llm $(STAMPS)/test.txt
	$(PIP) --quiet --requirement benchmarks/serving/requirements.txt
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-rollouts: $(STAMPS)/bench $(STAMPS)/llm
	$(PIP) --quiet --requirement benchmarks/rollouts/requirements.txt
	$(BIN)/python -m benchmarks.rollouts $(ARGS)

bench-verl: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.verl $(ARGS)

bench-vllm: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.vllm $(ARGS)

bench-frameworks: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.frameworks $(ARGS)

bench-watch: $(STAMPS)/bench
	$(BIN)/python -m benchmarks.watch $(ARGS)

bench-dashboard: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.dashboard $(ARGS)

bench-large-runs: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.dashboard.large $(ARGS)

bench-grpo: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.grpo $(ARGS)

bench-offline: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/python -m benchmarks.offline $(ARGS)

install: $(STAMPS)/package

develop: $(STAMPS)/package libraries

libraries: $(STAMPS)/extras
	@$(MAKE) --no-print-directory --jobs 1 $(STAMPS)/test.txt $(STAMPS)/lint.txt

clean:
	rm -rf $(BUILD) $(VENV)

# Tests

test: test-cpp test-python
	@scripts/googletest.sh check || echo "Skipped the C++ tests: they need GoogleTest (libgtest-dev on Debian)."

test-python: $(STAMPS)/llm $(STAMPS)/test.txt
	$(PYTEST_FILES_AT_ONCE) $(ARGS)

test-restricted: $(STAMPS)/llm $(STAMPS)/test.txt
	@[ "$$(id -u)" != 0 ] || { echo "Root passes checks that others fail. Run this as an ordinary user."; exit 1; }
	$(BIN)/python scripts/restricted.py $(PYTEST_FILES_AT_ONCE) $(ARGS)

test-slow: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/pytest -m slow $(ARGS)

test-kubernetes: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/pytest -m slow tests/hosts/on_kubernetes $(ARGS)

chaos-serving: $(STAMPS)/test.txt
	PYTHONPATH=tests:tests/integrations $(BIN)/python -m chaos.serving $(ARGS)

chaos-grpo: $(STAMPS)/llm $(STAMPS)/test.txt
	PYTHONPATH=$(abspath tests):$(abspath tests/rollouts) $(BIN)/python -m chaos.grpo $(ARGS)

chaos: $(STAMPS)/llm $(STAMPS)/test.txt
	PYTHONPATH=tests:tests/integrations $(BIN)/python -m chaos $(ARGS)

soak: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/pytest -m slow -s tests/slow/test_soak.py $(ARGS)

test-frameworks: $(STAMPS)/llm $(STAMPS)/test.txt
	$(BIN)/pytest -m frameworks $(ARGS)

# The sanitizers of g++ 12 cannot start where the kernel randomises addresses widely.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

# $(1) is the build folder's name, $(2) the sanitizers, and $(3) more flags.
# A layer compiles as one unit, so that its headers are read once.
cpp_build = $(CONFIGURE) -B $(BUILD)/$(1) -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
		'-DCMAKE_CXX_FLAGS=-g1 $(3)' -DSHOAL_SANITIZE=$(2) \
	&& $(BIN)/cmake --build $(BUILD)/$(1)
cpp_tests = $(FIXED_ADDRESSES) $(BIN)/ctest --test-dir $(BUILD)/$(1) --parallel $(JOBS) --output-on-failure --no-tests=error
ADDRESS = address,undefined
BUILD_ASAN = $(call cpp_build,asan,$(ADDRESS),-D_GLIBCXX_ASSERTIONS)
BUILD_TSAN = $(call cpp_build,tsan,thread)

test-cpp: $(STAMPS)/build.txt
	@if scripts/googletest.sh install; then $(BUILD_ASAN) && $(call cpp_tests,asan); fi

sanitize: googletest test-cpp sanitize-thread

sanitize-thread: $(STAMPS)/build.txt googletest
	$(BUILD_TSAN) && $(call cpp_tests,tsan)

sanitized-builds: $(STAMPS)/build.txt googletest
	$(BUILD_ASAN)
	$(BUILD_TSAN)

fuzz: fuzz-cpp fuzz-python

FUZZER = $(FIXED_ADDRESSES) $(BUILD)/fuzz/tests/cpp/fuzz/fuzzer

# A corpus grows from run to run. A finding is left beside it, and `fuzzer --TARGET FILE` repeats it.
fuzz-cpp: $(STAMPS)/build.txt googletest
	@command -v $(CLANG) > /dev/null || { echo "This needs clang-19 and libclang-rt-19-dev, or CLANG=..."; exit 1; }
	$(CONFIGURE) -B $(BUILD)/fuzz -DCMAKE_CXX_COMPILER=$(CLANG) -DSHOAL_SANITIZE=address,undefined \
		'-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS'
	$(BIN)/cmake --build $(BUILD)/fuzz --target fuzzer
	set -e; targets=$$($(FUZZER)); for target in $$targets; do \
		$(FUZZER) --$$target $(BUILD)/fuzz/corpus/$$target -artifact_prefix=$(BUILD)/fuzz/corpus/$$target- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=30 -verbosity=0 -print_final_stats=1; \
	done

fuzz-python: $(STAMPS)/llm $(STAMPS)/test.txt
	SHOAL_FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(BIN)/pytest tests/fuzz --timeout 0 $(ARGS)

googletest:
	@scripts/googletest.sh install

# On a GPU. $(VENV) is kept off the path, since its torch is the pinned one.

test-gpu bench-gpu gpu-wheels: PATH := $(OWN_PATH)

test-gpu bench-gpu:
	@$(PYTHON) scripts/gpu.py $(@:-gpu=) --device $(DEVICE) --seconds $(GPU_SECONDS) \
		--build $(BUILD)/gpu --wheels $(WHEELS) --results $(RESULTS) $(ARGS)

gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: --platform any \
		--dest $(WHEELS) --requirement requirements/gpu.txt

# Lint

lint: lint-python lint-format lint-tidy

lint-python: $(STAMPS)/llm $(STAMPS)/test.txt $(STAMPS)/lint.txt
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python scripts/stub.py --check
	$(BIN)/mypy --strict
	$(BIN)/mypy --strict examples
	PYTHONPATH=python $(BIN)/lint-imports --no-cache --no-logo

lint-format: $(STAMPS)/lint.txt
	@echo clang-format
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

lint-tidy: $(STAMPS)/build.txt $(STAMPS)/lint.txt googletest
	$(CONFIGURE) -B $(BUILD)/tidy -DSHOAL_BINDINGS=ON -DPython_EXECUTABLE=$(BIN)/python \
		-DSHOAL_SIMULATION=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	@echo clang-tidy
	@$(BIN)/python scripts/tidy.py $(BUILD)/tidy $(JOBS) $(filter %.cpp,$(CPP_FILES))
	$(BIN)/clang-tidy --quiet $(filter %.cc,$(CPP_FILES)) -- -std=c++20

# The environment. A stamp records that a step is done.

$(STAMPS)/venv:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --quiet 'pip>=23.1'
	@mkdir -p $(STAMPS) && touch $@

$(STAMPS)/%.txt: requirements/%.txt requirements/constraints.txt $(STAMPS)/venv
	$(PIP) --quiet --requirement $<
	@touch $@

# Checksums rather than times, so that a deleted file also counts as a change.
$(STAMPS)/sources: always $(STAMPS)/venv
	@sums=$$(cksum $(PACKAGE_SOURCES)); echo "$$sums" | cmp -s - $@ || echo "$$sums" > $@

$(STAMPS)/package: $(STAMPS)/sources $(STAMPS)/build.txt
	$(PIP_BUILD) --quiet .
	@touch $@

# The requirements of shoal[llm,offline], which need not wait for the core.
$(STAMPS)/extras: pyproject.toml requirements/constraints.txt $(STAMPS)/build.txt
	$(BIN)/python -c 'import tomllib; extras = tomllib.load(open("$<", "rb"))["project"]["optional-dependencies"]; \
		print(*extras["llm"], *extras["offline"], sep="\n")' > $@.txt
	$(PIP) --quiet --requirement $@.txt
	@touch $@

$(STAMPS)/llm: $(STAMPS)/extras | $(STAMPS)/package
	@touch $@

$(STAMPS)/bench: benchmarks/requirements.txt requirements/constraints.txt | $(STAMPS)/package
	$(PIP) --requirement $<
	@touch $@
