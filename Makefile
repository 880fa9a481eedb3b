PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu

demo: $(VENV)/.cli-installed
	$(BIN)/occamnets demo $(ARGS)

test: lint
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# In the Python at hand, and not the venv, so that nothing is downloaded.
gpu: OUT ?= benchmarks/results
gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No GPU here.')"
	$(PYTHON) -m pytest tests/test_gpu.py tests/test_devices.py; tests=$$?; \
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py $(OUT) && exit $$tests

$(VENV)/.%-installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
