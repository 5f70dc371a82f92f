"""Puts the padding-free path on a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from lightning_finetune.errors import ConfigError
from lightning_finetune.unpadding.attention import PackedAttention, is_attention
from lightning_finetune.unpadding.compilation import CheckedCompilation, warn_of_eager_training
from lightning_finetune.unpadding.dropout import CheapDropout
from lightning_finetune.unpadding.encoder import PackedEncoder
from lightning_finetune.unpadding.first_token import LastLayer, layers_of
from lightning_finetune.unpadding.gelu import MarkingGelu, is_gelu
from lightning_finetune.unpadding.heads import (
    FirstTokenHead,
    TokenHead,
    UnknownHead,
    is_first_token_head,
    warn_of_delay,
)
from lightning_finetune.unpadding.linear import OneDnnLinear
from lightning_finetune.unpadding.override import (
    Model,
    Override,
    override_of,
    owner_of_forward,
    remove_override,
    remove_unpadding,
)
from lightning_finetune.unpadding.packed_call import call_packed

_ENCODERS = ("BertModel", "DistilBertModel", "RobertaModel", "XLMRobertaModel", "ElectraModel", "ModernBertModel")
# ELECTRA's pretraining has a label for each token too, but its loss goes by the mask.
_TOKEN_HEADS = ("ForMaskedLM", "ForTokenClassification", "ForCausalLM", "LMHeadModel", "BertForPreTraining")
# Their modules only pass a call on, or mask the padding.
_WRAPPERS = ("torch", "peft", "lightning", "pytorch_lightning", "lightning_finetune")


def unpad(model: Model) -> Model:
    """Make the Hugging Face encoders in `model` compute on real tokens only. Works in place, and returns `model`.

    The call, the parameters, the `state_dict` and the outputs at real tokens and at each row's first position stay as
    they are; hidden states at other padding are zeros. What cannot be served so takes the stock path, with a warning.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"unpad takes a torch.nn.Module, not a {type(model).__name__}. Load the model, and pass that."
        )
    encoders = [module for module in model.modules() if _is_known_encoder(module)]
    heads = {module: kind for module in model.modules() if (kind := _kind_of_head(module, encoders))}
    if obstacle := _find_obstacle(model, encoders, heads):
        warn_of_delay(model, f"computes on padding, because {obstacle}")
        return model
    for encoder in encoders:
        _install(encoder)
    for head, kind in heads.items():
        if is_unpadded(head):
            kind.install(head)
    return model


def is_unpadded(model: nn.Module) -> bool:
    """Whether `model` is or holds an encoder that `unpad` serves."""
    return any(isinstance(override_of(module), PackedEncoder) for module in model.modules())


@contextmanager
def compiled_for_training(model: nn.Module, *, replay: bool) -> Iterator[None]:
    """Compile each packed encoder in `model` as one graph, or else the model as far as it goes.

    `replay` adds CUDA graphs. Their gradients lie in memory that the next call uses again, so they cannot accumulate.
    """
    overrides = [each for each in map(override_of, model.modules()) if isinstance(each, PackedEncoder)]
    with ExitStack() as until_the_end:
        for encoder in overrides:
            encoder.compiled = CheckedCompilation(call_packed, encoder.module, whole_graph=True, replay=replay)
            until_the_end.callback(setattr, encoder, "compiled", None)
        if not overrides and "forward" in vars(model):
            warn_of_eager_training("the model's forward is not plain Python, as in a TorchScript archive")
        elif not overrides:
            model.forward = forward = Override(model)
            forward.compiled = CheckedCompilation(forward.stock, model, whole_graph=False, replay=replay)
            until_the_end.callback(remove_override, model)
        yield


def _is_known_encoder(module: nn.Module) -> bool:
    """True also for a subclass, such as FSDP's, as long as the `forward` is transformers' own."""
    owner = owner_of_forward(module)
    return owner.__name__ in _ENCODERS and owner.__module__.startswith("transformers.models.")


def _kind_of_head(module: nn.Module, encoders: list[Any]) -> type[Override] | None:
    """None unless the module holds one of the encoders, and may read its hidden states at padding."""
    owner = owner_of_forward(module)
    if module in encoders or owner.__module__.partition(".")[0] in _WRAPPERS:
        return None
    within = {owner_of_forward(part).__module__ for part in module.modules() if part in encoders}
    if owner.__module__ in within and is_first_token_head(owner):
        return FirstTokenHead
    if owner.__module__ in within:
        return TokenHead if owner.__name__.endswith(_TOKEN_HEADS) else None
    return UnknownHead if within else None


def _find_obstacle(model: nn.Module, encoders: list[Any], heads: dict[nn.Module, type[Override]]) -> str | None:
    if not encoders:
        return f"it holds none of transformers' encoders {', '.join(_ENCODERS)}"
    if any(cls.__name__.endswith("ForQuestionAnswering") for module in model.modules() for cls in type(module).__mro__):
        return "the loss of question answering reads the padding too"
    for encoder in encoders:
        if getattr(encoder.config, "is_decoder", False) or getattr(encoder.config, "is_causal", False):
            return "it is set up as a decoder"
        if encoder.config.chunk_size_feed_forward:
            return "its config sets chunk_size_feed_forward"
    needed = [*encoders, *(head for head, kind in heads.items() if kind is not FirstTokenHead)]
    if any("forward" in vars(module) and override_of(module) is None for module in needed):
        return "something else has replaced its forward (call unpad first)"
    return None


def _install(encoder: nn.Module) -> None:
    PackedEncoder.install(encoder)
    for layer in layers_of(encoder)[-1:]:
        LastLayer.install(layer)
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
        packed: Any = override_of(encoder)
        if packed.kernel_on(weights[0].device) is None:
            remove_unpadding(encoder)
