PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

# Packages are compiled as they are imported, which is quicker than all of them at install.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(VENV)/bin/pytest --numprocesses 2 --dist loadgroup
QUICK := tests/config tests/objectives tests/test_manual.py \
	$(patsubst %,tests/data/test_%.py,augment decoding finding labels layouts order tables) \
	$(patsubst %,tests/model/test_%.py,drop_path patches positions) \
	tests/planning/test_flops.py tests/weights/test_adapting.py

.PHONY: install demo lint quick test test-all gpu-report

install: $(VENV)/installed

$(VENV)/installed: setup.cfg pyproject.toml
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: install
	$(VENV)/bin/deepspeed launch/pretrain.py --ds_config ds_configs/zero2.json

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

quick: install
	$(PYTEST) $(QUICK)

test: lint
	$(PYTEST) -m 'not slow'

test-all: lint
	$(PYTEST)

gpu-report: install
	$(VENV)/bin/python benchmarks/gpu_report.py $(FLAGS)
