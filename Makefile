PYTHON ?= python3
VENV ?= .venv

# The oldest release of each library that pyproject.toml allows.
VERSIONS ?= $(shell grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' | sort -u)

.PHONY: demo quick test test-versions lint bench gpu

demo: $(VENV)/demo.installed $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),$(VENV)/cuda12.installed)
	$(VENV)/bin/python examples/weather.py

# The tests that find most mistakes in the core, in under two minutes on two cores.
QUICK = graph planner structure private_interfaces trees executables solve effects stored cpu_layouts

quick: $(VENV)/dev.installed
	$(VENV)/bin/pytest -n 2 --dist worksteal $(QUICK:%=tests/test_%.py) tests/test_conformance.py::test_reference $(ARGS)

test: $(VENV)/dev.installed
	$(VENV)/bin/pytest -n 2 --dist worksteal $(ARGS)

# scikit-learn 1.6 cannot import its own estimator checks without the variable.
test-versions:
	$(PYTHON) -m venv --clear $(VENV)-versions
	$(VENV)-versions/bin/python -m pip install --quiet --editable ".[test,emulator]" $(VERSIONS)
	SCIPY_ARRAY_API=1 $(VENV)-versions/bin/pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/dev.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(VENV)/bin/mypy

bench: $(VENV)/dev.installed $(VENV)/peers.installed
	$(VENV)/bin/python benchmarks/run.py $(ARGS)

# It has an environment of its own, since the development one holds no CUDA build of JAX.
gpu:
	$(MAKE) VENV=$(VENV)-gpu $(VENV)-gpu/gpu.installed
	$(VENV)-gpu/bin/python benchmarks/gpu.py $(ARGS)

# Installs the project with one of its extras.
$(VENV)/%.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
