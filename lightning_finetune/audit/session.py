"""One run under the checks: which batches are watched, and who hears of each event."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_finetune.audit.checks import ALL, NAMES
from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.cuts.judge import CutJudge
from lightning_finetune.audit.findings import Fault, Reporter, require_known, texts_of
from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.watching import Call, unwatched
from lightning_finetune.errors import ConfigError
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.sites import frames, line_to_show, project_lines

# Each is called with every new session. The check command learns here of those that a script opens itself.
OBSERVERS: list[Callable[["Session"], None]] = []


class Options(NamedTuple):
    ignore: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    only_warns: bool = False

    @classmethod
    def of(cls, ignore: Any, skip: Any, on_fault: Any) -> "Options":
        """From a user's arguments."""
        if on_fault not in ("raise", "warn"):
            raise ConfigError(f'on_fault must be "raise" or "warn", not {on_fault!r}.')
        skip = texts_of(skip, "skip", 'names of checks, such as ["softmax-twice"]')
        require_known(skip, NAMES)
        return cls(texts_of(ignore, "ignore", 'name patterns, such as ["teacher.*"]'), skip, on_fault == "warn")


class Session:
    """Whoever runs the loop calls these methods as their events happen.

    A watched batch sends each of its torch functions through the checks. Those are the first of each epoch, the first
    of each kind of evaluation, and those that a check or the search for cuts asks for.
    """

    def __init__(self, loop: Loop, options: Options, checks: Sequence[type[Check]] = ALL) -> None:
        self.loop = loop
        self.reporter = Reporter(options.skip, only_warns=options.only_warns)
        self.findings = self.reporter.findings
        for observer in OBSERVERS:
            observer(self)
        self.cuts = CutJudge(loop, options.ignore, self.reporter)
        self._checks = [kind(loop, self.reporter) for kind in checks if kind.name not in self.reporter.skip]
        self._watching: dict[str, list[Check]] = {}  # by stage
        self._epoch: int | None = -1
        self._evaluated: set[str] = set()
        self._in_backward = False

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Around the whole run."""
        with ExitStack() as stack:
            for check in self._checks:
                stack.enter_context(check.observing())
            yield

    def is_due(self) -> bool:
        """Whether the training batch that begins now is to be watched."""
        is_new_epoch, self._epoch = self._epoch != self.loop.epoch, self.loop.epoch
        return self.cuts.wants_to_watch() or is_new_epoch or self._is_wanted("training")

    @contextmanager
    def training_batch(self, batch: Any) -> Iterator[None]:
        self.cuts.forget_step()
        self.tell("before_batch", batch, "training")
        with self._watch(batch, "training") if self.is_due() else ExitStack():
            yield

    @contextmanager
    def evaluation_batch(self, stage: str, batch: Any) -> Iterator[None]:
        """The first one is the one that fills caches."""
        self.tell("before_batch", batch, stage)
        is_due = stage not in self._evaluated or self._is_wanted(stage)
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
                    line = check.culprit.line if check.culprit else line_to_show(project_lines(frames(error)))
                    fault = Fault(check.name, str(explained), line)
                    self.reporter.note(fault)
                    raise type(explained)(fault.text) from error
            raise

    def before_backward(self, loss: Tensor) -> None:
        self.cuts.before_backward(loss)
        self.tell("before_backward", loss)
        self._in_backward = True

    def after_backward(self, borrowed: Collection[int] = ()) -> None:
        """`borrowed` holds the ids of the parameters whose gradient came from other processes alone."""
        self._in_backward = False
        self.cuts.after_backward(borrowed)
        self.tell("after_backward")

    @contextmanager
    def while_scaled(self, scaler: GradScaler) -> Iterator[None]:
        with ExitStack() as stack:
            for check in self._checks:
                stack.enter_context(check.while_scaled(scaler))
            yield

    def after_update(self, optimizer: Optimizer) -> None:
        self.cuts.after_update()
        self.tell("after_update", optimizer)

    def tell(self, hook: str, *args: Any) -> None:
        """Call the method of that name on each check."""
        with unwatched():
            for check in self._checks:
                getattr(check, hook)(*args)

    def _is_wanted(self, stage: str) -> bool:
        return any(check.wants_to_watch(stage) for check in self._checks)

    @contextmanager
    def _watch(self, batch: Any, *stages: str, is_idle: bool = False) -> Iterator[None]:
        self._watching = {stage: [check for check in self._checks if stage in check.stages] for stage in stages}
        training = "training" in stages
        with ExitStack() as stack:
            for check in dict.fromkeys(check for checks in self._watching.values() for check in checks):
                stack.enter_context(check.watching(batch))
            run = self._run_by_hand if training and self.loop.is_manual else self._run
            stack.enter_context(self.cuts.watching(batch, run, training=training, is_idle=is_idle))
            yield

    def _stage(self) -> str:
        """That of the call which is being watched."""
        return next(iter(self._watching))

    def _run(self, call: Call) -> Any:
        checks = self._watching[self._stage()]
        with unwatched():
            for check in checks:
                check.before_call(call)
        result = call.run()
        with unwatched():
            for check in checks:
                check.after_call(call, result)
        return result

    def _run_by_hand(self, call: Call) -> Any:
        """A watched batch also shows the backward passes that nobody announces."""
        if self._in_backward or not _is_backward(call):
            return self._run(call)
        try:
            for loss in tensors_in(call.args[:1]):
                self.before_backward(loss)
            result = call.run()
        finally:
            self._in_backward = False  # the loop may go on after an error, such as one of memory
        self.after_backward()
        return result


def _is_backward(call: Call) -> bool:
    """With `create_graph`, gradients are a part of the loss."""
    if call.function is torch.autograd.grad:
        return not call.kwargs.get("create_graph")
    return call.name == "backward"
