"""A language model that is asked for the token it was given, or whose decoder is fed the source."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_finetune.audit.checks.check import Check, are_plain
from lightning_finetune.autograd.passing_hooks import passing_hook
from lightning_finetune.autograd.watching import is_compiled
from lightning_finetune.introspect.batches import TARGET_KEY, primary_output, without_loss
from lightning_finetune.introspect.signatures import argument_names, is_from_transformers
from lightning_finetune.introspect.sites import Site

_LEAST_TOKENS = 4


class _TargetCheck(Check):
    """The gradient of the logits shows which token each position is pushed to, however the loss is written."""

    is_for_decoders: bool

    def judge(self, model: str, site: Site, *, is_copying: bool) -> None:
        raise NotImplementedError

    @contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        with ExitStack() as hooks:
            for model in [] if self.has_reported else _language_models(self.model):
                if _has_decoder(model) == self.is_for_decoders:
                    hooks.enter_context(
                        passing_hook(model.register_forward_hook, self._after_forward, with_kwargs=True)
                    )
            yield

    def _after_forward(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        arguments: Any = dict(zip(argument_names(model), args, strict=False)) | kwargs
        given = [name for name, value in arguments.items() if value is not None]
        may_use_labels = _has_decoder(model) or not is_from_transformers(model)
        if any(name.startswith("decoder_input") for name in given) or (may_use_labels and TARGET_KEY in given):
            return
        tokens, logits = arguments.get("input_ids"), primary_output(without_loss(output))
        if are_plain(tokens, logits) and logits.requires_grad and logits.shape[:-1] == tokens.shape:
            logits.register_hook(partial(self._read_gradient, type(model).__name__, self.site_of(None), tokens))

    def _read_gradient(self, model: str, site: Site, tokens: Tensor, gradient: Tensor | None) -> None:
        if gradient is None or not are_plain(gradient):
            return
        pull, wanted = gradient.min(-1)
        tells = (pull < 0) & (tokens != tokens.roll(-1, -1))
        if tells.sum() >= _LEAST_TOKENS:
            self.judge(model, site, is_copying=bool((wanted == tokens)[tells].all()))


class UnshiftedLabels(_TargetCheck):
    name = "unshifted-labels"
    is_for_decoders = False

    def judge(self, model: str, site: Site, *, is_copying: bool) -> None:
        if is_copying:
            own_loss = "FineTuneModule(model) with no loss uses" if self.loop.is_lightning else "Or use"
            self.stop(
                f"The loss asks {model} for the very token that each position was given, so the model learns to copy "
                f"its input.\nCompare logits[:, :-1] with labels[:, 1:]. {own_loss} the model's own, which does that.",
                site,
            )


class DecoderFedSource(_TargetCheck):
    name = "decoder-fed-source"
    is_for_decoders = True

    def judge(self, model: str, site: Site, *, is_copying: bool) -> None:
        if not is_copying:
            self.warn(
                f"{model} got neither labels nor decoder_input_ids, so its decoder was fed the source in place of the "
                "target.\nPass labels to the model, also if you compute the loss yourself.",
                site,
            )


def _language_models(module: nn.Module) -> Iterator[nn.Module]:
    """The generating models of transformers, and modules that are called like them. A hook would recompile one."""
    if is_compiled(module):
        return
    if is_from_transformers(module):
        if hasattr(module, "generate"):
            yield module
        return
    if not type(module).__module__.startswith("torch.") and {"input_ids", TARGET_KEY} <= set(argument_names(module)):
        yield module
    for child in module.children():
        yield from _language_models(child)


def _has_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
