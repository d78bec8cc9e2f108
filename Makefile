PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow test-cuda lint install

demo: $(INSTALLED)
	$(BIN)/lora-dpo demo

test: $(INSTALLED)
	$(BIN)/python -m pytest -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow

# Fails, and does not skip, when there is no usable card. Other test files import data libraries
# that a GPU host may lack.
test-cuda: $(INSTALLED)
	$(BIN)/python -m pytest -m cuda --require-cuda tests/test_models tests/test_dpo/test_learning.py tests/test_dpo/test_resume.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/check_imports.py

install: $(INSTALLED)

# In the default editable mode, any folder named models/ in the working directory would hide ours.
$(INSTALLED): setup.cfg pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]" --config-settings editable_mode=compat
	touch $@
