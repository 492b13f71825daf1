# Every target sets up what it needs. `make VENV=...` shares one environment between checkouts.
VENV ?= .venv
PYTHON := $(VENV)/bin/python
TORCH_INDEX ?=
export PYTHONPATH := $(CURDIR)

.PHONY: build demo test test-arm test-board bench lint format

$(VENV)/ready:
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch==2.13.0
	$(PYTHON) -m pip install -q "setuptools>=77" ninja
	$(PYTHON) -m pip install -q --no-build-isolation -e ".[transformers,bench,test,lint]"
	touch $@

build: $(VENV)/ready
	library=$$($(PYTHON) csrc/build.py) && install "$$library" torch_rknn/_C.abi3.so

demo: build
	$(PYTHON) examples/swapped_llm.py

test: build
	$(PYTHON) -m pytest -q

test-arm: build
	$(PYTHON) -m pytest -q tests/arm/test_arm.py

# The NPU's tests on real hardware.
test-board: build
	$(PYTHON) -m pytest -q --npu=board

# For example: make bench BENCH="linear --quick --scheme w4a8"
bench: build
	$(PYTHON) -m torch_rknn bench --chart build/bench.svg $(BENCH)

CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/clang-format --dry-run -Werror $(CPP_FILES)
	$(VENV)/bin/mypy

format: $(VENV)/ready
	$(VENV)/bin/ruff format -q .
	$(VENV)/bin/ruff check -q --fix .
	$(VENV)/bin/clang-format -i $(CPP_FILES)
