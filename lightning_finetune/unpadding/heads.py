"""A packed encoder gives zeros where it has not computed. This keeps what comes after it from reading those."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.errors import FineTuneWarning, GradientError
from lightning_finetune.introspect.batches import TARGET_KEY
from lightning_finetune.introspect.nested import cloned, map_batch
from lightning_finetune.unpadding.override import Override, has_foreign_hook, owner_of_forward, remove_unpadding
from lightning_finetune.unpadding.self_check import evaluating

# For each of transformers' classifiers that read no other token: the part that is handed all hidden states, if any.
_READERS = {
    "BertForSequenceClassification": "bert.pooler",
    "DistilBertForSequenceClassification": None,
    "ElectraForSequenceClassification": "classifier",
    "RobertaForSequenceClassification": "classifier",
    "XLMRobertaForSequenceClassification": "classifier",
}


@dataclass
class HeadCall:
    """What a module in the middle of its call tells the encoders within it, and learns from them."""

    labels: Any = None
    reads_first_token: bool = False
    fills_padding: bool = False
    # For each call of an encoder that left positions out, those that it computed.
    computed: list[Tensor] = field(default_factory=list)


_CALLS = ContextVar[tuple[HeadCall, ...]]("head_calls", default=())


@contextmanager
def _during(call: HeadCall) -> Iterator[HeadCall]:
    token = _CALLS.set((*_CALLS.get(), call))
    try:
        yield call
    finally:
        _CALLS.reset(token)


def nearest_head() -> HeadCall:
    """The call of the head around the encoder."""
    return next(reversed(_CALLS.get()), HeadCall())


def note_padding(hidden: Tensor, computed: Tensor) -> None:
    """An encoder has left `hidden` at zero wherever `computed` is False."""
    for call in _CALLS.get():
        call.computed.append(computed)
        if call.fills_padding:
            hidden[~computed] = torch.linspace(-3, 3, hidden.size(-1), device=hidden.device).to(hidden.dtype)


def refuse_gradient_at_padding(name: str, computed: Tensor, gradient: Tensor | None) -> None:
    """A hook for the hidden states. It sees every head and loss, also those outside the module that `unpad` got."""
    # A NaN proves nothing: it is what a mask makes of an overflow.
    if gradient is not None and ((torch.linalg.vector_norm(gradient.detach(), dim=-1) > 0) & ~computed).any():
        raise GradientError(
            f"unpad: the loss depends on the hidden states of {name} at padding, which unpad does not compute.\n"
            "Mask them in the head, and set the labels at padding to -100. If the padding is meant to count, call "
            "lightning_finetune.unpadding.remove_unpadding(model)."
        )


class TokenHead(Override):
    """The `forward` of a model of transformers whose loss has a label for each token."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with _during(HeadCall(labels=self.by_name(args, kwargs).get(TARGET_KEY))):
            return self.stock(*args, **kwargs)


def reading_first_token(is_so: bool) -> AbstractContextManager[Any]:
    """Around the call of an encoder of which nothing else is read. It may then leave zeros at all other tokens."""
    return _during(HeadCall(reads_first_token=True)) if is_so and not torch.compiler.is_compiling() else nullcontext()


def reads_first_token(classifier: Any) -> bool:
    """Whether it is a classifier of transformers that reads no other token, and no part is changed or hooked."""
    owner = owner_of_forward(classifier)
    if owner.__name__ not in _READERS:
        return False
    reader = _READERS[owner.__name__]
    readers = [classifier.get_submodule(reader)] if reader else []
    parts = classifier, classifier.base_model, *readers
    return (
        all(type(part).forward.__module__ == owner.__module__ for part in parts)
        and not any("forward" in vars(part) for part in readers)
        and not has_foreign_hook(readers)
    )


def is_first_token_head(owner: type) -> bool:
    return owner.__name__ in _READERS


class FirstTokenHead(Override):
    """The `forward` of such a classifier."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with reading_first_token(reads_first_token(self.module)):
            return self.stock(*args, **kwargs)


class UnknownHead(Override):
    """The `forward` of any other module around an encoder. Its first batch with padding shows whether it reads that."""

    stored = (*Override.stored, "is_tried")
    is_tried = False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        # One rank may meet padding before the others, and its extra calls would then wait for them in vain.
        if self.is_tried or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            with _during(HeadCall()):  # What a head further out reads says nothing of this one.
                return self.stock(*args, **kwargs)
        arguments = cloned((args, kwargs))
        with _during(HeadCall()) as call:
            output = self.stock(*args, **kwargs)
        if not call.computed:
            return output
        self.is_tried = True
        if (reason := self._why_not_packed(arguments, call.computed)) is None:
            return output
        remove_unpadding(self.module)
        warn_of_delay(self.module, f"computes on padding, because {reason}")
        return self.stock(*arguments[0], **arguments[1])

    def _why_not_packed(self, arguments: Any, computed: list[Tensor]) -> str | None:
        try:
            plain, filled = (self._results(arguments, computed, fills_padding=each) for each in (False, True))
            torch.testing.assert_close(filled, plain, equal_nan=True)
        except AssertionError:
            return "its outputs depend on the hidden states at padding"
        except Exception as error:
            return f"a trial call raised {type(error).__name__}: {error}"
        return None

    def _results(self, arguments: Any, computed: list[Tensor], *, fills_padding: bool) -> list[Tensor]:
        """Of an output for each token, only the part for the computed ones."""
        results = []

        def note(path: str, tensor: Tensor) -> Tensor:
            masks = [mask for mask in computed if mask.shape == tensor.shape[:2]]
            results.append(tensor[torch.stack(masks).all(0).to(tensor.device)] if masks else tensor)
            return tensor

        args, kwargs = cloned(arguments)
        call = HeadCall(fills_padding=fills_padding)
        with torch.no_grad(), evaluating(self.module), torch.random.fork_rng(devices=[]), _during(call):
            map_batch(self.stock(*args, **kwargs), note)
        return results


def warn_of_delay(model: Any, what: str) -> None:
    advice = "The results are the same, but take longer; batches of rows with similar lengths help."
    warnings.warn(f"unpad: {type(model).__name__} {what}. {advice}", FineTuneWarning, stacklevel=3)
