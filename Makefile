# `make demo` and `make test` set up $(VENV) by themselves.
PYTHON ?= python3
VENV ?= .venv
# Which torch a new $(VENV) gets, as a pip requirement.
TORCH ?= torch

BIN := $(VENV)/bin
CXX_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp')
SOURCES := pyproject.toml CMakeLists.txt Cargo.toml Cargo.lock \
	$(shell find csrc python rust -type f -not -path '*/__pycache__/*')

.PHONY: demo test test-rust test-python test-gpu lint format

demo: $(VENV)/.installed
	$(BIN)/rankgroups demo --engine native

test: test-rust test-python

test-rust:
	cargo test --locked

test-python: $(VENV)/.installed
	$(BIN)/pytest

# The NCCL tests on real GPUs; one is enough.
test-gpu: $(VENV)/.installed
	RANKGROUPS_TEST_GPU=1 $(BIN)/pytest tests/test_nccl.py

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python scripts/compile_strictly.py

format: $(VENV)/.installed
	$(BIN)/ruff check --fix --select I
	$(BIN)/ruff format
	cargo fmt --all
	$(BIN)/clang-format -i $(CXX_SOURCES)

# torch goes in first, so that installing rankgroups compiles the C++ against it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' numpy
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(SOURCES)
	$(BIN)/pip install --quiet '.[test,lint]'
	touch $@
