PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Two files need large packages, and have targets of their own.
TEST := $(BIN)/python -m pytest -q --ignore tests/test_drvi.py --ignore tests/test_pretrained.py

.PHONY: setup test lint demo bench bench-quick gpu scvi test-drvi test-pretrained demo-drvi bench-models

setup: .venv/.linstack

# Where torch brings no Triton of its own, 3.8 is the first whose interpreter runs on NumPy 2.4.
.venv/.tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) -r requirements-dev.txt
	$(PIP) --no-deps torch-uncertainty==0.13.0 mlxtend
	$(BIN)/python -m pip show --quiet triton || [ "$$(uname)" != Linux ] || $(PIP) 'triton==3.8.*'
	touch $@

# The old extension goes first: a failed build is no error, and must not leave it in use.
.venv/.linstack: .venv/.tools pyproject.toml setup.py $(wildcard csrc/*.* csrc/kernel/*)
	rm -f src/linstack/_native*.so
	$(PIP) --no-deps --no-build-isolation --editable .
	touch $@

# 1.5.3 declares Python 3.12 but runs on 3.11, with the dependencies of 1.4.2.
.venv/.scvi: .venv/.tools
	$(PIP) torch==2.13.0 scvi-tools==1.4.2 scanpy
	$(PIP) --no-deps --ignore-requires-python scvi-tools==1.5.3
	touch $@

.venv/.transformers: .venv/.tools
	$(PIP) 'transformers>=5,<6'
	touch $@

scvi: setup .venv/.scvi

test: setup
	$(TEST)

test-drvi: scvi
	$(BIN)/python -m pytest -q tests/test_drvi.py

test-pretrained: setup .venv/.transformers
	$(BIN)/python -m pytest -q tests/test_pretrained.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: setup
	$(BIN)/python examples/mnist.py

demo-drvi: scvi
	$(BIN)/python examples/drvi.py

bench: setup
	$(BIN)/python -m benchmarks

bench-quick: setup
	$(BIN)/python -m benchmarks --quick

bench-models: scvi
	$(BIN)/python -m benchmarks tabm tabm-packed drvi drvi-per-split --output results/models.md

gpu: setup
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(TEST)
	set -e; for dtype in float32 bfloat16; do for rows in 1 16; do \
		$(BIN)/python -m benchmarks dense rank-1 routed logsumexp-shared logsumexp-per-stack \
			--device cuda --dtype $$dtype --rows $$rows --output results/gpu-$$dtype-$$rows.md; \
	done; done
