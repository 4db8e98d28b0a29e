PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: install demo lint test gpu-report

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

test: lint
	$(VENV)/bin/pytest --numprocesses 2 --dist loadgroup

gpu-report: install
	$(VENV)/bin/python benchmarks/gpu_report.py $(FLAGS)
