"""Whether a model needs its labels as an input, as one does that builds its decoder's input from them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_finetune.autograd.snapshots import leaving_no_trace
from lightning_finetune.introspect.batches import TARGET_KEY, primary_output, without_loss
from lightning_finetune.introspect.nested import map_batch, tensors_in
from lightning_finetune.introspect.signatures import (
    argument_names,
    is_from_transformers,
    takes_any_keyword,
    transformers_model,
)

_DECODER_INPUT = "decoder_input"  # _ids, _values and s_embeds


def needs_labels(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Any) -> bool:
    """Any other model is better off without them, since its own loss may refuse labels that suit the user's."""
    names = argument_names(model)
    if TARGET_KEY in names[: len(args)] or not isinstance(labels, Tensor):
        return False
    inner = transformers_model(model)
    only_passes_on = type(model).__module__.startswith("peft.") or (
        TARGET_KEY not in names and takes_any_keyword(model)
    )
    if inner is not None and (is_from_transformers(model) or only_passes_on):
        return _lacks_decoder_input(inner, [*argument_names(inner)[: len(args)], *kwargs])
    if TARGET_KEY not in names or any(map(is_lazy, model.parameters())):
        return False
    return _labels_change_the_output(model, args, kwargs, labels)


def _lacks_decoder_input(model: Any, given: list[str]) -> bool:
    takes_one = any(name.startswith(_DECODER_INPUT) for name in argument_names(model))
    return takes_one and hasattr(model, "generate") and not any(name.startswith(_DECODER_INPUT) for name in given)


def _labels_change_the_output(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Tensor) -> bool:
    given = _try_call(model, args, kwargs | {TARGET_KEY: labels})
    if not given or not given[0].dim():  # it refuses these labels, or answers them with a loss alone
        return False
    plain = _try_call(model, args, kwargs)
    if not plain or plain[0].shape != given[0].shape:
        return True
    return not torch.allclose(plain[0], given[0].to(plain[0].dtype), rtol=1e-4, atol=1e-6, equal_nan=True)


def _try_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors of the output, or none if the model refuses the call. The real call will raise what matters."""
    args, kwargs = map_batch((args, kwargs), lambda _, tensor: tensor.clone())
    with leaving_no_trace(model), _same_draws_afterwards(), torch.no_grad():
        try:
            return tensors_in(primary_output(without_loss(model(*args, **kwargs))))
        except Exception:
            return []


@contextmanager
def _same_draws_afterwards() -> Iterator[None]:
    """Teacher forcing often asks Python's generator, or numpy's."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
