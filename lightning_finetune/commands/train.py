"""The training command. Until the config has passed its checks, nothing here loads torch."""

import os
import signal
import sys
from importlib.util import find_spec

from lightning_finetune import console
from lightning_finetune.commands.arguments import for_hydra, key_of
from lightning_finetune.commands.front_door import spelled_out
from lightning_finetune.errors import ConfigError
from lightning_finetune.run.settings import EXPERIMENTS

_HELP = """\
Fine-tune a pretrained model, and export a verified file for C++ and Java.

Usage: lightning-finetune FILE_OR_FOLDER [KEY=VALUE ...]
       lightning-finetune +experiment=NAME [KEY=VALUE ...]

Examples:
  lightning-finetune reviews.csv                    texts and labels: CSV, Excel, JSON, Parquet...
  lightning-finetune photos                         pictures, in a folder for each class
  lightning-finetune reviews.csv dry_run=true       see how the file is read, and train nothing
  lightning-finetune reviews.csv data.label_column=stars 'export.formats=[onnx]'
  lightning-finetune may.csv june.csv model.name=outputs/RUN    go on from an earlier run

The keys that most runs need:
  data.text_column=NAME     where the file leaves doubt; for a pair, [FIRST,SECOND]
  data.label_column=NAME    where the file leaves doubt
  data.task=NAME            classification, multi_label, regression or tagging (default: by the labels)
  data.test_path=FILE       the rows to score (default: some of your file's)
  data.batch_size=N         rows in a step; lower it if memory runs out
  model.name=NAME           a model of the Hugging Face hub, a folder, or an earlier run
  trainer.max_epochs=N      passes over the rows (default: by their number)
  optimizer.lr=RATE         the peak learning rate
  trainer.accelerator=cpu   (default: every GPU, if there is one)
  export.formats=[A,B]      torchscript (the default), onnx, onnx_int8, pt2, huggingface
  output_dir=FOLDER         for model/, report.html and result.json (default: a new one in outputs/)
  resume=true               go on with the run in output_dir; overwrite=true replaces it

Experiments:
{experiments}

Options:
  +experiment=NAME --help   every key with its value; docs/configuration.md explains them
  --multirun                a run for each value: optimizer.lr=1e-4,3e-5 --multirun
  --hydra-help              Hydra's own flags
  --version

The other commands, each with a --help:
  lightning-finetune-predict MODEL_FOLDER FILE     answers for new rows
  lightning-finetune-evaluate MODEL_FOLDER FILE    scores on labelled rows
  lightning-finetune-check SCRIPT                  the faults in a training script of your own"""
_FIRST_PYTHON_WITHOUT_HYDRA = (3, 14)


def main() -> None:
    console.print_any_letter()
    try:
        status = _run(sys.argv[1:])
    except ConfigError as error:
        console.say(console.message_of(error))
        status = console.status_of(error)
    except KeyboardInterrupt:
        console.say("Interrupted.")
        status = 128 + signal.SIGINT
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    if "--version" in arguments:
        console.show(console.version_line())
        return 0
    if {"--help", "-h"} & set(arguments) and "experiment" not in map(key_of, arguments):
        console.show(_HELP.format(experiments="\n".join(f"  {name}" for name in EXPERIMENTS)))
        return 0
    _require_hydra()
    from lightning_finetune.commands.hydra_app import Command

    # Otherwise Hydra prints the error itself, and ends with status 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    command = Command()
    command.run(for_hydra(spelled_out(arguments)))
    return command.status


def _require_hydra() -> None:
    """Another package may have brought a Hydra along that fails on this Python."""
    if sys.version_info >= _FIRST_PYTHON_WITHOUT_HYDRA:
        raise ConfigError(
            f"The training command needs Python 3.10 to 3.13, since Hydra 1.3 does not run on Python "
            f"{sys.version_info[0]}.{sys.version_info[1]}.\nTrain in an environment of such a Python. The library and "
            "the commands that check, predict and evaluate work in this one."
        )
    if find_spec("hydra") is None:
        raise ConfigError('The training command needs Hydra. Install it with: pip install "hydra-core<1.4"')
