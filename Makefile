PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
OTHER_TORCH_VERSIONS := 2.11.0 2.16.0
PRINT_PACKAGES := import site; print(site.getsitepackages()[0])
PRINT_BORROWING := import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")

.PHONY: train test test-slow test-clients test-projects test-torch-versions lint
.SECONDARY:

train: .venv/installed-train
	$(BIN)/python train.py +experiment=bert_reviews $(ARGS)

test: .venv/installed-all
	$(BIN)/pytest -q -n 2 -m "not slow"

# Several processes, ONNX and .pt2 exports, kills, and the built wheel.
test-slow: .venv/installed-all
	$(BIN)/pytest -q -n 2 -m slow

test-clients: .venv/installed-all
	PYTHON=$(BIN)/python tests/clients/run.sh

# The callbacks in public Lightning projects.
test-projects: .venv-projects/installed
	.venv-projects/bin/python -m pytest -q -n 2 tests/projects

test-torch-versions: $(OTHER_TORCH_VERSIONS:%=test-torch-%)

test-torch-%: .venv-torch-%/installed
	.venv-torch-$*/bin/pytest -q -n 2 tests/torchscript tests/export -m "not slow" -k "not onnx and not pt2"

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-train: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[text,files,samples]"
	touch $@

.venv/installed-all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[text,tabular,files,onnx,lora,tensorboard,wandb,mlflow,sweeps,samples,dev]"
	touch $@ .venv/installed-train

# It borrows what .venv has, so that there is no second torch.
.venv-projects/installed: tests/projects/requirements.txt .venv/installed-all
	$(BIN)/python -m venv --clear $(@D)
	$(BIN)/python -c '$(PRINT_BORROWING)' > "$$($(@D)/bin/python -c '$(PRINT_PACKAGES)')/borrowed.pth"
	$(@D)/bin/pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	touch $@

.venv-torch-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt torch==$* pytest pytest-xdist hypothesis --editable ".[text]"
	touch $@
