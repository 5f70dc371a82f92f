"""One run under the checks: which batches are watched, and who hears of each event."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.checks import ALL
from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.cuts.judge import CutJudge
from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.watching import Call, unwatched
from lightning_finetune.introspect.nested import tensors_in


class Session:
    """Whoever runs the loop calls these methods as their events happen.

    A watched batch sends each of its torch functions through the checks. Those are the first of each epoch, the first
    of each kind of evaluation, and those that the search for cuts asks for.
    """

    def __init__(
        self, loop: Loop, checks: Sequence[type[Check]] = ALL, *, ignore: Collection[str] = (), only_warns: bool = False
    ) -> None:
        self.loop = loop
        self.cuts = CutJudge(loop, ignore, only_warns=only_warns)
        self._checks = [kind(loop) for kind in checks]
        self._watching: list[Check] = []
        self._epoch = -1
        self._evaluated: set[str] = set()
        self._in_backward = False

    @contextmanager
    def training_batch(self, batch: Any) -> Iterator[None]:
        is_new_epoch, self._epoch = self._epoch != self.loop.epoch, self.loop.epoch
        is_due = self.cuts.begin_batch() or is_new_epoch
        with self._watch(batch, "training") if is_due else ExitStack():
            yield

    @contextmanager
    def evaluation_batch(self, stage: str, batch: Any) -> Iterator[None]:
        """The first one is the one that fills caches."""
        is_due = stage not in self._evaluated
        self._evaluated.add(stage)
        with self._watch(batch, stage) if is_due else ExitStack():
            yield

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """An error of torch in this block gives way to one that names the cause, if a check knows it."""
        try:
            yield
        except (IndexError, RuntimeError, ValueError) as error:
            for check in self._checks:
                if explained := check.explain(error):
                    raise explained from error
            raise

    def before_backward(self, loss: Tensor) -> None:
        self._in_backward = True
        self.cuts.before_backward(loss)
        self.tell("before_backward", loss)

    def after_backward(self, borrowed: Collection[int] = ()) -> None:
        """`borrowed` holds the ids of the parameters whose gradient came from other processes alone."""
        self._in_backward = False
        self.cuts.after_backward(borrowed)
        self.tell("after_backward")

    def after_update(self, optimizer: Optimizer) -> None:
        self.cuts.after_update()
        self.tell("after_update", optimizer)

    def tell(self, hook: str, *args: Any) -> None:
        """Call the method of that name on each check."""
        with unwatched():
            for check in self._checks:
                getattr(check, hook)(*args)

    @contextmanager
    def _watch(self, batch: Any, stage: str) -> Iterator[None]:
        self._watching = [check for check in self._checks if stage in check.stages]
        is_training = stage == "training"
        with ExitStack() as stack:
            for check in self._watching:
                stack.enter_context(check.watching(batch))
            run = self._run_by_hand if is_training and self.loop.is_manual else self._run
            stack.enter_context(self.cuts.watching(batch, run, training=is_training))
            yield

    def _run(self, call: Call) -> Any:
        with unwatched():
            for check in self._watching:
                check.before_call(call)
        result = call.run()
        with unwatched():
            for check in self._watching:
                check.after_call(call, result)
        return result

    def _run_by_hand(self, call: Call) -> Any:
        """A watched batch also shows the backward passes that nobody announces."""
        if self._in_backward or not _is_backward(call):
            return self._run(call)
        self.cuts.only_warns |= call.name == "backward"
        for loss in tensors_in(call.args[:1]):
            self.before_backward(loss)
        result = call.run()
        self.after_backward()
        return result


def _is_backward(call: Call) -> bool:
    """With `create_graph`, gradients are a part of the loss."""
    if call.function is torch.autograd.grad:
        return not call.kwargs.get("create_graph")
    return call.name == "backward"
