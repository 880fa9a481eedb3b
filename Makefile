PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test pytest floors lint gpu gpu-paper

demo: $(VENV)/.cli-installed
	$(BIN)/occamnets demo $(ARGS)

# Side by side, since mypy leaves a core idle.
test: $(VENV)/.dev-installed
	$(MAKE) --jobs=2 lint pytest

pytest: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# The tests again, with each package at the lowest version in setup.cfg. Not torch and torchvision,
# which are too large, nor safetensors, of which the tests' transformers needs a newer one.
# Their own dependencies stay new, and call the old code deprecated.
FLOORS = $(shell sed -n '/^ *torch\(vision\)\{0,1\}>=/d; /safetensors/d; s/^  *\([a-z0-9-]*\)>=/\1==/p' setup.cfg)

floors: $(VENV)/.dev-installed
	rm -rf $(VENV)/floors
	$(BIN)/python -m pip install --no-deps --target $(VENV)/floors $(FLOORS)
	PYTHONPATH=$(abspath $(VENV)/floors) $(BIN)/pytest -n 2 -W ignore::DeprecationWarning $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# docs/gpu.md describes these two. They use the Python at hand, so that nothing is downloaded.
AT_HAND = PYTHONPATH=.:$$PYTHONPATH PYTHONUNBUFFERED=1 timeout --foreground 535 $(PYTHON)
OUT ?= benchmarks/results
KIT ?= runs/gpu-kit
REHEARSAL := runs/rehearsal

gpu:
	$(AT_HAND) benchmarks/gpu.py --kit "$(KIT)" \
		$(if $(REHEARSE),--rehearse --work $(REHEARSAL),--out "$(OUT)") $(ARGS)

gpu-paper:
	$(if $(MNIST),,$(error Give the folder of MNIST's four files, as in make gpu-paper MNIST=MNIST/raw))
	$(if $(REHEARSE),,$(PYTHON) -c "import torch; exit(0 if torch.cuda.is_available() else 'No GPU here.')")
	$(AT_HAND) benchmarks/reproduce.py headline --mnist "$(MNIST)" --compile --minutes 8 \
		$(if $(REHEARSE),--scale tiny --work $(REHEARSAL) --results $(REHEARSAL),--scale paper --results "$(OUT)") \
		--only-missing $(ARGS)

$(VENV)/.%-installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
