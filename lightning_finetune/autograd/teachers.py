"""Telling a teacher, which follows another part of the model without gradients, from a part that was cut off.

A teacher proves itself by changing. What is here only decides whether to wait for that.
"""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType

import torch
from torch import Tensor

from lightning_finetune.autograd.norms import local_values
from lightning_finetune.introspect.sites import is_steady, methods_of

_SAMPLE_SIZE = 1024
_NAMED_LIKE_ONE = re.compile(r"teach|target|momentum|shadow|slow|avg|average|(^|_)ema($|_)")
_SETS_UP = re.compile(r"init|reset|setup|configure_")
_BETWEEN_STEPS = re.compile(r"on_train_(batch|epoch)_|on_before_(zero_grad|optimizer_step)|^optimizer_step$")
_WRITES_WEIGHTS = re.compile(
    r"load_state_dict|^(copy|mul|add)_$|lerp|momentum|polyak|sync(?!_dist)|update_|_update|(^|_)ema($|_)", re.IGNORECASE
)


def has_twins(weights: Iterable[Tensor], others: Iterable[Tensor]) -> bool:
    """Whether each of the weights has one of its shape among the others."""
    return not Counter(weight.shape for weight in weights) - Counter(other.shape for other in others)


def is_named_like_one(name: str) -> bool:
    return any(map(_NAMED_LIKE_ONE.search, name.lower().split(".")))


def looks_like_a_copy(part: str, weights: list[Tensor], others: list[Tensor]) -> bool:
    if is_named_like_one(part.rpartition(".")[2]):
        return True
    return all(any(_are_equal(weight, other) for other in others) for weight in weights)


def has_updater(part: str, objects: Iterable[object]) -> bool:
    """Whether a method of the objects names this part, between two steps or beside a word for writing weights."""
    attribute = part.rpartition(".")[2]
    for name, code in (function for each in objects for function in _functions_of(each)):
        words = set(_words(code))
        if attribute not in words or _SETS_UP.search(name) or is_steady(code):
            continue
        if _BETWEEN_STEPS.search(name) or {"data", "parameters"} <= words or any(map(_WRITES_WEIGHTS.search, words)):
            return True
    return False


def sample(weight: Tensor) -> Tensor:
    """Enough of a weight to see later whether it has changed."""
    return local_values(weight.detach()).flatten()[:_SAMPLE_SIZE].clone()


def _are_equal(weight: Tensor, other: Tensor) -> bool:
    is_alike = (weight.shape, weight.dtype, weight.device) == (other.shape, other.dtype, other.device)
    return is_alike and torch.equal(sample(weight), sample(other))


def _functions_of(value: object) -> list[tuple[str, CodeType]]:
    attached = [(name, member.__code__) for name, member in vars(value).items() if inspect.isfunction(member)]
    return [(code.co_name, code) for code in methods_of(type(value))] + attached


def _words(code: CodeType) -> Iterator[str]:
    yield code.co_name
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
