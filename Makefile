VENV ?= .venv
PYTHON ?= $(VENV)/bin/python
# What is missing from $(PYTHON) is installed by this target. Empty: use it as it is.
READY ?= $(VENV)/ready
export PATH := $(abspath $(dir $(PYTHON))):$(PATH)

NATIVE := $(shell find csrc -type f -not -name '*.pyc') $(wildcard mmopt/rules/*.py mmopt/codegen/*.py) \
	mmopt/plan/layout.py CMakeLists.txt setup.py pyproject.toml
CPP := $(shell find csrc tests/shim tests/standin -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PYTEST = $(PYTHON) -m pytest
CHECKED := build/checked
GPU_TESTS := tests/test_standin.py $(wildcard tests/test_gpu*.py)

.PHONY: setup demo test lint format test-python test-checked test-standin test-oldest test-newest \
	test-slow bench gpu-check

setup: $(READY)

$(VENV)/ready: $(NATIVE)
	test -d $(VENV) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --editable '.[dev]' $(PINS)
	touch $@

$(VENV)/ready-for-demo: $(NATIVE)
	test -d $(VENV) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --editable '.[plot]'
	touch $@

# The demo needs none of the test tools, but uses an environment that already has them.
demo: $(or $(wildcard $(READY)),$(READY:%=%-for-demo))
	$(PYTHON) -m mmopt demo

test: lint test-python test-standin test-checked

lint: $(READY)
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CPP)

format: $(READY)
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CPP)

test-python: $(READY)
	$(PYTEST) -n 2

# The GPU tests on a stand-in driver, less the longest: Triton takes seconds to compile each rule.
QUICK := not (triton and every) and not (torch-gpu and every_fused)
test-standin: $(READY)
	OMP_NUM_THREADS=1 $(PYTHON) tests/standin -m pytest --targets cuda,triton,torch-gpu \
		$(or $(ARGS),-n 2 -m 'gpu or standin' -k '$(QUICK)' $(GPU_TESTS))

# The CUDA source on the host, the CPU kernels and the scan, all under sanitizers.
test-checked: $(READY)
	cmake -G Ninja -S . -B $(CHECKED) -D MMOPT_CHECKED=ON -D MMOPT_RULES='$(RULES)' \
		-D Python_EXECUTABLE=$$($(PYTHON) -c 'import sys; print(sys.executable)') \
		-D pybind11_DIR=$$($(PYTHON) -m pybind11 --cmakedir) \
		-D CMAKE_LIBRARY_OUTPUT_DIRECTORY=$(abspath $(CHECKED))/out
	cmake --build $(CHECKED)
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(PYTEST) --checked $(CHECKED)/out $(or $(ARGS),-n 2 tests/kernels)

test-oldest:
	$(MAKE) test-python test-standin VENV=.venv-oldest PINS='torch==2.11.0 triton==3.6.0'

# What a fresh install gets, so without the upper limits of the `dev` extra.
test-newest: $(READY)
	uv venv --allow-existing --python $(PYTHON) .venv-newest
	uv pip install --python .venv-newest --upgrade --reinstall-package mmopt --editable '.[test]'
	$(MAKE) test-python test-standin READY= PYTHON=.venv-newest/bin/python

test-slow: $(READY)
	$(PYTEST) -m slow

bench: $(READY)
	$(PYTEST) bench -q $(ARGS)

# For a machine with a GPU, torch, pytest and the build tools, but perhaps no network.
gpu-check:
	$(if $(wildcard $(PYTHON)),$(PYTHON),python3) tests/gpu_check.py $(PARTS) $(OUT:%=--out %)
