# Every target sets up what it needs. `make VENV=...` shares one environment between checkouts.
VENV ?= .venv
PYTHON := $(VENV)/bin/python
TORCH_INDEX ?=
export PYTHONPATH := $(CURDIR)

.PHONY: build demo test test-arm test-board test-install bench lint format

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

# Installs the last commit in each way, outside the checkout.
test-install: build
	TORCH_INDEX=$(TORCH_INDEX) $(PYTHON) -m pytest -q tests/check_install.py

# For example: make bench BENCH="linear --quick --scheme w4a8"
bench: build
	$(PYTHON) -m torch_rknn bench --chart build/bench.svg $(BENCH)

# The Debian packages that a target needs, each named by a file of its own. If apt fails, the target goes on:
# a test then names the missing program, and a benchmark skips the part that needs it.
CROSS := $(if $(filter aarch64,$(shell uname -m)),,/usr/bin/aarch64-linux-gnu-g++)
test-arm test-install: $(CROSS) $(if $(CROSS),/usr/bin/qemu-aarch64)
bench: $(CROSS) /usr/bin/llvm-mca-19 /usr/bin/cmake
/usr/bin/aarch64-linux-gnu-g++: PACKAGE = g++-aarch64-linux-gnu
/usr/bin/qemu-aarch64: PACKAGE = qemu-user
/usr/bin/llvm-mca-19: PACKAGE = llvm-19
/usr/bin/cmake: PACKAGE = cmake
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq
/usr/bin/%:
	-$(APT) update && $(APT) install --no-install-recommends $(PACKAGE)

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
