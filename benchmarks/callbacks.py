"""What the default callbacks cost in a MiniLM step, and how much faster Regularize is than autograd.

    python benchmarks/callbacks.py

Steps vary by more than the callbacks cost, so two runs cannot be subtracted. Instead one run is timed at two depths:
each whole step, and inside it Lightning's own forward, backward and optimizer update. All the rest counts as cost,
and the same rest in a run without the callbacks is taken off.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections import Counter
from functools import partial

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from lightning_finetune import FineTuneModule, Penalty, Regularize

WATCHED_STEPS = 10


class Classifier(nn.Module):
    def __init__(self, name):
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)
        self.head = nn.Linear(self.encoder.config.hidden_size, 2)

    def forward(self, ids):
        return self.head(self.encoder(ids).last_hidden_state.mean(1))


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Timed(FineTuneModule):
    """Records, for each step, its seconds in all and those spent on the work that any training needs."""

    def __init__(self, model, optimizer=None, with_callbacks=True):
        super().__init__(model, nn.CrossEntropyLoss(), optimizer=optimizer)
        self.with_callbacks = with_callbacks
        self.starts, self.work = [], []

    def configure_callbacks(self):
        return super().configure_callbacks() if self.with_callbacks else []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.starts.append(now())
        self.work.append(0.0)
        return batch

    def timed(self, function, *args):
        start = now()
        result = function(*args)
        self.work[-1] += now() - start
        return result

    def training_step(self, batch, batch_idx):
        return self.timed(super().training_step, batch)

    def backward(self, loss):
        self.timed(super().backward, loss)

    def on_before_optimizer_step(self, optimizer):  # runs after the callbacks' hooks, just before the update
        self.update_start = now()

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.work[-1] += now() - self.update_start

    def step_seconds(self):
        return [end - start for start, end in zip(self.starts, self.starts[1:], strict=False)]

    def rest_seconds(self):
        return [whole - work for whole, work in zip(self.step_seconds(), self.work, strict=False)]


class CountReads(TorchFunctionMode, Callback):
    """Counts the reads of a tensor's value in the last step. On a GPU each is a wait for the device."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls[getattr(func, "__name__", "")] += 1
        return func(*args, **kwargs or {})

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == trainer.num_training_batches - 1:
            self.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == trainer.num_training_batches - 1:
            self.__exit__(None, None, None)

    @property
    def reads(self):
        return sum(self.calls[name] for name in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "equal"))


def fit(module, ids, batch_size, callbacks):
    silent = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"], False)
    rows = TensorDataset(ids, torch.randint(2, (len(ids),)))
    Trainer(max_epochs=1, devices=1, callbacks=callbacks, **silent).fit(module, DataLoader(rows, batch_size))
    return module


def default_callbacks(arguments):
    model = Classifier(arguments.model)
    ids = torch.randint(1000, ((WATCHED_STEPS + arguments.steps + 1) * arguments.batch_size, arguments.length))
    counters = [CountReads(), CountReads()]
    bare, checked = (
        fit(Timed(model, with_callbacks=bool(index)), ids, arguments.batch_size, [counter])
        for index, counter in enumerate(counters)
    )
    step, rest_without = (
        statistics.median(times[WATCHED_STEPS:]) for times in (bare.step_seconds(), bare.rest_seconds())
    )
    cost = statistics.median(checked.rest_seconds()[WATCHED_STEPS:]) - rest_without
    start_up = sum(checked.step_seconds()[1:WATCHED_STEPS]) / sum(bare.step_seconds()[1:WATCHED_STEPS])
    tensors = len(list(model.parameters()))
    print(f"default callbacks: {cost * 1e3:.1f} ms of a {step * 1e3:.0f} ms step = {cost / step:.2%}")
    print(f"  steps 2 to {WATCHED_STEPS}, which are watched, take {start_up:.2f} times as long as without")
    print(f"  waits for the device in a step: {counters[1].reads - counters[0].reads} more, for {tensors} parameters")


def penalty_on_embedding(arguments):
    """The seconds that the penalty adds to a backward pass that has left a dense gradient."""
    model = nn.Embedding(arguments.rows, arguments.width)
    penalty = Penalty(l2=1e-5)
    regularize = Regularize({"weight": penalty})
    module = FineTuneModule(model, nn.CrossEntropyLoss(), optimizer=partial(torch.optim.SGD, lr=0.1))
    seconds = {"autograd": [], "Regularize": []}

    class Compare(Callback):
        @torch.enable_grad()
        def on_before_optimizer_step(self, trainer, module, optimizer):
            start = now()
            (penalty.l2 * model.weight.square().sum()).backward()
            middle = now()
            regularize.on_before_optimizer_step(trainer, module, optimizer)
            seconds["autograd"].append(middle - start)
            seconds["Regularize"].append(now() - middle)

    fit(module, torch.randint(arguments.rows, (arguments.steps * 32,)), 32, [regularize, Compare()])
    slow, fast = (statistics.median(times) for times in seconds.values())
    print(
        f"L2 on {arguments.rows:,} x {arguments.width}: autograd {slow * 1e3:.1f} ms, "
        f"Regularize {fast * 1e3:.1f} ms = {slow / fast:.1f} times faster"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=10, help="timed steps")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--length", type=int, default=91, help="tokens per row; the fine-food reviews average 91")
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows of the embedding")
    parser.add_argument("--width", type=int, default=16, help="columns of the embedding")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    default_callbacks(arguments)
    penalty_on_embedding(arguments)
