"""Follows the training in a script that tells us nothing: its models, its steps, and what the checks find."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_finetune.audit.findings import NO_GRADIENT, NOTHING_CHECKED, Fault, Finding, Reporter
from lightning_finetune.audit.loop import PlainLoop
from lightning_finetune.audit.optimizer_hooks import around_updates
from lightning_finetune.audit.session import OBSERVERS, Options, Session
from lightning_finetune.audit.watch import Watch
from lightning_finetune.autograd.graphs import graph_ends, leaves
from lightning_finetune.autograd.watching import unwatched
from lightning_finetune.commands.scripts.models import ModelFinder


class Recorder(Reporter):
    """Neither stops nor warns, so that the script goes on to its next fault whatever its filters of warnings are."""

    def weigh(self, fault: Fault | None, *, quietly: bool = False) -> None:
        if fault is not None and fault.check not in self.skip:
            self.note(fault)


class _ScriptLoop(PlainLoop):
    def how_to_allow(self, ignore: str) -> str:
        return f"pass --skip {NO_GRADIENT}"


class Training:
    """The checks start when the first weights turn up: in an optimizer, or else behind a loss.

    A script that runs the checks itself has said what is meant, with `ignore` and `skip`. Its sessions then take over.

    Args:
        on_progress: Called after each step and each backward pass.
    """

    def __init__(self, skip: Collection[str], on_progress: Callable[[], None]) -> None:
        self._options = Options.of((), (*skip, NOTHING_CHECKED), "warn")
        self._on_progress = on_progress
        self._finder = ModelFinder()
        self._own: Watch | None = None
        self._own_loop = _ScriptLoop([])
        self._following = ExitStack()
        self._thread = threading.get_ident()
        self._sessions: list[Session] = []
        self._has_optimizer = self._is_left_to_script = self._in_backward = False
        self._updates = 0
        self.passes_since_update = 0

    @property
    def steps(self) -> int:
        """In a loop that updates its weights by hand, each backward pass is one."""
        return self._updates if self._has_optimizer or self._updates else self.passes_since_update

    @property
    def findings(self) -> list[Finding]:
        return list(dict.fromkeys(finding for session in self._sessions for finding in session.findings))

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            patch.object(Optimizer, "add_param_group", self._noting_groups(Optimizer.add_param_group)),
            patch.object(Tensor, "backward", self._noting_passes(Tensor.backward)),
            around_updates(lambda _: None, self._after_update),
            # Compiled code hides its calls from the checks, and compiling takes longer than the steps.
            torch.compiler.set_stance("force_eager"),
            patch.object(nn.Module, "compile", lambda *_, **__: None),
            self._following,
        ):
            OBSERVERS.append(self._record)
            try:
                yield
            finally:
                OBSERVERS.remove(self._record)

    def explain(self, error: BaseException) -> None:
        """List the cause of the script's error, if a check knows it."""
        if self._own is not None:
            with suppress(BaseException), self._own.explaining():
                raise error

    def end(self, *, has_failed: bool) -> None:
        """Judge what is still open, as at the end of a short run. In one that failed, a part's turn never came."""
        if threading.get_ident() != self._thread:
            return
        if self._own is not None:
            self._own.end(is_cut_short=has_failed)
        elif self._sessions and not has_failed:
            session = self._sessions[-1]
            with unwatched():
                session.reporter.report(session.cuts.last_fault())

    def _record(self, session: Session) -> None:
        session.reporter = recorder = Recorder({*session.reporter.skip, *self._options.skip}, only_warns=True)
        session.findings = recorder.findings
        self._sessions.append(session)
        if session.loop is not self._own_loop:
            self._following.close()
            self._own, self._is_left_to_script = None, True

    def _watch_models_of(self, weights: Iterable[Tensor], *, with_bare: bool) -> None:
        if self._is_left_to_script:
            return
        with unwatched():
            models = list(self._finder.new_models(weights, with_bare=with_bare))
        for name, model in models:
            if self._own is None:
                self._own, self._thread = Watch(self._own_loop, self._options), threading.get_ident()
                self._following.enter_context(self._own.following())
            self._own.add(model, name)

    def _noting_groups(self, add_group: Callable[..., None]) -> Callable[..., None]:
        @wraps(add_group)
        def adding(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
            add_group(optimizer, param_group)
            self._has_optimizer = True
            self._watch_models_of(param_group["params"], with_bare=True)

        return adding

    def _noting_passes(self, backward: Callable[..., None]) -> Callable[..., None]:
        @wraps(backward)
        def passing(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            if self._in_backward:  # A function mode calls it a second time.
                return backward(loss, *args, **kwargs)
            self._in_backward = True
            try:
                backward(loss, *args, **kwargs)
            finally:
                self._in_backward = False
            self._after_backward(loss)

        return passing

    def _after_backward(self, loss: Tensor) -> None:
        is_first = self._own is None
        with unwatched():
            reached = list(leaves(graph_ends([loss]), set()))
        # Beside a model, a plain tensor with a gradient is an input, or a weight that the checks should miss.
        self._watch_models_of(
            [each for each in reached if is_first or isinstance(each, nn.Parameter)], with_bare=is_first
        )
        self.passes_since_update += 1
        self._on_progress()

    def _after_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        self.passes_since_update = 0
        self._on_progress()
