PYTHON ?= python3
BIN := .venv/bin
LATEST := build/latest
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := pytest --numprocesses 2 --dist worksteal

.PHONY: lab test test-slow test-spawn test-latest lint platforms gallery bytecode chromium

lab: .venv/.lab
	$(BIN)/workbench lab .

test: .venv/.dev .venv/.llamacpp chromium bytecode
	$(BIN)/$(PYTEST) -m "not slow" $(ARGS)

# The tests that `make test` leaves out, such as a notebook's runs with other parameters.
test-slow: .venv/.dev .venv/.llamacpp chromium bytecode
	$(BIN)/$(PYTEST) -m slow $(ARGS)

# The quick tests with workers as on macOS and Windows. TESTS=tests/diagnosis chooses others.
TESTS ?= @tests/quick.txt
test-spawn: .venv/.dev bytecode
	WORKBENCH_START=spawn PYTHONPATH="$(CURDIR)/tests/without_fork" $(BIN)/$(PYTEST) $(TESTS) $(ARGS)

# What `pip install` gives a user today: the wheel, with the newest libraries that it allows.
test-latest: .venv/.dev
	rm -rf build/wheel
	$(BIN)/uv build --quiet --wheel --out-dir build/wheel
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LATEST)
	$(BIN)/uv pip install --quiet --upgrade --python $(LATEST) build/wheel/*.whl \
		hypothesis nncf playwright pytest pytest-xdist seqeval skl2onnx
	$(LATEST)/bin/python -c "import torch; print('torch', torch.__version__)"
	$(LATEST)/bin/$(PYTEST) -o pythonpath="tests scripts" -m latest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/nbstripout --verify notebooks/*.ipynb
	$(BIN)/mypy

# The types and the dependencies on the other systems. Only seqeval, which is pure Python, may lack a wheel.
platforms: .venv/.dev
	for system in win32 darwin; do $(BIN)/mypy --platform $$system --cache-dir .mypy_cache/$$system || exit; done
	for system in aarch64-apple-darwin x86_64-pc-windows-msvc x86_64-manylinux_2_28; do \
		MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet pyproject.toml --extra dev --constraint constraints.txt \
			--python-version 3.11 --python-platform $$system --only-binary :all: --no-binary seqeval >/dev/null || exit; \
	done

gallery: .venv/.lab
	$(BIN)/python scripts/gallery.py gallery notebooks/*.ipynb

# Where PYTHONDONTWRITEBYTECODE is set, each kernel and each fork server would compile the source again.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q src

# For the browser test, which is skipped where there is no Chromium and it cannot be installed.
chromium:
	@command -v chromium >/dev/null || ! command -v apt-get >/dev/null || [ "$$(id -u)" != 0 ] \
		|| (apt-get update -qq && apt-get install -qq --yes chromium) || true

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/.lab: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[audio]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.lab

# llama.cpp compiles for several minutes, so `make lab` leaves it out. Its library for pictures is not needed.
.venv/.llamacpp: pyproject.toml constraints.txt | $(BIN)/python
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" $(INSTALL) '.[llamacpp]'
	touch $@
