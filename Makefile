# Each target does its own set-up, in .venv/ and out/. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
PREBUILD_FOR ?= $(BIN)/python
ROUNDS ?= 500
HISTORIES ?= 10000
SEED ?= 1

GOLANGCI_LINT_VERSION := v2.12.2
GOLANGCI_LINT ?= out/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint

# go-nvml calls functions that its own header deprecates, and would print pages of warnings.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations
# torch is installed without bytecode. If Python may not keep what it compiles either, every process
# takes two or three times as long to import it.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
TORCH_RELEASE :=
TORCH_REQUIREMENT := $(if $(TORCH_RELEASE),torch==$(TORCH_RELEASE).*,torch>=2.11)
LIBRARY := out/liblccl.so
GPU_PACK := out/lccl-gpu-tests
# Starts a command that runs tests. It finds the redis-server that build/redis.sh unpacks.
# With -trimpath and as PIE, tests and the programs that they build share what was compiled for the library.
TESTING := PATH="$$PATH:$(CURDIR)/out/redis/bin" LCCL_TEST_PYTHON="$(abspath $(BIN))/python" \
	GOFLAGS="$$(go env GOFLAGS) -trimpath -buildmode=pie"

sources = $(shell find . \( -name '.?*' -o -name site-packages -o -path ./out \) -prune -o \
	-type f \( $(1) \) -print)

.DELETE_ON_ERROR:
.PHONY: test-gpu-sim test-gpu-sim-go test-gpu-sim-python gpu-downloads
.PHONY: help demo test test-quick test-go test-python test-programs test-ranks test-torch test-frameworks test-arm64 chaos bench lint lint-go lint-python lint-c \
	check-shim test-gpu test-gpu-pack lib install wheel dev venv editable-files redis libfabric nvidia golangci-lint clean FORCE

define HELP
make demo       train a transformer and generate from one, on lccl and on Gloo, and compare them
make test       run the Go tests and the Python tests (or: test-go, test-python)
make test-quick run the Go tests that need no torch, no GPU double and no other process
make test-gpu-sim
                run only those that check GPU code, on doubles of NVIDIA's libraries
make test-torch TORCH=2.11
                run the Python tests on that release of torch, in an environment of its own
make test-frameworks
                train with Trainer, Lightning, DeepSpeed and others, on lccl and on Gloo, in an
                environment of their own; ONLY=lightning chooses one
make check-shim compile the shim against the headers of every supported release of torch;
                TORCH="2.11 2.14" names fewer
make test-gpu   test every CUDA backend on this machine's GPUs, and time them beside torch's NCCL;
                GPU_ARGS="--budget 540" stops in time, and the next call goes on; --help has more
make test-gpu-pack
                archive those tests for a host that has torch and a compiler, but no Go or network
make test-arm64 run the Go tests of the kernels and the engine for arm64, under qemu-user;
                ARM64_ONLY=kernels leaves out the engine
make chaos      kill, stop, desynchronise and cut off ranks at random, on a simulated network
                and as real processes: HISTORIES=10000, ROUNDS=500, SEED=1
make bench      time lccl beside Open MPI, Intel MPI and MPICH from C, and beside Gloo from Python
make lint       check all code (or: lint-go, lint-python, lint-c)
make dev        install lccl, editable, in $(VENV); run it again after changing Go code
make lib        build $(LIBRARY)
make wheel      build a manylinux wheel in dist/; PREBUILD_FOR=python:python:... names the
                Pythons whose torch gets a prebuilt shim. TORCH="2.11 2.14", or TORCH=all,
                downloads those releases and adds a shim for each
make install    install the C library, its header and a pkg-config file: PREFIX=, DESTDIR=
make clean      remove out/ and dist/

PYTHON= chooses the Python that $(VENV) is made from. If it has a torch that fits, that is used.
endef

help:
	@:$(info $(HELP))

demo: dev
	@$(BIN)/python examples/demo/compare.py

clean:
	rm -rf out dist python/lccl/include python/lccl/lib

# The C library

lib: $(LIBRARY)

$(LIBRARY): go.mod go.sum build/lib.sh \
		$(filter-out %_test.go ./python/%,$(call sources,-name '*.go' -o -name '*.[chs]'))
	build/lib.sh $@

install: $(LIBRARY)
	install -d "$(DESTDIR)$(LIBDIR)/pkgconfig" "$(DESTDIR)$(INCLUDEDIR)"
	install -m 755 $(LIBRARY) "$(DESTDIR)$(LIBDIR)"
	install -m 644 capi/lccl.h "$(DESTDIR)$(INCLUDEDIR)"
	build/pkg-config.sh "$(LIBDIR)" "$(INCLUDEDIR)" >out/lccl.pc
	install -m 644 out/lccl.pc "$(DESTDIR)$(LIBDIR)/pkgconfig"

# The Python package

# An environment is kept until PYTHON is set to another Python than it was made from.
$(VENV)/.created: $(if $(filter file,$(origin PYTHON)),,FORCE)
	@"$(PYTHON)" build/make_venv.py $(VENV) $(TORCH_RELEASE)

$(VENV)/.torch: $(VENV)/.created
	@echo "Looking for $(TORCH_REQUIREMENT). If it has to be downloaded, that takes some minutes."
	$(PIP) install --quiet --no-compile '$(TORCH_REQUIREMENT)' numpy
	@touch $@

# A tool that only the base Python has would have no command in $(BIN).
$(VENV)/.tools: $(VENV)/.torch build/requirements.txt
	$(PIP) install --quiet --no-compile --ignore-installed --requirement build/requirements.txt
	@touch $@

$(VENV)/.lccl: $(VENV)/.tools pyproject.toml capi/lccl.h | editable-files
	$(PIP) install --quiet --no-deps --editable .
	@touch $@

venv: $(VENV)/.tools

editable-files: $(LIBRARY)
	@mkdir -p python/lccl/include python/lccl/lib
	@ln -sf ../../../capi/lccl.h python/lccl/include/lccl.h
	@ln -sf ../../../$(LIBRARY) python/lccl/lib/liblccl.so

dev: $(VENV)/.lccl editable-files
	@$(BIN)/python -c 'import lccl._shim; lccl._shim.load()'

ALL_RELEASES = $(shell PYTHONPATH=python $(BIN)/python -c \
	'from lccl._compiler import RELEASES; print(*("%d.%d" % r for r in RELEASES))')

wheel: venv
	pythons="$(PREBUILD_FOR)"; \
	for release in $(if $(filter all,$(TORCH)),$(ALL_RELEASES),$(TORCH)); do \
		folder=.venv-torch-$$release; pythons="$$pythons:$$folder/bin/python"; \
		$(MAKE) --no-print-directory $$folder/.torch VENV=$$folder TORCH_RELEASE=$$release || exit; \
	done; \
	LCCL_PREBUILD_FOR="$$pythons" $(BIN)/python build/make_wheel.py dist

# Tests

# The make that passes these on has done the set-up.
SIDE_BY_SIDE := --no-print-directory --jobs=3 --output-sync=target --keep-going \
	$(addprefix --old-file=,dev redis libfabric gpu-downloads)
GO_TEST := $(TESTING) go test -timeout=20m -vet=off # `make lint` runs vet
# The race detector makes these several times slower, and has nothing to find in them: the packages
# compute on one goroutine, and the tests work across processes, or repeat others at a larger scale or on other hosts.
SERIAL_PACKAGES := $(addprefix lccl/backends/lccl/internal/,interhost/plan kernels quantize cache)
STRESS_TESTS := TestManyHosts/256|TestNoSignalComesBeforeItsData/mapped|TestConformanceAcrossHosts/(alone|tls)
# Nor in the arithmetic of Go's key exchanges and signatures. Name no package here that shares generic
# code with others, as crypto/tls does: the linker may keep its copy, and that gives false reports.
ARITHMETIC := crypto/ecdh $(addprefix crypto/internal/fips140/,edwards25519/... nistec/... mlkem sha3)
RACE_TEST := GORACE=atexit_sleep_ms=0 $(GO_TEST) -race -buildmode=default -skip='$(STRESS_TESTS)' \
	$(patsubst %,-gcflags=%=-race=false,$(ARITHMETIC))
GO_PACKAGES = $(shell go list ./...)
GPU_PACKAGES = $(shell build/gpu-packages.sh)
CUDA_TESTS := $(wildcard python/tests/test_cuda*.py)
LEFT_OUT :=

test: test-gpu-sim libfabric
	@$(MAKE) $(SIDE_BY_SIDE) test-ranks test-programs test-go LEFT_OUT='$(CUDA_TESTS)' \
		GO_PACKAGES='$(filter-out $(GPU_PACKAGES),$(shell go list ./...))'

# Many of these wait, so more run at once than a small machine has cores.
test-quick:
	@$(TESTING) go test -p=4 -short -vet=off ./backends/lccl \
		$(filter-out $(GPU_PACKAGES) lccl/internal/chaos,$(shell go list ./...))

test-go: $(VENV)/.torch redis libfabric gpu-downloads
	$(RACE_TEST) $(filter-out $(SERIAL_PACKAGES),$(GO_PACKAGES))
	$(GO_TEST) -gcflags=-d=checkptr $(SERIAL_PACKAGES)
	$(GO_TEST) -run='$(STRESS_TESTS)' ./backends/lccl

test-python: dev redis libfabric
	@$(MAKE) $(SIDE_BY_SIDE) test-programs test-ranks

test-gpu-sim: dev redis gpu-downloads
	@$(MAKE) $(SIDE_BY_SIDE) test-gpu-sim-go test-gpu-sim-python

test-gpu-sim-go: gpu-downloads
	$(RACE_TEST) $(GPU_PACKAGES)

test-gpu-sim-python: dev
	$(PYTEST) $(CUDA_TESTS)

# Two halves of about equal length, as neither keeps two cores busy.
PROGRAM_TESTS := $(patsubst %,python/tests/test_%.py,bench doctor examples packaging shim_cache)
PYTEST := $(TESTING) $(BIN)/python -m pytest -p no:cacheprovider

test-programs: dev libfabric
	$(PYTEST) $(PROGRAM_TESTS)

test-ranks: dev redis libfabric
	$(PYTEST) $(addprefix --ignore=,$(PROGRAM_TESTS) $(LEFT_OUT))

test-torch:
	$(if $(TORCH),,$(error name a release of torch, as in: make test-torch TORCH=2.11))
	@$(MAKE) --no-print-directory test-python VENV=.venv-torch-$(TORCH) TORCH_RELEASE=$(TORCH)

FRAMEWORKS_VENV ?= .venv-frameworks

# TorchRec asks for the CUDA build of its kernels, and runs on the CPU build in requirements.txt.
$(FRAMEWORKS_VENV)/.installed: python/tests/frameworks/requirements.txt
	"$(PYTHON)" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $<
	$(@D)/bin/python -m pip install --quiet --no-deps torchrec==1.9.2
	@touch $@

test-frameworks: $(FRAMEWORKS_VENV)/.installed
	$(FRAMEWORKS_VENV)/bin/python -m pip install --quiet --force-reinstall --no-deps .
	$(FRAMEWORKS_VENV)/bin/python -m pytest -p no:cacheprovider python/tests/frameworks $(if $(ONLY),-k "$(ONLY)")

check-shim: $(VENV)/.torch
	PYTHONPATH=python $(BIN)/python build/check_shim.py out/torch-headers $(TORCH)

test-gpu: $(VENV)/.torch
	@$(BIN)/python build/test_gpu.py --probe
	@$(MAKE) --no-print-directory test-gpu-pack
	$(BIN)/python $(GPU_PACK)/test_gpu.py --results=out/gpu-results $(GPU_ARGS)

test-gpu-pack: venv
	rm -rf $(GPU_PACK)
	LCCL_PREBUILD_FOR="$(PREBUILD_FOR)" build/pack-gpu.sh $(BIN)/python $(GPU_PACK)

test-arm64:
	build/test-arm64.sh $(ARM64_ONLY)

chaos:
	go test -count=1 -timeout=0 -run=TestHistories ./backends/lccl/internal/membership/consensus \
		-args -histories=$(HISTORIES) -seed=$(SEED)
	go test -count=1 -timeout=0 -v -run=TestResets ./internal/chaos -args -operations=5000 -seed=$(SEED)
	go test -count=1 -timeout=0 -parallel=4 -v -run=TestChaos ./internal/chaos -args -rounds=$(ROUNDS) -seed=$(SEED)

bench: dev
	PATH="$(abspath $(BIN)):$$PATH" build/bench.sh $(BENCH_ARGS)

redis:
	@build/redis.sh out/redis

libfabric:
	@build/libfabric.sh out/libfabric

# All that the tests of GPU code fetch.
gpu-downloads: nvidia
	go -C examples/gorgonia mod download

nvidia: out/nvidia/.fetched

out/nvidia/.fetched: build/nvidia.sh $(VENV)/.torch
	build/nvidia.sh $(BIN)/python $(@D)
	@touch $@

# Lint

lint: lint-go lint-c lint-python

lint-go: golangci-lint nvidia
	build/lint-go.sh "$(abspath $(GOLANGCI_LINT))"

lint-c: venv
	@echo clang-format
	@$(BIN)/clang-format --dry-run --Werror $(call sources,-name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

lint-python: venv
	$(BIN)/ruff check --quiet
	$(BIN)/ruff format --quiet --diff
	$(BIN)/mypy --strict

golangci-lint: $(GOLANGCI_LINT)

out/golangci-lint-%/golangci-lint:
	build/golangci-lint.sh $* $(@D)
