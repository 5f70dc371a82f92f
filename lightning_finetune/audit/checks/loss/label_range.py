"""Labels that the loss has no output for."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_finetune.audit.checks.check import LossCheck, are_plain
from lightning_finetune.autograd.watching import Call
from lightning_finetune.errors import DataError
from lightning_finetune.introspect.sites import frames, module_of

_REFUSING = ("cross_entropy", "nll_loss", "binary_cross_entropy")
_SLACK = 0.01  # for targets that were smoothed or interpolated


class LabelRange(LossCheck):
    name = "label-range"
    stages = ("training", "validation", "test")

    def before_call(self, call: Call) -> None:
        """On a GPU, the call itself would end the process with a device-side assert and no line."""
        if call.name in _REFUSING:
            arguments = {**call.kwargs, "input": call.argument(0, "input"), "target": call.argument(1, "target")}
            if problem := _problem(call.name, arguments, self.loop.is_lightning):
                self.stop(f"`{call.name}`{call.site().at} {problem}", call.site(), DataError)

    def after_call(self, call: Call, result: Any) -> None:
        if call.name != "binary_cross_entropy_with_logits":
            return
        may_be_masked = call.kwargs.get("reduction") == "none" or call.kwargs.get("weight") is not None
        targets = call.argument(1, "target")
        if may_be_masked or not are_plain(targets, result) or not result.requires_grad:
            return
        if problem := _binary_problem(targets, _SLACK):  # torch takes them, and the loss falls without end
            self.suspect(result, f"`{call.name}`{call.site().at} {problem}", call.site())

    def explain(self, error: Exception) -> DataError | None:
        """On the CPU, the traceback of an unwatched step still holds the arguments."""
        if isinstance(error, RuntimeError) and "CUDA" in str(error):
            return None
        for frame, _ in frames(error):
            name = frame.f_code.co_name
            if name in _REFUSING and module_of(frame) == "torch.nn.functional":
                problem = _problem(name, frame.f_locals, self.loop.is_lightning)
                return DataError(f"`{name}`{self.site_of(error).at} {problem}") if problem else None
        return None


def _problem(function: str, arguments: Mapping[str, Any], is_lightning: bool) -> str | None:
    scores, labels = arguments["input"], arguments["target"]
    if not are_plain(scores, labels):
        return None
    if function == "binary_cross_entropy":
        return _binary_problem(labels, slack=0)
    if labels.is_floating_point() or not scores.dim():
        return None
    if labels.dim() > 1 and labels.shape == scores.shape[:-1] and labels.shape[1:] != scores.shape[2:]:
        own_loss = " For a Hugging Face model, FineTuneModule(model) with no loss uses the model's own."
        return (
            f"got scores of shape {list(scores.shape)} for labels of shape {list(labels.shape)}, but it looks for the "
            f"classes along the second axis.\nPass scores.movedim(-1, 1).{own_loss if is_lightning else ''}"
        )
    if labels.dim() != scores.dim() - 1:
        return None
    return _range_problem(labels[labels != arguments.get("ignore_index", -100)], scores.shape[min(1, scores.dim() - 1)])


def _binary_problem(labels: Tensor, slack: float) -> str | None:
    lowest, highest = labels.min().item(), labels.max().item()
    if lowest < -slack or highest > 1 + slack:
        return f"got labels from {lowest:g} to {highest:g}, but it needs them from 0 to 1.\nMap the labels to 0 and 1."
    return None


def _range_problem(labels: Tensor, classes: int) -> str | None:
    if not labels.numel():
        return None
    lowest, highest = int(labels.min()), int(labels.max())
    valid = f"but the model has {classes} output{'s' if classes > 1 else ''}, for the labels 0 to {classes - 1}."
    if lowest < 0:
        return f"got the label {lowest}, {valid}\nIf it marks padding, pass ignore_index={lowest} or use -100."
    if highest < classes:
        return None
    if classes == 1:
        return f"got the label {highest}, {valid}\nUse two outputs, or binary_cross_entropy_with_logits."
    return f"got the label {highest}, {valid}\nCount the labels from 0, or give the model an output for each."
