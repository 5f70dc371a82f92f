PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
OLDEST_TORCH := 2.11.0
OLDEST_TRANSFORMERS := 5.17.0
OTHER_TORCH_VERSIONS := $(OLDEST_TORCH) 2.16.0
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
# Only these files, as the others import packages that a GPU machine may lack.
GPU_TESTS = -m pytest -q -m gpu --simulated-device $(shell grep -rl --include='*.py' 'mark\.gpu' tests)
PRINT_PACKAGES := import site; print(site.getsitepackages()[0])
PRINT_BORROWING := import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")

.PHONY: train test test-slow test-clients test-projects test-torch-versions test-device test-oldest check-gpu lint environments zoo
.SECONDARY:
# Some environments are installed uncompiled, and each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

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

zoo: .venv-projects/installed
	.venv-projects/bin/python benchmarks/export_zoo.py $(ARGS)

test-torch-versions: $(OTHER_TORCH_VERSIONS:%=test-torch-%)

test-torch-%: .venv-torch-%/installed
	.venv-torch-$*/bin/pytest -q -n 2 tests/torchscript tests/export -m "not slow" -k "not onnx and not pt2"

test-device: .venv/installed-all
	$(BIN)/python $(GPU_TESTS)

test-oldest: .venv-torch-$(OLDEST_TORCH)/installed
	$(MAKE) check-gpu GPU_PYTHON=$(<D)/bin/python

# It installs nothing and needs no network. With no GPU it runs on a simulated one, and times a tiny model.
check-gpu: export HF_HUB_OFFLINE = 1
check-gpu:
	$(GPU_PYTHON) $(GPU_TESTS); tests=$$?; $(GPU_PYTHON) benchmarks/training.py --generated --rounds 1 && exit $$tests

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# In turn, because each editable install writes into this folder.
environments: .venv-torch-$(OLDEST_TORCH)/installed .venv/installed-all
	$(MAKE) .venv-projects/installed $(OTHER_TORCH_VERSIONS:%=.venv-torch-%/installed)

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

# These have no Hydra, like many GPU machines.
.venv-torch-$(OLDEST_TORCH)/installed: ALSO = transformers==$(OLDEST_TRANSFORMERS) accelerate
.venv-torch-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch$(if $(ALSO),|transformers))==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/constraints.txt torch==$* $(ALSO) pytest pytest-xdist hypothesis --editable ".[text]"
	$(@D)/bin/pip uninstall --quiet --yes hydra-core omegaconf
	touch $@
