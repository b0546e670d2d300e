# Each target sets up what it needs. `make run MODEL=model.gguf ARGS="-c 8k"` serves your own.
PYTHON ?= python3
MODEL ?= hf:HuggingFaceTB/SmolLM2-135M-Instruct
# Most tests wait for processes much of the time, so this is more than two cores would suggest.
JOBS ?= 4
TARGET ?= cpu
BIN := .venv/bin
PYTEST_IN_PARALLEL = $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

# Handed over in the environment, so that the shell never reads a file's name as code.
export MODEL

.PHONY: run build wheels image test test-all test-quick test-gpu test-wheels test-extras test-backends lint bench

run: .venv/installed
	@exec $(BIN)/llamasup run "$$MODEL" $(ARGS)

build: .venv/installed
	@$(BIN)/python scripts/build.py $(ARGS)

wheels: .venv/installed
	@$(BIN)/python scripts/build_wheels.py $(ARGS)

image:
	docker build --target $(TARGET) --tag llamasup:$(TARGET) $(ARGS) .

test: .venv/installed-dev
	$(PYTEST_IN_PARALLEL) $(ARGS)

test-all: test
	$(PYTEST_IN_PARALLEL) tests/tooling $(ARGS)

test-quick: .venv/installed-dev
	$(BIN)/pytest -q tests/unit $(ARGS)

test-gpu: .venv/installed-dev
	$(BIN)/pytest -v tests/gpu $(ARGS)

test-wheels: .venv/installed-dev
	$(BIN)/pytest -v tests/release/test_server_wheel.py $(ARGS)

test-extras: .venv/installed-dev
	$(BIN)/pytest -v tests/release/test_extras.py $(ARGS)

test-backends: .venv/installed-dev
	$(BIN)/pytest -v tests/backends tests/release $(ARGS)

bench: .venv/installed-dev
	@$(BIN)/python scripts/benchmark.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
