# `make demo` and `make test` set up $(VENV) by themselves.
PYTHON ?= python3
VENV ?= .venv
# Which torch a new $(VENV) gets, as a pip requirement.
TORCH ?= torch
# How many Python tests run at once. Five keep two cores busy.
JOBS ?= 5
TORCH_VERSIONS ?= 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0

# torch's older NCCL class is tested here, and the newer one in $(VENV).
OLDEST := VENV=.venv-oldest TORCH=torch==2.9.1
# The last NCCL that links the CUDA runtime dynamically, so that a stand-in can replace it.
NCCL_PACKAGE := nccl=2.14.3.1=h0800d71_0
NCCL_LIBRARY := build/nccl/lib/libnccl.so.2
# A Rust with the source of its standard library, which `make test-tsan` compiles.
RUST_PACKAGES := rust=1.95.0 rust-src=1.95.0 rust-std-x86_64-unknown-linux-gnu=1.95.0
RUST_WITH_SOURCE := build/rust/bin/cargo
ARM_RUST_PACKAGES := rust=1.94.0 $(patsubst %,rust-std-%-unknown-linux-gnu=1.94.0,x86_64 aarch64)

CONDA_ARCH := $(subst x86_64,64,$(shell uname -m))
# What the wheel's C++ is built with, and the libstdc++ of manylinux_2_28.
TOOLCHAIN_PACKAGES := gxx_impl_linux-$(CONDA_ARCH)=13 sysroot_linux-$(CONDA_ARCH)=2.28
OLD_LIBRARY_PACKAGE := libstdcxx-ng=7

BIN := $(VENV)/bin
PIP_FLAGS := $(if $(CI),--quiet)
CXX_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp')
NATIVE_SOURCES := pyproject.toml CMakeLists.txt Cargo.toml Cargo.lock python/rankgroups.pth \
	python/_rankgroups_hook.py python/rankgroups/_build/recipe.py \
	$(shell find csrc rust -type f -not -path '*/tests/*')
SOURCES := $(NATIVE_SOURCES) $(shell find python -type f -not -path '*/__pycache__/*')
# `make check` replaces this with an editable install, in which only native code is rebuilt.
INSTALLED := $(VENV)/.installed

.PHONY: torch modules demo check quick-tests test test-rust test-python test-torch test-gpu test-nccl test-rocm test-placement nccl-tests \
	rocm-build test-torches test-installs test-megatron test-sglang traces \
	test-frameworks test-frameworks-recovery test-conformance test-asan test-tsan offline-bundle test-bundle soak soak-recovery lint format \
	dist portable-dist test-arm docs benchmarks test-slurm lint-workflows

demo: $(INSTALLED)
	$(BIN)/rankgroups demo --engine native

check:
	$(MAKE) --jobs 2 --output-sync lint test-rust quick-tests INSTALLED=$(VENV)/.editable

quick-tests: $(INSTALLED)
	$(BIN)/pytest --quiet tests/unit tests/ranks/test_entry_points.py

test: test-rust test-python

test-rust:
	cargo test --locked

test-python: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal

# Only the tests that depend on torch's version.
test-torch: $(INSTALLED)
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal -m "not any_torch"

# The NCCL tests on real GPUs; one is enough.
test-gpu: $(INSTALLED)
	RANKGROUPS_TEST_GPU=1 $(BIN)/pytest tests/ranks/test_between_jobs.py \
		$(addprefix tests/nccl/test_,nccl.py nccl_routing.py nccl_lazy.py nccl_sharing.py nccl_advice.py \
		nccl_suspension.py)

# The NCCL tests with NCCL's own library connecting the ranks, under both of torch's classes.
test-nccl: nccl-tests
	$(MAKE) nccl-tests $(OLDEST)

nccl-tests: $(NCCL_LIBRARY) $(INSTALLED)
	RANKGROUPS_TEST_NCCL=$(abspath $(NCCL_LIBRARY)) $(BIN)/pytest --numprocesses $(JOBS) -m nccl \
		--ignore tests/tools/test_bench_store.py
	RANKGROUPS_TEST_NCCL=$(abspath $(NCCL_LIBRARY)) $(BIN)/python scripts/benchmarks/communicators.py

# Installs the packages $(2) into the folder $(1).
define from_conda_forge
@command -v micromamba >/dev/null || { \
	echo "$(1) comes from conda-forge through micromamba, which is not on PATH."; \
	echo "Install it: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"; \
	exit 1; } >&2
micromamba create --yes --quiet --prefix $(abspath $(1)) \
	--override-channels --channel conda-forge $(2)
endef

$(NCCL_LIBRARY):
	$(call from_conda_forge,build/nccl,--no-deps $(NCCL_PACKAGE))

$(RUST_WITH_SOURCE):
	$(call from_conda_forge,build/rust,--no-deps $(RUST_PACKAGES))

build/toolchain:
	$(call from_conda_forge,$@,$(TOOLCHAIN_PACKAGES))

build/old-libstdcxx:
	$(call from_conda_forge,$@,--no-deps $(OLD_LIBRARY_PACKAGE))

# Compiles the NCCL module as on ROCm, for both of torch's classes.
test-rocm: rocm-build
	$(MAKE) rocm-build $(OLDEST)

rocm-build: $(INSTALLED)
	$(BIN)/python scripts/compile_for_rocm.py

# Every combination of launcher, device and entry point; `make test` has every pair.
test-placement: $(INSTALLED)
	RANKGROUPS_TEST_PLACEMENTS=all $(BIN)/pytest --numprocesses $(JOBS) tests/nccl/test_placement.py

# `test-torch` on every minor release of torch, each in a new environment.
test-torches:
	@for version in $(TORCH_VERSIONS); do \
		$(MAKE) test-torch VENV=.venv-$$version TORCH=torch==$$version || failed="$$failed $$version"; \
	done; test -z "$$failed" || { echo "failed on torch$$failed"; exit 1; }

# The manual's recipes on a real SLURM in private namespaces. It needs root, and Debian's
# slurm-wlm, munge, mpich, openmpi-bin and iproute2.
test-slurm: $(INSTALLED)
	$(BIN)/pytest tests/slurm

test-installs: $(INSTALLED)
	$(BIN)/pip install --quiet uv
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python scripts/check_installs.py

# Real frameworks with and without routing; FRAMEWORKS='ray vllm' picks some. It needs Python 3.12,
# Open MPI's mpirun, unshare and ip.
FRAMEWORK_VENVS = $(if $(FRAMEWORKS),$(if $(filter vllm %-older,$(FRAMEWORKS)),vllm),vllm)
test-frameworks: $(patsubst %,.venv-%/.routed,frameworks $(FRAMEWORK_VENVS))
	.venv-frameworks/bin/python scripts/frameworks/check.py $(FRAMEWORKS)

# Frameworks inside `restartable`, and the recipe for Ray; FRAMEWORKS='sglang ray' picks some.
test-frameworks-recovery: .venv-frameworks/.routed
	.venv-frameworks/bin/pip install --quiet --upgrade --target .venv-frameworks/sglang --no-deps \
		sglang==1.0.1 sentencepiece torchvision==0.29.2
	.venv-frameworks/bin/pip install --quiet --upgrade --target .venv-frameworks/sglang \
		aiohttp fastapi meteorjson msgspec psutil pybase64 pyzmq requests uvicorn
	.venv-frameworks/bin/python scripts/frameworks/check_recovery.py $(FRAMEWORKS)

# connect_group against SGLang's own function, with only the packages that importing it takes.
test-sglang: $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/sglang --no-deps sglang==1.0.1
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/sglang \
		aiohttp meteorjson msgspec psutil pybase64 pyzmq requests
	PYTHONPATH=$(VENV)/sglang $(BIN)/python scripts/check_sglang.py

test-megatron:
	$(MAKE) test-frameworks FRAMEWORKS='megatron $(addprefix megatron-,nccl nccl-bound fewer fewer-older \
		suspended suspended-nccl)'

# Records the frameworks' calls and collectives anew, into tests/traces.
traces: .venv-frameworks/.routed
	.venv-frameworks/bin/python scripts/frameworks/record_traces.py

.PRECIOUS: .venv-%/.packages
.venv-%/.packages: scripts/frameworks/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --requirement $<
	touch $@

.venv-%/.routed: .venv-%/.packages $(SOURCES)
	$(@D)/bin/pip install --quiet '.[cuda]'
	touch $@

# torch's own distributed tests, on stock groups and on ours.
test-conformance: $(INSTALLED)
	$(BIN)/pip install --quiet expecttest
	$(BIN)/python scripts/check_conformance.py --ranks 4
	$(BIN)/python scripts/check_conformance.py --ranks 6

# libstdc++ is preloaded too, so that the sanitizer can intercept C++ exceptions.
sanitized = RANKGROUPS_CXXFLAGS='-fsanitize=$(1) -g -O1' \
	LD_PRELOAD="$$($(CXX) -print-file-name=$(2)) $$($(CXX) -print-file-name=libstdc++.so)"
ASAN = $(call sanitized,address,libasan.so) ASAN_OPTIONS=detect_leaks=0
# A group joins its finished watcher when it goes, and most tests exit before that.
TSAN = $(call sanitized,thread,libtsan.so) \
	TSAN_OPTIONS='halt_on_error=1 ignore_noninstrumented_modules=1 die_after_fork=0 report_thread_leaks=0'
SHORT_SOAK := scripts/soak.py --count 100 --faults 0.7

test-asan: $(INSTALLED)
	$(ASAN) $(BIN)/pytest --numprocesses $(JOBS) -m "not nccl" \
		$(addprefix tests/faults/test_,failures.py interpreter.py pauses.py replacement.py watch.py) \
		$(addprefix tests/ranks/test_,on_demand.py parity.py new_group.py ordinary.py workers.py \
		suspension.py group_life.py)
	$(ASAN) $(BIN)/python $(SHORT_SOAK)

# The sanitizer sees Rust's locks only if Rust's standard library is instrumented too. Without them
# it reports every C++ object that Rust hands to another thread. GCC 12's runtime has no
# __tsan_memcpy.
TSAN_RUST = PATH="$(abspath $(dir $(RUST_WITH_SOURCE))):$$PATH" RUSTC_BOOTSTRAP=1 \
	CARGO_UNSTABLE_BUILD_STD=std CARGO_BUILD_TARGET=x86_64-unknown-linux-gnu \
	CARGO_TARGET_DIR=$(abspath build/tsan) CARGO_PROFILE_RELEASE_STRIP=false \
	RUSTFLAGS='-Zsanitizer=thread -Zexternal-clangrt -Clinker=cc -Cllvm-args=-tsan-instrument-memintrinsics=0'

test-tsan: $(RUST_WITH_SOURCE)
	$(TSAN_RUST) $(MAKE) .venv-tsan/.installed VENV=.venv-tsan
	$(TSAN) .venv-tsan/bin/pytest --numprocesses $(JOBS) tests/ranks/test_on_demand.py \
		tests/ranks/test_suspension.py tests/ranks/test_group_life.py tests/faults/test_watch.py
	$(TSAN) .venv-tsan/bin/python $(SHORT_SOAK)

# Also a wheel for this Python that holds the C++ for the newest torches. It needs micromamba.
dist: portable-dist build/toolchain build/old-libstdcxx
	PATH="$(abspath .venv-dist/bin):$$PATH" .venv-dist/bin/python scripts/build_wheel.py \
		dist/rankgroups-*-abi3-*.whl build/toolchain build/old-libstdcxx $(WHEEL_FLAGS)

# An sdist, and from it one wheel for every Python and torch. zig links it against an old glibc.
portable-dist: .venv-dist/.tools
	rm -rf build/dist dist/rankgroups-[0-9]*
	PATH="$(abspath .venv-dist/bin):$$PATH" .venv-dist/bin/python -m build --no-isolation \
		--outdir build/dist -C cmake.define.RANKGROUPS_PORTABLE=ON -C wheel.py-api=cp310
	PATH="$(abspath .venv-dist/bin):$$PATH" auditwheel repair --only-plat \
		--plat manylinux_2_28_$$(uname -m) --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

.venv-dist/.tools:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet auditwheel build cmake ninja patchelf scikit-build-core uv wheel \
		'maturin[zig]'
	touch $@

# Cross-builds for aarch64, and runs ranks under qemu. It needs micromamba, and Debian's
# g++-aarch64-linux-gnu and qemu-user-static.
test-arm: portable-dist build/arm/rust build/arm/python
	PATH="$(abspath build/arm/rust/bin):$(abspath .venv-dist/bin):$$PATH" $(PYTHON) \
		scripts/check_arm.py dist/rankgroups-*-abi3-*.whl build/arm/python --torch '$(TORCH)'

build/arm/rust:
	$(call from_conda_forge,$@,--no-deps $(ARM_RUST_PACKAGES))

build/arm/python:
	$(call from_conda_forge,$@,--platform linux-aarch64 python=3.11)

# For a machine that has torch, pytest and a C++ compiler, but no network and no cargo.
offline-bundle:
	$(PYTHON) scripts/offline_bundle/make.py

# The bundle over the stand-in, in an empty network namespace. It needs unshare and ip.
test-bundle: offline-bundle
	$(PYTHON) -m venv --clear build/bundle
	build/bundle/bin/pip install --quiet '$(TORCH)' pytest
	tar -xzf dist/rankgroups-offline.tar.gz -C build/bundle
	cd build/bundle && unshare --map-root-user --net sh -c \
		'ip link set lo up && bin/python rankgroups-offline/run.py --stand-in'

# Runs every measure, stores its result, and writes the figures of the manual and the README.
# MEASURES='calls importing' picks some. It needs what test-nccl and test-frameworks need.
benchmarks: $(INSTALLED) $(NCCL_LIBRARY) .venv-frameworks/.packages
	$(MAKE) modules $(OLDEST)
	$(BIN)/rankgroups build
	$(BIN)/python scripts/benchmarks/run.py $(MEASURES)
	$(BIN)/python scripts/benchmarks/publish.py

soak: $(INSTALLED)
	$(BIN)/python scripts/soak.py
	RANKGROUPS_TEST_PROGRAMS=500 $(BIN)/pytest --numprocesses 3 tests/faults/test_random_programs.py

soak-recovery: $(INSTALLED)
	$(BIN)/python scripts/strike_ranks.py
	$(BIN)/python scripts/watch_under_load.py

lint: $(INSTALLED) $(VENV)/.no-warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

$(VENV)/.no-warnings: $(filter csrc/%,$(CXX_SOURCES)) | $(INSTALLED)
	$(BIN)/python scripts/compile_strictly.py
	touch $@

# The manual as a site with search, in build/site.
docs: .venv-docs/.tools
	rm -rf build/manual
	mkdir -p build/manual
	cp -r README.md CHANGELOG.md LICENSE docs examples build/manual
	.venv-docs/bin/mkdocs build --strict

.venv-docs/.tools:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'mkdocs~=1.6'
	touch $@

# It needs actionlint, from conda-forge or your system.
lint-workflows:
	actionlint

format: $(INSTALLED)
	$(BIN)/ruff check --fix --select I
	$(BIN)/ruff format
	cargo fmt --all
	$(BIN)/clang-format -i $(CXX_SOURCES)

torch: $(VENV)/.torch

modules: $(INSTALLED)
	$(BIN)/rankgroups build

# torch goes in first, so that installing rankgroups compiles the C++ against it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	@echo "Installing $(TORCH), which is a download of a few GB."
	$(BIN)/pip install $(PIP_FLAGS) '$(TORCH)' numpy
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(SOURCES)
	rm -f $(VENV)/.editable
	@echo "Compiling rankgroups' Rust and C++, which takes about three minutes the first time."
	$(BIN)/pip install --quiet '.[test,lint]'
	touch $@

$(VENV)/.editable: $(VENV)/.torch $(NATIVE_SOURCES)
	rm -f $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
