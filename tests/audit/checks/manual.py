"""The examples of docs/checks.md, and each way to run one. Run as a module, it is one of two processes."""

import os
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule

from lightning_finetune import FineTuneError, FineTuneWarning, GradientCollector, watch
from tests.training import make_trainer

PAGE = (Path(__file__).parents[3] / "docs/checks.md").read_text(encoding="utf-8")
BEFORE, AFTER = re.search(r"```python\n(.*?)# The example goes here.\n(.*?)```", PAGE, re.DOTALL).groups()
PREPARE, LOOP = re.split(r"(?=^for epoch)", AFTER, flags=re.MULTILINE)


class Section(NamedTuple):
    text: str
    lines: str

    def start(self, is_faulty):
        """The program up to its loop."""
        kept = [line[1:] for line in self.lines.splitlines(keepends=True) if line[0] != "-+"[is_faulty]]
        return BEFORE + "".join(kept) + PREPARE


SECTIONS = {
    name: Section(text, lines)
    for name, text, lines in re.findall(r"^### (\S+)\n\n(.*?)```diff\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)
}


def started(code):
    torch.manual_seed(0)
    exec(code, names := {})
    return names


def unchecked(names):
    exec(LOOP, names)


def under_watch(names):
    with watch(names["model"]):
        unchecked(names)


class Program(LightningModule):
    """The same loop. An example with an `update` or a scheduler of its own makes it manual."""

    def __init__(self, names):
        super().__init__()
        self.names, self.model = names, names["model"]
        is_as_given = names["update"].__code__.co_firstlineno <= BEFORE.count("\n")
        self.automatic_optimization = is_as_given and names["scheduler"] is None

    def configure_optimizers(self):
        optimizer, scheduler = self.names["optimizer"], self.names["scheduler"]
        return ([optimizer], [scheduler]) if scheduler else optimizer

    def on_train_epoch_start(self):
        self.names["before_epoch"]()

    def training_step(self, batch):
        loss = self.names["loss"](*batch)
        return loss if self.automatic_optimization else self.names["update"](loss) and None

    def validation_step(self, batch):
        self.names["loss"](*batch)

    def on_train_epoch_end(self):
        self.names["after_epoch"]()


class Served:
    """Lightning would take a list for several loaders."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def under_lightning(names, is_checked=True, **options):
    callbacks = [GradientCollector()] * is_checked
    trainer = make_trainer(*callbacks, max_epochs=names["epochs"], num_sanity_val_steps=0, **options)
    trainer.fit(Program(names), Served(names["training"]), Served(names["validation"]) if names["validation"] else None)


def heard(run, names):
    """The check of each warning, and that of the error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run(names)
            stops = []
        except FineTuneError as error:
            stops = [error]
    warned = [each.message for each in caught if each.category is FineTuneWarning]
    return [[name for each in said for name in re.findall(r"\[([a-z0-9-]+)\]$", str(each))] for said in (warned, stops)]


def on_two_ranks():
    def spread(names):
        names["model"] = torch.nn.parallel.DistributedDataParallel(names["model"])
        under_watch(names)

    torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
    for run in (spread, lambda names: under_lightning(names, strategy="ddp", devices=2)):
        assert heard(run, started(SECTIONS[sys.argv[1]].start(True))) == [[], [sys.argv[1]]]
        assert heard(run, started(SECTIONS[sys.argv[1]].start(False))) == [[], []]


if __name__ == "__main__":
    on_two_ranks()
