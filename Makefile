# `make train` and `make test` set up .venv with the tested versions, then do what they say.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: train pipeline test test-all lint

train: .venv/.product
	test -e runs/bpe || $(BIN)/python tokenizer.py train @stdlib --vocab_size 1024 --out runs/bpe
	$(BIN)/python train.py --config configs/tiny.toml --data.tokenizer runs/bpe --train.eval_every 100 $(ARGS)

pipeline: .venv/.product
	PYTHON=$(BIN)/python bash pipeline/run.sh

test: lint
	$(PYTEST) $(ARGS)

test-all: lint
	$(PYTEST) --exhaustive $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.product: requirements.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "flatllama needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo "Installing torch and the rest; this happens once."
	$(INSTALL) --requirement requirements.txt
	touch $@

# The first two are wanted only for the real tokenizers inside them. What trl needs is in requirements-dev.txt.
.venv/.dev: .venv/.product requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	$(INSTALL) --no-deps llama-models mistral-common trl
	touch $@
