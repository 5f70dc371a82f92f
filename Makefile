PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: train test lint

train: .venv/installed-train
	$(BIN)/python train.py +experiment=bert_reviews $(ARGS)

test: .venv/installed-all
	$(BIN)/pytest -q -n 2 -m "not slow"

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-train: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[text,samples]"
	touch $@

.venv/installed-all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[text,tabular,files,onnx,lora,tensorboard,samples,dev]"
	touch $@ .venv/installed-train
