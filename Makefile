PYTHON ?= python3
PROFILE ?= quick
BIN := .venv/bin
VENV := .venv/.installed

.PHONY: conform test lint test-install mutate

# Checks the library against its specs. Try FLAGS=--profile=full.
conform: $(VENV)
	$(BIN)/layers-conform $(FLAGS)

# The quick checks on every spec, and all other tests. PROFILE=full runs the whole table of checks.
test: $(VENV)
	CONFORMANCE_PROFILE=$(PROFILE) $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(FLAGS)

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=specs:tools $(BIN)/lint-imports
	$(BIN)/layers-conform sync --check

# Installs a wheel of the last commit, or with FROM=git that commit's URL, and runs it elsewhere.
test-install: $(VENV)
	PYTHON=$(abspath $(BIN))/python tools/test_install.sh $(FROM)

mutate: $(VENV)
	PYTHONPATH=tools $(BIN)/python -m mutation $(FLAGS)

$(VENV): requirements-dev.txt pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check \
		--requirement requirements-dev.txt --editable '.[examples,litert]'
	touch $@
