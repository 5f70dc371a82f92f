"""The checks around a loop that tells us nothing. Its events are read from hooks and from the calls of torch."""

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_finetune.audit.findings import NOTHING_CHECKED, Fault, OnFault
from lightning_finetune.audit.living import living
from lightning_finetune.audit.loop import PlainLoop
from lightning_finetune.audit.optimizer_hooks import around_updates
from lightning_finetune.audit.session import Options, Session
from lightning_finetune.autograd.norms import sample_of
from lightning_finetune.autograd.passing_hooks import passing_hook
from lightning_finetune.autograd.watching import (
    FAST_PATH_MODULES,
    Call,
    called_whole,
    can_be_hooked,
    is_compiled,
    running_modules,
    unwatched,
)
from lightning_finetune.introspect.nested import tensors_in

# A watched call keeps its graph alive, and a validation may well run with gradients on.
_CALLS_TO_KEEP = 4
# Of a row of calls without gradients, these are watched, each twice. The first may be a teacher's in every step.
_EVALUATIONS_TO_WATCH = (1, 2, 4, 8)
# With no optimizer to end a step, the watching ends here.
_MOST_BATCHES_IN_A_STEP = 64


@contextmanager
def watch(
    model: nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module],
    *,
    ignore: Iterable[str] = (),
    skip: Iterable[str] = (),
    on_fault: OnFault = "raise",
) -> Iterator["Watch"]:
    """Checks whatever trains the model in this block. It only observes, and `.findings` lists what it has found.

    Args:
        model: A module, or a list or dict of those that train together.
        ignore: Patterns of parameters that are meant to get no gradient.
        skip: Names of checks to leave out.
        on_fault: `"warn"` turns every stop into a warning.
    """
    session = Watch(PlainLoop(model), Options.of(ignore, skip, on_fault))
    session.spare(living(*FAST_PATH_MODULES))
    with session.following():
        yield session
        session.end()


class _HandUpdates(Optimizer):
    """Stands for a loop's own code that updates the weights, such as an optimizer that is not one of torch's."""

    def __init__(self, model: nn.Module) -> None:
        self.defaults, self.state = {}, defaultdict(dict)
        self.param_groups = [{"params": list(model.parameters())}]


class Watch(Session):
    """A session that finds its own events.

    A step lasts from one update to the next, and is watched as a whole or not at all. A batch begins when the model is
    called with gradients on. An unwatched step shows no backward pass, so it counts as one batch.
    """

    loop: PlainLoop

    def __init__(self, loop: PlainLoop, options: Options, *, watches_every_step: bool = False) -> None:
        super().__init__(loop, options)
        self._watches_every_step = watches_every_step
        self._thread = threading.get_ident()
        self._hooks, self._watched = ExitStack(), ExitStack()
        self._entries: set[int] = set()  # the modules through which batches come in
        self._first_module: nn.Module | None = None  # to use a weight in this batch, if no entry was called
        self._bystanders: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._depth = 0
        self._is_due = self._is_on = self._has_backward = self._has_trained = self._has_ended = False
        self._has_seen_forward = False
        self._batches = 0  # in this step
        self._calls = 0  # with gradients, in this batch
        self._evaluations = 0  # calls without gradients, in a row
        self._watched_evaluations: Counter[int] = Counter()
        self._updated: set[int] = set()  # the optimizers that have stepped since the last backward pass
        self._samples: list[tuple[Tensor, Tensor]] = []  # of weights with a gradient, until an optimizer is heard

    @property
    def steps(self) -> int:
        return self.loop.step

    @contextmanager
    def following(self) -> Iterator[None]:
        with self.observing(), self.explaining(), self._hooks, self._watched:
            self.cuts.ignored()  # a pattern that matches nothing is refused before any work is done
            self._hooks.enter_context(around_updates(self._before_update, self._after_update))
            for model in self.loop.models:
                self._hook(model)
            self._begin_step(self.is_due())
            yield

    def add(self, model: nn.Module, name: str | None = None) -> None:
        """Watch one more, if the session was given a list or a dict. The name "" adds nothing to the names of parts."""
        self._hook(self.loop.add(model, name))
        self.cuts.note_model(model)
        if not self._in_backward:
            self._is_due = True
            self.cuts.take_stock()
            self._switch(on=True)

    def spare(self, modules: Iterable[nn.Module]) -> None:
        """Those that are no part of the model, such as a teacher's, are not looked into, and so keep their kernels."""
        self._bystanders.update(set(modules).difference(self.loop.model.modules()))

    def end(self, *, is_cut_short: bool = False) -> None:
        """Judge what is still open. In a run that is cut short, a part's turn may be yet to come."""
        if self._has_ended:
            return
        self._has_ended = True
        self._hooks.close()
        self._watched.close()
        self._note_hand_update()
        self.tell("after_training")
        if is_cut_short:
            return
        self.reporter.report(self.cuts.last_fault())
        if not self._has_trained and not self.findings:
            message = (
                "Nothing was checked: no step of this model was seen in the block.\n"
                "Put the whole training inside it, and pass the model that is trained. Steps cannot be seen in another "
                "process or thread, nor inside a compiled function."
            )
            self.reporter.report(Fault(NOTHING_CHECKED, message, is_proven=False))

    def _begin_step(self, is_due: bool, updated: Optimizer | None = None) -> None:
        self._watched.close()
        self._is_due = is_due or self._watches_every_step
        self._batches = self._evaluations = 0
        if self._is_due:
            self.cuts.take_stock(updated)
        self._switch(on=self._is_due, is_idle=True)

    def _switch(self, *, on: bool, is_idle: bool = False) -> None:
        """Start afresh, which lets go of the graphs so far, and of the numbers that were only logged."""
        self._watched.close()
        self._is_on = on
        if on:
            for module in self._bystanders:
                self._watched.enter_context(called_whole(module))
            self._watched.enter_context(self._watch(None, "training", "validation", is_idle=is_idle))

    def _end_batch(self) -> None:
        if self._has_backward or self._calls:
            self._has_backward, self._calls, self._first_module = False, 0, None
            self._batches += 1
            self.tell("after_batch")

    def _hook(self, module: nn.Module) -> None:
        if id(module) not in self._entries and can_be_hooked(module):
            self._entries.add(id(module))
            enter, leave = map(self._if_heard, (self._enter_call, self._leave_call))
            keep = self._hooks.enter_context
            keep(passing_hook(module.register_forward_pre_hook, enter, prepend=True, with_kwargs=True))
            keep(passing_hook(module.register_forward_hook, leave, always_call=True))

    def _if_heard(self, hook: Callable[..., None]) -> Callable[..., None]:
        """A replica of the model has the hooks too, and a checkpoint calls its module again in the backward pass."""

        def heard(module: nn.Module, *args: Any) -> None:
            if id(module) in self._entries and self._is_listening():
                hook(module, *args)

        return heard

    def _is_listening(self) -> bool:
        return threading.get_ident() == self._thread and not (self._in_backward or self._has_ended)

    def _enter_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._has_seen_forward |= module.training or torch.is_grad_enabled()
        # What runs without gradients between a forward and a backward pass is a part of the batch.
        is_within_batch = self._calls and not self._has_backward and (self._is_on or module.training)
        if torch.is_grad_enabled():
            self._begin_forward()
            self.tell("before_batch", (args, kwargs), "training")
        elif not is_within_batch:
            self._begin_evaluation(module)
            self.tell("before_batch", (args, kwargs), "validation")

    def _leave_call(self, module: nn.Module, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)

    def _begin_forward(self) -> None:
        if self._has_backward:
            self._note_hand_update()
            self._end_batch()
        self.cuts.forget_step()
        self._is_due = self._is_due and (self._watches_every_step or self._batches < _MOST_BATCHES_IN_A_STEP)
        if self._calls % _CALLS_TO_KEEP == 0 or self._is_on != self._is_due:
            self._switch(on=self._is_due)
        self._calls += 1
        self._evaluations = 0

    def _begin_evaluation(self, module: nn.Module) -> None:
        self._evaluations = count = self._evaluations + 1
        is_sampled = count in _EVALUATIONS_TO_WATCH and self._watched_evaluations[count] < 2
        self._watched_evaluations[count] += is_sampled
        # It is too late to keep the watcher out of this call's compiled code.
        is_wanted = (is_sampled or self._is_wanted("validation")) and not is_compiled(module)
        on = is_wanted or (self._is_due and (count <= _EVALUATIONS_TO_WATCH[-1] or self._watches_every_step))
        # After `model.eval()`, other parts must be called whole.
        is_outdated = on and count == 1 and any(isinstance(part, FAST_PATH_MODULES) for part in module.modules())
        if on != self._is_on or is_outdated or (on and count % _CALLS_TO_KEEP == 0):
            self._switch(on=on)

    def _stage(self) -> str:
        return "validation" if self._evaluations and not torch.is_grad_enabled() else "training"

    def _run(self, call: Call) -> Any:
        is_unknown = not (self._calls or self._depth) and self._first_module is None
        inputs = tensors_in(call.args) if is_unknown or not self._has_seen_forward else []
        takes_weight = any(isinstance(tensor, nn.Parameter) for tensor in inputs)
        if is_unknown and takes_weight:
            self._first_module = next(reversed(running_modules(self.loop.model)), None)
        result = super()._run(call)
        self._has_seen_forward |= takes_weight and any(tensor.grad_fn for tensor in tensors_in(result))
        return result

    def before_backward(self, loss: Tensor) -> None:
        if not self._calls and self._first_module is not None:
            self._hook(self._first_module)  # the loop calls parts of the model, and this one gets the batch
        self.loop.is_compiled = not self._has_seen_forward
        self._note_hand_update()
        self.cuts.forget_step()
        self._has_backward, self._evaluations, self._updated = True, 0, set()
        super().before_backward(loss)

    def after_backward(self, borrowed: Collection[int] = ()) -> None:
        super().after_backward(borrowed)
        if not self.loop.optimizers:
            with unwatched():
                learning = [weight for weight in self.loop.model.parameters() if weight.grad is not None]
                self._samples = [(weight, sample_of(weight)) for weight in learning[-2:]]

    def _note_hand_update(self) -> None:
        samples, self._samples = self._samples, []
        with unwatched():
            if all(torch.equal(sample, sample_of(weight)) for weight, sample in samples):
                return
            optimizer = _HandUpdates(self.loop.model)
            self._has_trained = True
            self.reporter.report(self.cuts.fault(optimizer))
            self.after_update(optimizer)
            self.loop.step += 1

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._is_listening():
            if id(optimizer) in self._updated:  # another may still step on the same gradients
                self.cuts.forget_step()
            self._evaluations, self._samples = 0, []
            self.loop.note_optimizer(optimizer)
            self._has_trained = self._has_trained or self.loop.is_trained_by(optimizer)
            self.tell("before_update", optimizer)
            self.reporter.report(self.cuts.fault(optimizer))

    def _after_update(self, optimizer: Optimizer) -> None:
        if self._is_listening():
            self.after_update(optimizer)
            self.loop.step += 1
            self._updated.add(id(optimizer))
            had_batch = bool(self._calls or self._has_backward)
            self._end_batch()
            self._begin_step((self._is_due and not had_batch) or self.is_due(), optimizer)
