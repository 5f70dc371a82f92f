"""What a check is: a small class that overrides the few hooks it needs, and reports once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.graph import Node
from torch.optim import Optimizer

from lightning_finetune.audit.findings import Fault, Reporter
from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.graphs import nodes_behind
from lightning_finetune.autograd.memory import memory_of
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.autograd.watching import Call, Watcher, unwatched
from lightning_finetune.errors import FineTuneError, GradientError
from lightning_finetune.introspect.sites import Site


class Check:
    """`watching`, `before_call` and `after_call` run in watched batches only, and under `watch` so do the hooks of the
    backward pass. The others run in every step, and must not wait for the device.

    A check changes no value, and draws no random number.
    """

    name: ClassVar[str]
    """What `skip=` takes."""
    stages: tuple[str, ...] = ("training",)
    """The watched steps that it sees: of "training", "validation", "test" and "predict"."""
    culprit: Site | None = None
    """Set by `explain`, if the cause lies elsewhere than where the error was raised."""

    def __init__(self, loop: Loop, reporter: Reporter) -> None:
        self.loop, self.model = loop, loop.model
        self._reporter = reporter
        self.has_reported = self._has_proof = False

    def observing(self) -> AbstractContextManager[Any]:
        """Around the whole run."""
        return nullcontext()

    def wants_to_watch(self, stage: str) -> bool:
        """Whether the coming batch must be watched for this check."""
        return False

    def before_batch(self, batch: Any, stage: str) -> None:
        """Under `watch` it is `(args, kwargs)` of a call of the model, which is "validation" without gradients."""

    def watching(self, batch: Any) -> AbstractContextManager[Any]:
        """Around a watched batch. Under `watch` that is None, and the block may begin anew at a call of the model."""
        return nullcontext()

    def before_call(self, call: Call) -> None: ...

    def after_call(self, call: Call, result: Any) -> None: ...

    def before_backward(self, loss: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def while_scaled(self, scaler: GradScaler) -> AbstractContextManager[Any]:
        """Around Lightning's `on_after_backward` under a loss scaler, which lies outside of any watched batch."""
        return nullcontext()

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer) -> None: ...

    def after_batch(self) -> None: ...

    def after_epoch(self) -> None: ...

    def after_training(self) -> None: ...

    def explain(self, error: Exception) -> FineTuneError | None:
        """An error that names the cause, to raise in place of one of torch's."""
        return None

    def warn(self, message: str, site: Site | None = None) -> None:
        """For what a sound program may do on purpose."""
        if not self.has_reported:
            self.has_reported = True
            fault = Fault(self.name, message, site.line if site else None, is_proven=False)
            self._reporter.report(fault, quietly=self.loop.rank > 0)

    def stop(self, message: str, site: Site | None = None, error: type[FineTuneError] = GradientError) -> None:
        """For a proven fault. It returns if the user has asked for warnings alone."""
        if not self._has_proof:
            self.has_reported = self._has_proof = True
            fault = Fault(self.name, message, site.line if site else None)
            self._reporter.report(fault, error, quietly=self.loop.rank > 0)

    def names_of(self, weights: Sequence[Tensor]) -> list[str]:
        names = {id(weight): plain_name(name, self.loop.prefix) for name, weight in self.model.named_parameters()}
        return [names.get(id(weight), f"a tensor of shape {list(weight.shape)}") for weight in weights]

    def site_of(self, error: Exception | None) -> Site:
        """Where the error was raised. For None, where the running code is."""
        return Watcher(self.model, self.loop.prefix).site(error)


class LossCheck(Check):
    """A check of calls that are wrong only if they go into the loss, and not if they are only logged."""

    is_proof = True
    """Whether its suspects stop the run, unless `suspect` is told otherwise."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._suspects: dict[Node, Callable[[], None]] = {}

    def suspect(self, result: Tensor, message: str, site: Site | None = None, *, is_proof: bool | None = None) -> None:
        if result.grad_fn is not None:
            stops = self.is_proof if is_proof is None else is_proof
            self._suspects[result.grad_fn] = partial(self.stop if stops else self.warn, message, site)

    def before_backward(self, loss: Tensor) -> None:
        nodes = nodes_behind(loss) if self._suspects else set()
        for node, report in self._suspects.items():
            if node in nodes:
                report()

    def after_batch(self) -> None:
        self._suspects.clear()


def are_plain(*values: Any) -> bool:
    """Whether all are dense tensors with elements, which any function takes."""
    with unwatched():  # so that a subclass which only adds attributes gives a plain tensor
        return all(isinstance(value, Tensor) and value.numel() and memory_of(value.detach()) for value in values)
