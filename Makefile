PYTHON ?= python3
PROFILE ?= quick
BACKENDS ?= torch jax
BIN := .venv/bin
VENV := .venv/.installed
FRAMEWORKS := .venv/.frameworks
HUB := build/hub/.installed
# Compiling every file of the frameworks would take minutes, and few are ever imported.
INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
# Tests start many processes, and each would compile the project's source again.
unexport PYTHONDONTWRITEBYTECODE
PINNED := --constraint requirements-dev.txt
# An empty network namespace.
OFFLINE := unshare --map-root-user --net
OLDEST := $(shell sed -nE 's/ *"(tensorflow|keras|griffe|hypothesis)>=([0-9.]+),.*/\1==\2/p' pyproject.toml)

.PHONY: conform test test-backends frameworks evidence findings lint docs record bench bench-backends
.PHONY: figures mutate test-install test-oldest test-ray check-tpu check-gpu

# Checks the library against its specs. Try FLAGS=--profile=full.
conform: $(VENV)
	$(BIN)/layers-conform $(FLAGS)

# PROFILE=ci adds the slow tests, and PROFILE=full also the full profile on every spec.
# Those on PyTorch and JAX skip until `make frameworks`.
test: $(VENV)
	CONFORMANCE_PROFILE=$(PROFILE) $(BIN)/pytest --numprocesses=auto --maxprocesses=4 \
		--dist=worksteal $(if $(filter ci full,$(PROFILE)),,-m "not slow") $(FLAGS)

# The library on Keras's other backends, with TensorFlow hidden.
test-backends: $(FRAMEWORKS)
	for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend CONFORMANCE_PROFILE=$(PROFILE) $(BIN)/pytest tests/backends tests/transformer \
			--numprocesses=auto --maxprocesses=4 --dist=worksteal \
			$(if $(filter ci,$(PROFILE)),-m "not slow") $(FLAGS) || exit 1; \
	done

frameworks: $(FRAMEWORKS)

# Measures the judge, beside allclose and gradcheck, on kernels written without sight of it.
evidence: $(FRAMEWORKS)
	PYTHONPATH=tools $(BIN)/python -m evidence $(FLAGS)

# Reruns every command and snippet of docs/findings.md.
findings: $(FRAMEWORKS) $(HUB)
	$(BIN)/pytest tests/docs/findings.py $(FLAGS)

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=specs:tools $(BIN)/lint-imports
	$(BIN)/layers-conform sync --check
	PYTHONPATH=tools $(BIN)/python -m benchmarks.figures --check

docs: $(VENV)
	rm -rf build/site
	PYTHONPATH=tools $(BIN)/python -m manual

# Stores new layers, signatures and flags, which later releases are then held to.
record: $(VENV)
	$(BIN)/python tests/compatibility/record.py

bench: $(VENV)
	PYTHONPATH=tools:$$PYTHONPATH $(BIN)/python -m benchmarks.overview $(FLAGS)

bench-backends: BACKENDS = tensorflow torch jax
bench-backends: $(FRAMEWORKS)
	for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend PYTHONPATH=tools $(BIN)/python -m benchmarks.backends $(FLAGS) || exit 1; \
	done

# Runs every benchmark into docs/figures.json, and rewrites the docs' tables and plots from it.
figures: $(FRAMEWORKS) $(HUB)
	PYTHONPATH=tools $(BIN)/python -m benchmarks.figures $(FLAGS)

mutate: $(VENV)
	PYTHONPATH=tools $(BIN)/python -m mutation $(FLAGS)

# Installs a wheel of the last commit, or with FROM=git that commit's URL, and runs it elsewhere,
# on Keras 3.15.1 and beside KerasHub.
test-install: $(VENV)
	PYTHON=$(abspath $(BIN))/python tools/test_install.sh $(FROM)

test-oldest:
	$(PYTHON) -m venv build/oldest
	build/oldest/bin/python $(INSTALL) --editable . $(OLDEST)
	build/oldest/bin/layers-conform $(FLAGS)

# Ray looks for its machine's address and for a cloud, so it gets loopback and nothing else.
test-ray: $(VENV)
	$(BIN)/python $(INSTALL) $(PINNED) 'ray[tune]'
	RAY_USAGE_STATS_ENABLED=0 $(OFFLINE) sh -c 'ip link set lo up && $(BIN)/pytest tests/ray_tune.py'

check-tpu: $(VENV)
	$(BIN)/python $(INSTALL) $(PINNED) --editable '.[tpu-check]'
	$(OFFLINE) $(BIN)/layers-conform --checks=tpu $(FLAGS)
	CI=true $(BIN)/pytest -m tpu

check-gpu: $(VENV)
	$(BIN)/python $(INSTALL) $(PINNED) --editable '.[gpu-check]'
	$(OFFLINE) $(BIN)/layers-conform --checks=gpu $(FLAGS)

$(VENV): requirements-dev.txt pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --requirement requirements-dev.txt \
		--editable '.[examples,litert,tensorboard]'
	touch $@

$(FRAMEWORKS): $(VENV) requirements-frameworks.txt
	$(BIN)/python $(INSTALL) $(PINNED) --requirement requirements-frameworks.txt
	touch $@

# KerasHub needs another Keras, so the two get a folder of their own.
$(HUB): $(VENV) requirements-hub.txt
	rm -rf build/hub
	$(BIN)/python $(INSTALL) --no-deps --target build/hub --requirement requirements-hub.txt
	touch $@
