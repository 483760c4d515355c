PYTHON ?= python3
# The release that the tests run on. Any from 2.11 to 2.14 works: make test TORCH=torch==2.14.1
TORCH ?= torch==2.13.0
# The Triton that this torch brings on a GPU. Its CPU build names none, and would get the newest.
TRITON_VERSION := $(if $(findstring ==2.11,$(TORCH)),3.6,$(if $(findstring ==2.14,$(TORCH)),3.8,3.7))
TRITON ?= triton==$(TRITON_VERSION).*; sys_platform == 'linux'
BIN := .venv/bin

.PHONY: demo docs test test-slow test-tutorials test-browser test-wheel lint gpu-check

demo: .venv/installed
	$(BIN)/llmdiff demo

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow and not browser"

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

test-tutorials: .venv/installed-dev
	$(BIN)/pytest tests/test_tutorials.py

# Needs Chromium on the PATH, or its path in CHROMIUM.
test-browser: .venv/installed-dev
	$(BIN)/pytest -m browser tests/products

test-wheel: .venv/installed-dev
	$(BIN)/pytest tests/test_installed.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Always from scratch, since Sphinx does not check the links of an unchanged page again.
docs: .venv/installed-dev
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs
	@echo "The manual starts at build/docs/docs/index.html"

gpu-check: .venv/installed-dev
	$(BIN)/python tools/gpu_check.py $(PARTS)

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

# The reference Earthformer is the tests' oracle. Its model files need only torch and einops.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet "$(TORCH)" "$(TRITON)" --editable ".[docs,test,lint,pysteps]"
	$(BIN)/pip install --quiet --no-deps earthformer==0.2.1
	touch $@
