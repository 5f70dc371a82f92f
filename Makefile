PYTHON ?= python3
BIN := .venv/bin
# 0 runs the tests in pytest's own process.
WORKERS ?= 2
# Without it, each module is compiled when it is first imported, and most never are.
COMPILE ?= --compile-bytecode
PYTEST = -m pytest -q -n $(WORKERS) --dist worksteal
# uv links each package from one cache into all environments. It is given the index that pip is set to, if any.
PIP_INDEX = $$($(BIN)/pip config list | sed -n "s/.*\.index-url='\(.*\)'/--default-index=\1/p" | head -n 1)
INSTALL = $(BIN)/uv pip install --quiet --python $(@D) $(PIP_INDEX)
OLDEST_TORCH := 2.11.0
OLDEST_TRANSFORMERS := 5.17.0
OTHER_TORCH_VERSIONS := $(OLDEST_TORCH) 2.16.0
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
# Only these files, as the others import packages that a GPU machine may lack.
GPU_TESTS = -m pytest -q -m gpu --simulated-device $(shell grep -rl --include='*.py' 'mark\.gpu' tests)

.PHONY: train test test-slow test-clients test-projects test-torch-versions test-device test-oldest check-gpu lint environments zoo
.SECONDARY:
# Some environments are installed uncompiled, and each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

train: .venv/installed-train
	$(BIN)/python train.py +experiment=bert_reviews $(ARGS)

test: .venv/installed-all
	$(BIN)/python $(PYTEST) -m "not slow"

test-slow: .venv/installed-all
	$(BIN)/python $(PYTEST) -m slow

test-clients: .venv/installed-all
	PYTHON=$(BIN)/python tests/clients/run.sh

# The callbacks in public Lightning projects.
test-projects: .venv-projects/installed
	.venv-projects/bin/python $(PYTEST) tests/projects

zoo: .venv-projects/installed
	.venv-projects/bin/python benchmarks/export_zoo.py $(ARGS)

test-torch-versions: $(OTHER_TORCH_VERSIONS:%=test-torch-%)

test-torch-$(OLDEST_TORCH): ONLY = -k "not onnx"
test-torch-%: .venv-torch-%/installed
	.venv-torch-$*/bin/python $(PYTEST) tests/export/check_routes.py tests/torchscript \
		tests/commands/test_check.py tests/audit/cuts/test_cuts.py -m "not slow" $(ONLY)

test-device: .venv/installed-all
	$(BIN)/python $(GPU_TESTS)

# A batch's shape does not depend on torch, and these contenders take each path through the benchmark.
test-oldest: .venv-torch-$(OLDEST_TORCH)/installed
	$(MAKE) check-gpu GPU_PYTHON=$(<D)/bin/python ONLY='-k "not few_shapes"' TURNS='--only default limit busy_best'

# It installs nothing and needs no network. With no GPU it runs on a simulated one, and times a tiny model.
check-gpu: export HF_HUB_OFFLINE = 1
check-gpu:
	$(GPU_PYTHON) $(GPU_TESTS) $(ONLY); tests=$$?; \
		$(GPU_PYTHON) benchmarks/training.py --generated --rounds 1 $(TURNS) && exit $$tests

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

environments: .venv/installed-all .venv-projects/installed $(OTHER_TORCH_VERSIONS:%=.venv-torch-%/installed)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/installed-train: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) $(COMPILE) --constraint constraints.txt --editable ".[text,files,samples]"
	touch $@

.venv/installed-all: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) $(COMPILE) --constraint constraints.txt \
		--editable ".[text,images,heic,tabular,files,onnx,lora,tensorboard,wandb,mlflow,sweeps,samples,dev]"
	touch $@ .venv/installed-train

.venv-projects/installed: tests/projects/requirements.txt pyproject.toml constraints.txt | $(BIN)/uv
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(INSTALL) --constraint constraints.txt --requirement $< --editable ".[text,onnx,lora,dev]"
	touch $@

# Like many GPU machines, these have no Hydra, and the oldest has no ONNX.
.venv-torch-%/installed: EXTRAS = text,onnx
.venv-torch-$(OLDEST_TORCH)/installed: EXTRAS = text
.venv-torch-$(OLDEST_TORCH)/installed: ALSO = transformers==$(OLDEST_TRANSFORMERS) accelerate
.venv-torch-%/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(PYTHON) -m venv --clear --without-pip $(@D)
	grep -Ev '^(torch$(if $(ALSO),|transformers))==' constraints.txt > $(@D)/constraints.txt
	$(INSTALL) --constraint $(@D)/constraints.txt \
		torch==$* $(ALSO) pytest pytest-xdist hypothesis --editable ".[$(EXTRAS)]"
	$(BIN)/uv pip uninstall --quiet --python $(@D) hydra-core omegaconf
	touch $@
