PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PARALLEL = OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

.PHONY: demo test test-quick test-slow test-cuda benchmark gpu lint install

demo: $(INSTALLED)
	$(BIN)/lora-dpo demo

test: $(INSTALLED)
	$(PARALLEL) -m "not slow"

# The folders, files and tests in that list, which must stay within 3 minutes on 2 cores.
test-quick: $(INSTALLED)
	$(PARALLEL) -m "not slow and not hub" @tests/quick.txt

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow

# Fails, and does not skip, when there is no usable card. Other test files import data libraries
# that a GPU host may lack.
test-cuda: $(INSTALLED)
	$(BIN)/python -m pytest -m cuda --require-cuda tests/test_models tests/test_lora_utils.py \
		$(addprefix tests/test_dpo/test_,learning.py resume.py caches.py fitting.py) \
		$(addprefix tests/test_dpo/test_,objective_runs.py references.py tuning.py) tests/test_online/test_runs.py

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed

# All that needs a card. It uses no network.
gpu: test-cuda
	$(BIN)/python -m benchmarks.speed --suite cards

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
