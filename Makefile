PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet --constraint constraints.txt

.PHONY: demo setup test check test-engines test-deploy test-install test-stacks bench generate gpu-kit

demo: .venv/.all
	$(BIN)/vigor train configs/quickstart.toml

setup: .venv/.dev

test: .venv/.dev
	tests/support/find_redis.sh
	tests/support/find_chromium.sh
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-engines: .venv/.dev
	tests/real_engines/run.sh

test-deploy: test-install
	tests/deploy/run.sh

test-install: .venv/.dev
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile tests/packaging

test-stacks: .venv/.dev
	tests/stacks/run.sh

bench: .venv/.dev
	$(BIN)/python -m benchmarks

# Gathers the wheels that `python -m tools.gpu_check --kit .cache/gpu-kit` needs with no network.
GPU_PYTHON_VERSION ?= 3.12
gpu-kit: .venv/.dev
	$(BIN)/python -m tools.gpu_check.kit .cache/gpu-kit --python-version $(GPU_PYTHON_VERSION)

# Rewrites the files that are generated from the types: OpenAPI and the configuration page.
generate: .venv/.dev
	$(BIN)/python -m tools.generate

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# A stamp for each extra, so that the demo does not wait for the test tools.
.venv/.all .venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PIP) --editable '.[$(@:.venv/.%=%)]'
	touch $@
