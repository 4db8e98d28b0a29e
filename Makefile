PYTHON ?= python3
VENV := .venv
FLOOR := .venv-floor
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

# Packages are compiled as they are imported, which is quicker than all of them at install.
unexport PYTHONDONTWRITEBYTECODE

IN_TWO := --numprocesses 2 --dist loadgroup
PYTEST := $(VENV)/bin/pytest $(IN_TWO)
QUICK := tests/config tests/objectives tests/test_manual.py \
	$(patsubst %,tests/data/test_%.py,augment decoding finding labels layouts order tables) \
	$(patsubst %,tests/model/test_%.py,drop_path patches positions) \
	tests/planning/test_flops.py tests/weights/test_adapting.py

.PHONY: install demo lint style types quick test test-all marked-tests test-recipes test-floor gpu-report

install: $(VENV)/installed

$(VENV)/installed: setup.cfg pyproject.toml
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --editable '.[dev]' $(PINS)
	touch $@

demo: install
	$(VENV)/bin/deepspeed launch/pretrain.py --ds_config ds_configs/zero2.json

lint: style types

style: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports

types: install
	$(VENV)/bin/mypy

quick: install
	$(PYTEST) $(QUICK)

test: MARKS := not slow and not recipes
test-all: MARKS := not recipes

# mypy uses one core, so it runs beside the tests.
test test-all: style
	$(MAKE) --no-print-directory --jobs 2 types marked-tests MARKS='$(MARKS)'

marked-tests: install
	$(PYTEST) -m '$(MARKS)'

test-recipes: install
	$(PYTEST) -m recipes tests/null_gpu tests/cli/test_recipes.py

# The oldest torch that setup.cfg allows, in an environment of its own.
test-floor:
	$(MAKE) install VENV=$(FLOOR) PINS="'torch==2.11.*'"
	PATH=$(abspath $(FLOOR))/bin:$$PATH $(FLOOR)/bin/pytest $(IN_TWO) -m 'not recipes' \
		-k 'slow or null_gpu'

gpu-report: install
	$(VENV)/bin/python -m benchmarks gpu-report $(FLAGS)
