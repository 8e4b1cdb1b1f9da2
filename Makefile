MODEL ?=
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
export PATH := $(CURDIR)/build/tools/bin:$(PATH)
# Many images set this, and each of the hundreds of processes that the tests start would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
KERNEL_SOURCES := $(shell find backends/csrc -type f)
# The GPU targets also run from a bare source tree, on whatever Python has torch.
GPU_PYTHON := $(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON))

.PHONY: install dev serve test test-slow test-all test-containers lint format proto sanitize fuzz soak bench bench-features bench-speculation bench-vision bench-quantisation bench-accuracy compile-gpu check-gpu bench-gpu

install: .venv/.installed
dev: .venv/.dev

.venv/.installed: pyproject.toml constraints.txt $(KERNEL_SOURCES)
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || { \
	  echo "Lightshard's kernels need a C++ compiler. Install one: 'apt install g++' or 'dnf install gcc-c++'." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one with PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	@echo "Installing torch and the other dependencies, and compiling the kernels. The first time takes a few minutes."
	$(PIP) --editable '.[otlp,transformers,vision]'
	touch $@

# The client caps huggingface_hub at a release older than users get, and works without the cap.
.venv/.dev: .venv/.installed
	$(PIP) --group dev
	$(PIP) --no-deps text-generation
	touch $@

serve: install
	exec $(BIN)/text-generation-launcher --model-id "$(or $(MODEL),HuggingFaceTB/SmolLM2-360M-Instruct)" --hostname 127.0.0.1 $(ARGS)

test: dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: dev
	$(PYTEST) -m 'slow and not exhaustive' $(ARGS)

test-all: dev
	$(PYTEST) $(ARGS)

test-containers: dev
	$(BIN)/pytest tests/containers $(ARGS)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.cpp' '*.h' | xargs -0 $(BIN)/clang-format --dry-run --Werror

format: dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/python -m tgi_backends.options.manual docs/flags.md
	git ls-files -z '*.cpp' '*.h' | xargs -0 $(BIN)/clang-format -i

# Stubs load only on a runtime as new as their generator, so this is the oldest that pyproject.toml allows.
proto:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.74.0
	build/protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto --grpc_python_out=proto \
	  proto/tgi_proto/v*/generate.proto

sanitize: dev
	$(BIN)/python -m tests.sanitizers $(ARGS)

fuzz: dev
	$(BIN)/python -m tests.fuzz $(ARGS)

soak: dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: dev
	$(BIN)/python -m benchmarks.serving $(if $(MODEL),--model "$(MODEL)") $(ARGS)
	$(BIN)/python -m benchmarks.memory

bench-features: dev
	$(BIN)/python -m benchmarks.features $(if $(MODEL),--model "$(MODEL)") $(ARGS)

bench-speculation: dev
	$(BIN)/python -m benchmarks.speculation $(if $(MODEL),--model "$(MODEL)") $(ARGS)

bench-vision: dev
	$(BIN)/python -m benchmarks.vision $(if $(MODEL),--model "$(MODEL)") $(ARGS)

bench-quantisation: dev
	$(BIN)/python -m benchmarks.quantisation $(if $(MODEL),--model "$(MODEL)") $(ARGS)

bench-accuracy: dev
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

compile-gpu: install
	$(BIN)/python -m benchmarks.gpu.compile $(ARGS)

check-gpu:
	$(GPU_PYTHON) -m tests.gpu.check $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu.bench $(ARGS)
