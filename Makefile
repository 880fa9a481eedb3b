PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test pytest floors lint docs gpu gpu-paper msgspec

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
	$(BIN)/mkdocs build

# Writes site/index.html. It is strict, so a broken link fails it.
docs: $(VENV)/.docs-installed
	$(BIN)/mkdocs build

# docs/serving.md describes these two. They use the Python at hand, so that nothing is downloaded.
KIT ?= runs/gpu-kit
MSGSPEC := runs/msgspec
AT_HAND = PYTHONPATH=.:$(MSGSPEC):$$PYTHONPATH PYTHONUNBUFFERED=1 timeout --foreground 535 $(PYTHON)
# All that they need to go on is kept here. A rehearsal has its own part, so that it counts for nothing.
OUT ?= $(if $(REHEARSE),runs,benchmarks/results)
KEPT = $(OUT)$(if $(REHEARSE),/rehearsal)

gpu: msgspec
	$(AT_HAND) benchmarks/gpu.py --kit "$(KIT)" --out "$(KEPT)" $(if $(REHEARSE),--rehearse) $(ARGS)

gpu-paper: msgspec
	$(if $(MNIST),,$(error Give the folder of MNIST's four files, as in make gpu-paper MNIST=MNIST/raw))
	$(if $(REHEARSE),,$(PYTHON) -c "import torch; exit(0 if torch.cuda.is_available() else 'No GPU here.')")
	$(AT_HAND) benchmarks/reproduce.py headline --mnist "$(MNIST)" --compile --minutes 8 \
		--scale $(if $(REHEARSE),tiny,paper) --results "$(KEPT)" --work "$(KEPT)/work" --only-missing $(ARGS)

# The one requirement that a stock PyTorch image lacks. If need be, it is unpacked from the kit.
PYTHON_TAG = $(shell $(PYTHON) -c "import sys; print('cp%d%d' % sys.version_info[:2])")

msgspec:
	@rm -rf $(MSGSPEC)
	@$(PYTHON) -c "import msgspec" 2>/dev/null \
		|| $(PYTHON) -m zipfile -e "$(KIT)"/wheels/msgspec-*-$(PYTHON_TAG)-*.whl $(MSGSPEC) 2>/dev/null \
		|| { echo "$(PYTHON) lacks msgspec, and $(KIT)/wheels has none for it. Make the kit with benchmarks/gpu_kit.py." >&2; exit 1; }

$(VENV)/.%-installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
