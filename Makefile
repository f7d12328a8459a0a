PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?= --bits 4
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
NATIVE := CMakeLists.txt $(wildcard kernels/csrc/*)

.PHONY: serve test lint install lock clean

serve: install
	$(BIN)/nybble serve $(MODEL) $(ARGS)

# Threads that spin while they wait would take the core of the other test process.
test: .venv/dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

# What the image installs. It needs uv. Versions stay as they are, unless LOCK_ARGS is --upgrade.
LOCK := uv pip compile --quiet --generate-hashes --no-annotate --custom-compile-command 'make lock' \
  --python-version 3.11 --python-platform x86_64-manylinux_2_36 $(LOCK_ARGS)
lock:
	echo 'torch==2.13.0' | $(LOCK) pyproject.toml - --extra otel --output-file deploy/image/runtime.lock
	$(LOCK) deploy/image/build.in --output-file deploy/image/build.lock

clean:
	rm -rf .venv build dist

# On Linux the default torch brings gigabytes of CUDA. Without a GPU, take a CPU build instead: one that
# pip's own sources offer, or else the one from PyTorch's index. It goes in first, so that nybble's own
# install keeps it, along with the Triton that a CUDA build pins.
.venv/torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nybble needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then $(PIP) 'torch>=2.11'; \
	else echo "No GPU found: installing the CPU build of torch."; \
	  $(PIP) --quiet 'torch==2.13.0+cpu' 2>/dev/null || $(PIP) 'torch>=2.11' --index-url https://download.pytorch.org/whl/cpu; fi
	@touch $@

.venv/installed: .venv/torch pyproject.toml $(NATIVE)
	$(PIP) --editable .
	@touch $@

.venv/dev: .venv/torch pyproject.toml $(NATIVE)
	$(PIP) --editable '.[dev]'
	@touch .venv/installed $@
