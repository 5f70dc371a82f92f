"""What `watch` and the default callbacks cost in a MiniLM step, and how much faster Regularize is than autograd.

    python benchmarks/callbacks.py

Steps vary by more than the checks cost, so two runs cannot be subtracted. Instead one run is timed at two depths: each
whole step, and inside it the forward pass, the backward pass and the optimizer's update. All the rest counts as cost,
and the same rest in a run without the checks is taken off.
"""

import argparse
import logging
import statistics
import time
import warnings
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.overrides import has_torch_function
from torch.utils.data import DataLoader

from lightning_finetune import FineTuneModule, Penalty, Regularize, watch

FIRST_STEPS = 40
READS = ("item", "tolist", "numpy", "cpu", "equal", "nonzero", "unique", "__bool__", "__float__", "__int__")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock:
    """The seconds of each step, those of the work that any training needs, and the reads of the last step."""

    def __init__(self, steps):
        self.steps, self.starts, self.work, self.watched, self.reads = steps, [], [], [], 0
        self.counting = ExitStack()

    def begin_step(self):
        self.starts.append(now())
        self.work.append(0.0)
        # A function mode would miss the reads of the checks, which switch all modes off.
        for owner in (torch.Tensor, torch) if len(self.starts) == self.steps else ():
            for name in filter(partial(hasattr, owner), READS):
                if callable(read := getattr(owner, name)):
                    self.counting.enter_context(mock.patch.object(owner, name, self.counted(read)))

    def counted(self, read):
        def counting(*args, **kwargs):
            self.reads += 1
            return read(*args, **kwargs)

        return counting

    def start(self, *_):
        self.since = now()

    def stop(self, *_):
        self.work[-1] += now() - self.since

    def timed(self, function, *args):
        self.start()
        result = function(*args)
        self.stop()
        return result

    def step_seconds(self):
        return [end - start for start, end in zip(self.starts, self.starts[1:], strict=False)]

    def rest_seconds(self):
        return [whole - work for whole, work in zip(self.step_seconds(), self.work, strict=False)]


class Classifier(nn.Module):
    def __init__(self, name):
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)
        self.head = nn.Linear(self.encoder.config.hidden_size, 2)
        self.clock = None

    def forward(self, ids):
        self.clock.watched.append(has_torch_function((ids,)))
        return self.clock.timed(lambda: self.head(self.encoder(ids).last_hidden_state.mean(1)))


class Timed(FineTuneModule):
    def __init__(self, model, is_checked):
        super().__init__(model, nn.CrossEntropyLoss())
        self.clock, self.is_checked = model.clock, is_checked

    def configure_callbacks(self):
        return super().configure_callbacks() if self.is_checked else []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.clock.begin_step()
        return batch

    def backward(self, loss):
        self.clock.timed(super().backward, loss)

    def on_before_optimizer_step(self, optimizer):  # runs after the callbacks' hooks, just before the update
        self.clock.start()

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.clock.stop()

    def on_train_batch_end(self, *_):
        self.clock.counting.close()


def fit(module, batches, callbacks=()):
    silent = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"], False)
    Trainer(max_epochs=1, devices=1, callbacks=list(callbacks), **silent).fit(module, DataLoader(batches, None))


def under_lightning(model, batches, is_checked):
    fit(Timed(model, is_checked), batches)


def in_a_plain_loop(model, batches, is_checked):
    clock = model.to(DEVICE).train().clock
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    # An optimizer's own hooks run inside the global ones, which `watch` uses.
    optimizer.register_step_pre_hook(clock.start)
    optimizer.register_step_post_hook(clock.stop)
    with watch(model) if is_checked else nullcontext(), clock.counting:
        for ids, labels in batches:
            clock.begin_step()
            optimizer.zero_grad()
            clock.timed(cross_entropy(model(ids.to(DEVICE)), labels.to(DEVICE)).backward)
            optimizer.step()


def cost_of(name, train, model, arguments):
    """Small batches bring the run past its watched steps quickly. The second step is a whole one, and watched."""
    small, whole = (8, 4), (arguments.batch_size, arguments.length)
    shapes = [small, whole, *[small] * (FIRST_STEPS - 2), *[whole] * arguments.steps, small]
    batches = [(torch.randint(1000, 20_000, shape), torch.randint(2, shape[:1])) for shape in shapes]
    bare, checked = Clock(len(batches)), Clock(len(batches))
    for clock in (bare, checked):
        model.clock = clock
        train(model, batches, clock is checked)
    # The cost of watching lies inside the passes, where it would be taken for work.
    assert checked.watched[1] and not any(checked.watched[FIRST_STEPS:]), checked.watched
    step, rest_without, rest = (
        statistics.median(seconds[FIRST_STEPS:])
        for seconds in (bare.step_seconds(), bare.rest_seconds(), checked.rest_seconds())
    )
    cost = rest - rest_without
    print(f"{name}: {cost * 1e3:.1f} ms of a {step * 1e3:.0f} ms step = {cost / step:.2%}")
    print(f"  watched steps: {sum(checked.watched)}. One takes {checked.step_seconds()[1] / step:.2f} times as long")
    print(f"  reads of a tensor's value in a later step, each a wait on a GPU: {checked.reads - bare.reads} more")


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

    batches = [(torch.randint(arguments.rows, (32,)), torch.randint(2, (32,))) for _ in range(arguments.steps)]
    fit(module, batches, [regularize, Compare()])
    slow, fast = (statistics.median(times) for times in seconds.values())
    print(
        f"L2 on {arguments.rows:,} x {arguments.width}: autograd {slow * 1e3:.1f} ms, "
        f"Regularize {fast * 1e3:.1f} ms = {slow / fast:.1f} times faster"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--length", type=int, default=91, help="tokens per row; the fine-food reviews average 91")
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows of the embedding")
    parser.add_argument("--width", type=int, default=16, help="columns of the embedding")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    classifier = Classifier(arguments.model)
    cost_of("watch", in_a_plain_loop, classifier, arguments)
    cost_of("default callbacks", under_lightning, classifier, arguments)
    penalty_on_embedding(arguments)
