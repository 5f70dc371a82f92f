"""Deciding whether the gradients that did not arrive are a fault, and saying which."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import takewhile

from torch import Tensor, nn
from torch.autograd.graph import Node

from lightning_finetune.autograd.cuts import CACHE, CHECKPOINT, INFERENCE_MODE, NO_GRAD, SCRIPT, Cut, CutTracer
from lightning_finetune.autograd.graphs import leaves
from lightning_finetune.autograd.kept import (
    CACHE_SOURCES,
    KeptTensor,
    find_kept,
    is_spent,
    memory_of,
    refuse_spent,
    trainable_memory,
    viewed_weight,
)
from lightning_finetune.autograd.parameters import plain_name, some_of
from lightning_finetune.autograd.provenance import computed_from
from lightning_finetune.autograd.watching import Site, is_compiled
from lightning_finetune.errors import FineTuneWarning, GradientError

_ZERO_GRADIENT_NODES = ("RoundBackward", "FloorBackward", "CeilBackward", "TruncBackward", "SignBackward")


class GradientAudit:
    """Watch a step, call `note_loss` with each loss, then `check` the parameters that got no gradient.

    Names are those of `model`, without the leading `prefix`.
    """

    def __init__(self, model: nn.Module, prefix: str = "") -> None:
        self.model = model
        self.prefix = prefix
        self._tracer: CutTracer | None = None
        self._warned: set[str] = set()
        self.forget()

    def forget(self) -> None:
        """Drop what earlier losses showed."""
        self._cuts: dict[str, Cut] = {}
        self._caches: list[KeptTensor] = []
        self._flat: dict[str, str] = {}
        self._connected: set[str] = set()

    @contextmanager
    def watching(self, *, training: bool = True) -> Iterator[None]:
        kept = find_kept(self.model, self.prefix)
        unread = {path: generator for path, generator in kept.generators.items() if not is_spent(generator)}
        self._tracer = tracer = CutTracer(self.model, self.prefix, kept.tensors if training else {})
        try:
            with tracer.watching():
                yield
        finally:
            self._tracer = None
        refuse_spent(unread)
        if not training:
            tracer.note_caches()

    def next_step(self) -> None:
        """Start afresh without leaving `watching`."""
        self.forget()
        if self._tracer:
            self._tracer.restart(find_kept(self.model, self.prefix).tensors)

    def note_loss(self, loss: Tensor, optimized: Collection[int] = ()) -> None:
        """Learn what shaped this loss. `optimized` holds the ids of the parameters that optimizers update."""
        if tracer := self._tracer:
            events = tracer.events_behind(loss)
            seen: set[Node] = set()
            for cut in events:
                for name in tracer.names_behind(cut, seen) if isinstance(cut, Cut) else ():
                    self._cuts.setdefault(name, cut)  # type: ignore[arg-type]
            self._read_graph(tracer, loss, [event for event in events if isinstance(event, KeptTensor)], optimized)
        if not loss.requires_grad:
            trainable = [name for name, parameter in self.parameters().items() if parameter.requires_grad]
            self.check(trainable)
            cause = "Look for torch.no_grad(), .detach() or .item() between the model and the loss."
            raise GradientError(
                "The loss does not require grad and does not have a grad_fn: it depends on no trainable parameter.\n"
                + (cause if trainable else "Every parameter is frozen. Make those that should learn trainable.")
            )

    def parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(name, self.prefix): parameter for name, parameter in self.model.named_parameters()}

    def check(self, missing: list[str], among: Collection[str] | None = None) -> None:
        """Raise if one of the `missing` parameters is cut off, or one `among` those that step only ever gets zero."""
        if cut_off := [name for name in missing if name in self._cuts]:
            raise _no_gradient(cut_off, *_explain([self._cuts[name] for name in cut_off]))
        flat = [name for name in self._flat if name not in self._connected and (among is None or name in among)]
        if flat:
            cause = f"The only way to the loss leads through {self._flat[flat[0]]}(), whose gradient is always zero."
            raise _no_gradient(flat, cause, "Pass the gradient around it, as in x + (x.round() - x).detach()")
        if missing:
            self._check_caches(missing)
            self._check_compiled(missing)

    def _read_graph(self, tracer: CutTracer, loss: Tensor, kept: list[KeptTensor], optimized: Collection[int]) -> None:
        nodes: set[Node] = set()
        reached = list(leaves([loss.grad_fn or loss], nodes, _ZERO_GRADIENT_NODES))
        self._connected.update(filter(None, map(tracer.name_of, reached)))
        for node in [node for node in nodes if node.name().startswith(_ZERO_GRADIENT_NODES)]:
            for name in filter(None, map(tracer.name_of, leaves([node], set()))):
                self._flat[name] = node.name().partition("Backward")[0].lower()
        outsiders = {id(leaf) for leaf in reached if tracer.name_of(leaf) is None and id(leaf) not in optimized}
        weights = trainable_memory(self.model) if kept else set()
        for item in kept:
            weight = viewed_weight(item.tensor)
            if id(item.tensor if weight is None else weight) in outsiders:
                raise GradientError(
                    f"'{item.path}' gets a gradient, but it is not a parameter of the model, so nothing updates it.\n"
                    "Register it (nn.Parameter, nn.ParameterList, nn.ModuleList), look it up inside forward if the "
                    "model's own has been replaced, or set requires_grad=False."
                )
            if weight is None and (item.tensor.grad_fn in nodes or self._is_outdated(item)):
                raise GradientError(
                    f"'{item.path}' was computed from trainable weights before this step, and the loss still uses "
                    "it, so it does not follow the weights as they change.\n"
                    "Compute it inside forward at each training step, or detach() it if it is meant as a constant."
                )
            if not item.tensor.requires_grad and memory_of(item.tensor) in weights:
                raise GradientError(
                    f"The loss uses {item.label}, a detached view of a trainable weight, which passes no gradient.\n"
                    "Keep the parameter itself. If no gradient is meant to pass, call detach() inside forward."
                )
            if item.tensor.is_floating_point() and not item.tensor.requires_grad:
                self._caches.append(item)

    def _is_outdated(self, item: KeptTensor) -> bool:
        """Whether validation computed it from weights that still train, and this step has not replaced it."""
        # Saved state, and a single number such as the validation loss, are taken to be meant as constants.
        if item.is_saved or not item.tensor.is_floating_point() or not item.tensor.dim():
            return False
        sources = CACHE_SOURCES.get(item.tensor, ())
        parameters = self.parameters() if sources else {}
        still_train = any(name in parameters and parameters[name].requires_grad for name in sources)
        return still_train and id(item.tensor) in find_kept(self.model).tensors

    def _check_caches(self, missing: list[str]) -> None:
        """A cache that was filled unwatched shows only as an unused weight beside a tensor that the loss needs."""
        for cache in self._caches:
            below = [name for name in missing if not cache.holder or name.startswith(f"{cache.holder}.")]
            was_made_by_a_call = cache.tensor in CACHE_SOURCES or not cache.path
            if not below or (cache.is_saved and not was_made_by_a_call):
                continue
            sources = self._sources_of(cache)
            if sources is not None:
                certain = [name for name in below if _attribute(name, cache.holder) in sources]
            else:
                certain = [name for name in below if was_made_by_a_call or name.rpartition(".")[0] == cache.holder]
            if certain:
                cause = f"The loss uses {cache.label} instead, which an earlier call left and which has no gradient."
                raise _no_gradient(certain, cause, "Compute that at each training step")
            if not cache.is_saved and (sources is None or was_made_by_a_call):
                self._warn(below, f"If '{cache.path}' was computed from it, compute that at each training step.")

    def _sources_of(self, cache: KeptTensor) -> set[str] | None:
        holders = {plain_name(name, self.prefix): module for name, module in self.model.named_modules()}
        return computed_from(holders[cache.holder], _attribute(cache.path, cache.holder)) if cache.path else None

    def _check_compiled(self, missing: list[str]) -> None:
        compiled = [module for module in self.model.modules() if is_compiled(module)]
        hidden = {id(parameter) for module in compiled for parameter in module.parameters()}
        parameters = self.parameters()
        if names := [name for name in missing if id(parameters[name]) in hidden]:
            self._warn(names, "Run one step without torch.compile to learn whether it is unused or cut off.")

    def _warn(self, names: list[str], advice: str) -> None:
        if not self._warned.issuperset(names):
            self._warned.update(names)
            message = f"{_headline(names)}\n{advice} If it is unused, freeze it."
            warnings.warn(message, FineTuneWarning, stacklevel=2)


def _attribute(path: str, holder: str) -> str:
    """The attribute of the module `holder` through which the path leads."""
    return re.split(r"[.\[]", path.removeprefix(holder).lstrip("."))[0]


def _common_part(names: list[str]) -> str:
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _headline(names: list[str]) -> str:
    return f"{some_of(names)} {'is' if len(names) == 1 else 'are'} trainable but got no gradient."


def _no_gradient(names: list[str], cause: str, fix: str) -> GradientError:
    first = [name for name in names if name.partition(".")[0] == names[0].partition(".")[0]]
    pattern = first[0] if len(first) == 1 else f"{_common_part(first)}.*"
    return GradientError(
        f'{_headline(names)}\n{cause}\n{fix} to train it, or freeze it: Unfreeze({{"{pattern}": None}}).'
    )


def _explain(cuts: list[Cut]) -> tuple[str, str]:
    """The cause and the fix of the first cut."""
    kind, site = cuts[0].kind, cuts[0].site
    if kind in (NO_GRAD, INFERENCE_MODE, CHECKPOINT):
        modules = list(dict.fromkeys(cut.site.module for cut in cuts if cut.kind == kind))
        site = Site(_common_part(modules) or site.module, site.line)
    if kind in (NO_GRAD, INFERENCE_MODE):
        return f"{site.part} ran under {kind}{site.at}.", f"Remove {kind[len('torch.') : -len('()')]}"
    if kind == CHECKPOINT:
        cause = f"{site.part} ran in a reentrant checkpoint{site.at}, which gives no gradient if no input needs one."
        return cause, "Pass use_reentrant=False"
    if kind == CACHE:
        cause = f"{site.part} uses a result{site.at} that an earlier validation, test or prediction computed from it."
        return cause, "Compute that result at each training step"
    if kind == SCRIPT:
        return f"{site.part} is TorchScript code that detaches it or uses no_grad.", "Script it without that"
    name = kind.strip("_")
    return f"{site.part} passed the value through `{name}`{site.at}, which drops the gradient.", f"Do without `{name}`"
