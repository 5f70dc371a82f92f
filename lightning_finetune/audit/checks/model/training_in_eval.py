"""Training a model that was left in eval mode, by `from_pretrained` or by the last validation."""

from collections.abc import Container, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.parameters import optimized_parameters

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class TrainingInEval(Check):
    """Looks at the first update, and at the first one after the evaluations 1, 2, 4, 8 and so on.

    Frozen parts belong in eval mode, and so does a batch norm that is to keep its statistics while the rest trains.
    """

    name = "training-in-eval"

    _is_due = True
    _is_evaluating = False
    _evaluations = 0
    _were_in_eval: list[nn.Module] | None = None

    def before_batch(self, batch: Any, stage: str) -> None:
        if stage != "training" and not self._is_evaluating:
            self._evaluations += 1
            self._is_due |= self._evaluations.bit_count() == 1 and not self.has_reported
        self._is_evaluating = stage != "training"
        if self._is_due and not self._is_evaluating:
            self._were_in_eval = list(_parts_in_eval(self.model))

    def before_update(self, optimizer: Optimizer) -> None:
        parts, self._were_in_eval = self._were_in_eval, None
        if parts is None:
            return
        self._is_due = False
        learning = {id(weight) for weight in optimized_parameters(optimizer) if weight.grad is not None}
        is_whole = not any(module.training and list(module.parameters(False)) for module in self.model.modules())
        for part in parts:
            weights = [weight for weight in part.parameters() if id(weight) in learning and weight.dim() > 1]
            if weights and not part.training and (effect := _effect(part, learning, is_whole)):
                self.warn(
                    f"'{self.names_of(weights[:1])[0]}' is trained in eval mode, in which {effect}.\n"
                    "Call model.train() before the training, and again after each validation."
                )


def _parts_in_eval(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts that are wholly in it."""
    if not any(each.training for each in module.modules()):
        yield module
    else:
        for child in module.children():
            yield from _parts_in_eval(child)


def _effect(part: nn.Module, learning: Container[int], is_whole: bool) -> str | None:
    layers = list(_among_learners(part, learning))
    if any(map(_drops_out, layers)):
        return "its dropout is off"
    if is_whole and any(getattr(layer, "track_running_stats", False) for layer in layers):
        return "its batch norm keeps its old statistics"
    return None


def _among_learners(part: nn.Module, learning: Container[int]) -> Iterator[nn.Module]:
    """The layers that learn, and those without weights that follow one. Any other belongs to what is frozen."""
    follows_a_learner = id(next(part.parameters())) in learning
    for layer in part.modules():
        if weights := list(layer.parameters(recurse=False)):
            follows_a_learner = any(id(weight) in learning for weight in weights)
        if follows_a_learner:
            yield layer


def _drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout > 0 and getattr(module, "num_layers", 2) > 1
    return isinstance(module, _DROPOUTS) and module.p > 0
