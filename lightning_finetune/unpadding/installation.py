"""Puts the padding-free path on a model, and takes it off."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import nn

from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.unpadding.attention import PackedAttention, is_attention
from lightning_finetune.unpadding.compilation import CheckedCompilation, CompiledForward, warn_of_eager_training
from lightning_finetune.unpadding.dropout import CheapDropout
from lightning_finetune.unpadding.encoder import PackedEncoder
from lightning_finetune.unpadding.gelu import MarkingGelu, is_gelu
from lightning_finetune.unpadding.linear import OneDnnLinear
from lightning_finetune.unpadding.override import override_of, remove_override
from lightning_finetune.unpadding.packed_call import call_packed

Model = TypeVar("Model", bound=nn.Module)

_FAMILY_OF_CLASS = {
    "BertModel": "BERT",
    "DistilBertModel": "DistilBERT",
    "RobertaModel": "RoBERTa",
    "XLMRobertaModel": "XLM-R",
    "ElectraModel": "ELECTRA",
    "ModernBertModel": "ModernBERT",
}


def unpad(model: Model) -> Model:
    """Make the Hugging Face encoders in `model` compute on real tokens only. Works in place, and returns `model`.

    The call, the parameters, the `state_dict` and the outputs at real tokens and at each row's first position stay as
    they are; hidden states at other padding are zeros. A model that cannot be served is left alone, with a warning.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"unpad takes a torch.nn.Module, not a {type(model).__name__}. Load the model, and pass that."
        )
    encoders = [module for module in model.modules() if _is_known_encoder(module)]
    obstacle = _find_obstacle(model, encoders)
    if obstacle is None:
        for encoder in encoders:
            _install(encoder)
    else:
        warnings.warn(
            f"unpad: {type(model).__name__} computes on padding, because {obstacle}. "
            "The results are the same, but take longer; batches of rows with similar lengths help.",
            FineTuneWarning,
            stacklevel=2,
        )
    return model


def is_unpadded(model: nn.Module) -> bool:
    """Whether `model` is or holds an encoder that `unpad` serves."""
    return any(isinstance(override_of(module), PackedEncoder) for module in model.modules())


def remove_unpadding(model: Model) -> Model:
    """Make `model` the stock model again. Works in place, and returns `model`."""
    for module in model.modules():
        remove_override(module)
    return model


@contextmanager
def compiled_for_training(model: nn.Module, *, replay: bool) -> Iterator[None]:
    """Compile each packed encoder in `model` as one graph, or else the model as far as it goes.

    `replay` adds CUDA graphs. Their gradients lie in memory that the next call uses again, so they cannot accumulate.
    """
    overrides: list[Any] = [each for each in map(override_of, model.modules()) if isinstance(each, PackedEncoder)]
    with ExitStack() as until_the_end:
        for encoder in overrides:
            encoder.compiled = CheckedCompilation(call_packed, encoder.module, whole_graph=True, replay=replay)
            until_the_end.callback(setattr, encoder, "compiled", None)
        if not overrides and "forward" in vars(model):
            warn_of_eager_training("the model's forward is not plain Python, as in a TorchScript archive")
        elif not overrides:
            model.forward = forward = CompiledForward(model)
            forward.compiled = CheckedCompilation(forward.stock, model, whole_graph=False, replay=replay)
            until_the_end.callback(remove_override, model)
        yield


def _is_known_encoder(module: nn.Module) -> bool:
    """True also for a subclass, such as FSDP's, as long as the `forward` is transformers' own."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return owner.__name__ in _FAMILY_OF_CLASS and owner.__module__.startswith("transformers.models.")


def _find_obstacle(model: nn.Module, encoders: list[Any]) -> str | None:
    if not encoders:
        return f"it holds none of transformers' {', '.join(_FAMILY_OF_CLASS.values())} encoders"
    if any(cls.__name__.endswith("ForQuestionAnswering") for module in model.modules() for cls in type(module).__mro__):
        return "the loss of question answering reads the padding too"
    for encoder in encoders:
        if getattr(encoder.config, "is_decoder", False) or getattr(encoder.config, "is_causal", False):
            return "it is set up as a decoder"
        if encoder.config.chunk_size_feed_forward:
            return "its config sets chunk_size_feed_forward"
        if "forward" in vars(encoder) and override_of(encoder) is None:
            return "something else has replaced its forward (call unpad first)"
    return None


def _install(encoder: nn.Module) -> None:
    PackedEncoder.install(encoder)
    for module in encoder.modules():
        if type(module) is nn.Linear:
            OneDnnLinear.install(module)
        elif type(module) is nn.Dropout:
            CheapDropout.install(module)
        elif is_gelu(module):
            MarkingGelu.install(module)
        elif is_attention(module):
            PackedAttention.install(module)
    # Weights that are sharded or not yet loaded cannot run now, so their check waits for the first call.
    weights = list(encoder.parameters())
    if all(type(weight) is nn.Parameter and not weight.is_meta for weight in weights):
        packed = override_of(encoder)
        assert isinstance(packed, PackedEncoder)
        if packed.kernel_on(weights[0].device) is None:
            remove_unpadding(encoder)
