"""Small separate checks for faults that train on without a word. A new one is a file here, and a line in `ALL`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.loss.broadcast import Broadcast
from lightning_finetune.audit.checks.loss.label_range import LabelRange
from lightning_finetune.audit.checks.loss.language_model_targets import LanguageModelTargets
from lightning_finetune.audit.checks.loss.probabilities_as_logits import ProbabilitiesAsLogits
from lightning_finetune.audit.checks.model.in_place import InPlace
from lightning_finetune.audit.checks.model.modes_in_validation import ModesInValidation
from lightning_finetune.audit.checks.model.rnn_in_fp16 import RnnInFp16
from lightning_finetune.audit.checks.updates.drifted_replicas import DriftedReplicas
from lightning_finetune.audit.checks.updates.half_weights import HalfWeights
from lightning_finetune.audit.checks.updates.idle_rate import IdleRate
from lightning_finetune.audit.checks.updates.never_zeroed import NeverZeroed
from lightning_finetune.audit.checks.updates.unapplied_gradients import UnappliedGradients
from lightning_finetune.autograd.watching import Call, unwatched

ALL: list[type[Check]] = [
    Broadcast,
    DriftedReplicas,
    HalfWeights,
    IdleRate,
    InPlace,
    LabelRange,
    LanguageModelTargets,
    ModesInValidation,
    NeverZeroed,
    ProbabilitiesAsLogits,
    RnnInFp16,
    UnappliedGradients,
]


class Checks:
    """Hands each event of one run to each check."""

    def __init__(self, trainer: Trainer, kinds: Sequence[type[Check]] = ALL) -> None:
        self._checks = [kind(trainer) for kind in kinds]
        self._watching: list[Check] = []

    @contextmanager
    def watching(self, batch: Any, stage: str) -> Iterator[None]:
        self._watching = [check for check in self._checks if stage in check.stages]
        with ExitStack() as stack:
            for check in self._watching:
                stack.enter_context(check.watching(batch))
            yield

    def run(self, call: Call) -> Any:
        with unwatched():
            for check in self._watching:
                check.before_call(call)
        result = call.run()
        with unwatched():
            for check in self._watching:
                check.after_call(call, result)
        return result

    def explaining(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (IndexError, RuntimeError, ValueError) as error:
            for check in self._checks:
                if explained := check.explain(error):
                    raise explained from error
            raise

    def before_backward(self, loss: Tensor) -> None:
        self._tell("before_backward", loss)

    def after_backward(self) -> None:
        self._tell("after_backward")

    def before_update(self, optimizer: Optimizer) -> None:
        self._tell("before_update", optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._tell("after_update", optimizer)

    def after_batch(self) -> None:
        self._tell("after_batch")

    def after_epoch(self) -> None:
        self._tell("after_epoch")

    def after_training(self) -> None:
        self._tell("after_training")

    def _tell(self, hook: str, *args: Any) -> None:
        with unwatched():
            for check in self._checks:
                getattr(check, hook)(*args)
