"""What the watched batches of one step show about the gradients that did not arrive."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.cuts.kept import KeptTensor, fault_of_kept, find_kept, is_spent, refuse_spent
from lightning_finetune.audit.cuts.messages import explain, headline, no_gradient
from lightning_finetune.audit.cuts.tracer import Cut, CutTracer
from lightning_finetune.autograd.graphs import leaves
from lightning_finetune.autograd.inference_tensors import CACHE_SOURCES
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.autograd.watching import Call, is_compiled
from lightning_finetune.errors import FineTuneWarning, GradientError

_ZERO_GRADIENT_NODES = ("RoundBackward", "FloorBackward", "CeilBackward", "TruncBackward", "SignBackward")
# For each model, the weights behind what a watched call left in an attribute, by its path. It outlasts a run.
_MADE_FROM = WeakIdKeyDictionary()


def refuse(message: str) -> None:
    raise GradientError(message)


class Evidence:
    """Watch a step, call `note_loss` with each loss, then ask about the parameters that got no gradient.

    Names are those of `model`, without the leading `prefix`. `report` gets each fault that needs no such question.

    Attributes:
        cuts: For each parameter, the first cut through which it shaped a loss.
        followers: The parameters into which the step wrote values that come from others.
    """

    def __init__(self, model: nn.Module, prefix: str = "", report: Callable[[str], None] = refuse) -> None:
        self.model = model
        self.prefix = prefix
        self._report = report
        self._tracer: CutTracer | None = None
        self._warned: set[str] = set()
        self._made_from: dict[str, set[str]] = _MADE_FROM.setdefault(model, {})
        self.forget()

    def forget(self) -> None:
        """Drop what earlier losses showed."""
        self.cuts: dict[str, Cut] = {}
        self.followers: set[str] = set()
        self._caches: list[KeptTensor] = []
        self._flat: dict[str, str] = {}
        self._connected: set[str] = set()
        self._penalized: set[str] = set()
        self._has_data_loss = False

    @contextmanager
    def watching(
        self, batch: Any = None, run: Callable[[Call], Any] = Call.run, *, training: bool = True
    ) -> Iterator[None]:
        """`run` is asked to make each call of a torch function."""
        kept = find_kept(self.model, self.prefix)
        unread = {path: generator for path, generator in kept.generators.items() if not is_spent(generator)}
        self._tracer = tracer = CutTracer(self.model, self.prefix, run, self._report)
        tracer.restart(kept.tensors if training else {}, batch)
        try:
            with tracer.watching():
                yield
        finally:
            self._tracer = None
        refuse_spent(unread, self._report)
        if not training:
            tracer.note_caches()
        for key, item in find_kept(self.model, self.prefix).tensors.items():
            if key not in kept.tensors:
                self._made_from.setdefault(item.path, set()).update(tracer.weights_cut_from(item.tensor))

    def next_step(self) -> None:
        """Start afresh without leaving `watching`."""
        self.forget()
        if self._tracer:
            self._tracer.restart(find_kept(self.model, self.prefix).tensors)

    def note_loss(self, loss: Tensor, optimized: Collection[int] = ()) -> None:
        """Learn what shaped this loss. `optimized` holds the ids of the parameters that optimizers update."""
        if tracer := self._tracer:
            events = tracer.events_behind(loss)
            nodes: set[Node] = set()
            reached = list(leaves([loss.grad_fn or loss], nodes, _ZERO_GRADIENT_NODES))
            self._read_cuts(tracer, [event for event in events if isinstance(event, Cut)])
            self._read_graph(tracer, loss, reached, nodes)
            outsiders = {id(leaf) for leaf in reached if tracer.name_of(leaf) is None and id(leaf) not in optimized}
            self._read_kept([event for event in events if isinstance(event, KeptTensor)], outsiders, nodes)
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

    def only_penalized(self) -> set[str]:
        """The parameters whose whole gradient comes from terms of the loss that no data went into."""
        return self._penalized - self._connected if self._has_data_loss else set()

    def cut_off(self, missing: Collection[str]) -> list[str]:
        """Those of the parameters without a gradient that shaped the loss, and that the step did not update itself."""
        return [name for name in missing if name in self.cuts and name not in self.followers]

    def check(self, missing: Collection[str]) -> None:
        """Raise if a parameter that is `missing` its gradient should have had one. Warn if it has only a penalty's."""
        without = {*missing, *self.only_penalized()}
        idle = [name for name in self.parameters() if name in without]
        if names := self.cut_off(idle):
            message = self.message(names, *explain([self.cuts[name] for name in names]), idle)
            if self.cut_off(missing):
                refuse(message)
            warnings.warn(message, FineTuneWarning, stacklevel=2)
        if fault := self.other_fault(idle, self.parameters()):
            refuse(fault)

    def other_fault(self, missing: list[str], among: Collection[str]) -> str | None:
        """What else keeps a gradient from the `missing`, or gives one `among` those that step only ever zero."""
        if flat := [name for name in self._flat if name not in self._connected and name in among]:
            cause = f"The only way to the loss leads through {self._flat[flat[0]]}(), whose gradient is always zero."
            fix = "Pass the gradient around it, as in x + (x.round() - x).detach()"
            return self.message(flat, cause, fix, missing)
        unexplained = [name for name in missing if name not in self.cuts]
        if not unexplained:
            return None
        if fault := self._cache_fault(unexplained):
            return fault
        self._check_compiled(unexplained)
        return None

    def message(self, names: list[str], cause: str, fix: str, idle: Collection[str] = (), steps: int = 1) -> str:
        """Its advice to freeze the named parameters may cover the `idle` ones too, and no other that is trainable."""
        parameters = self.parameters()
        spared = {id(parameters[name]) for name in (*names, *idle) if name in parameters}
        learners = [
            plain_name(name, self.prefix)
            for name, weight in self.model.named_parameters(remove_duplicate=False)
            if weight.requires_grad and id(weight) not in spared
        ]
        return no_gradient(names, cause, fix, learners, steps)

    def _read_cuts(self, tracer: CutTracer, cuts: list[Cut]) -> None:
        seen: set[Node] = set()
        # A student also reaches the loss through its teacher's update, which is not the cut to name.
        updates = set(map(id, tracer.events_in_weights()))
        for cut in sorted(cuts, key=lambda cut: id(cut) in updates):
            for name in tracer.names_behind(cut, seen):
                self.cuts.setdefault(name, cut)
        self.followers |= tracer.followers()

    def _read_graph(self, tracer: CutTracer, loss: Tensor, reached: list[Tensor], all_nodes: set[Node]) -> None:
        self._penalized.update(filter(None, map(tracer.name_of, reached)))
        if not tracer.data.holds(loss) and tracer.data.has_sources:
            return
        self._has_data_loss = True
        nodes: set[Node] = set()
        through_data = leaves([loss.grad_fn or loss], nodes, _ZERO_GRADIENT_NODES, tracer.data.penalty_terms)
        self._connected.update(filter(None, map(tracer.name_of, through_data)))
        if any(isinstance(node, BackwardCFunction) for node in all_nodes):
            self._connected.update(name for name, cut in self.cuts.items() if cut.is_in_function)
        for node in [node for node in nodes if node.name().startswith(_ZERO_GRADIENT_NODES)]:
            for name in filter(None, map(tracer.name_of, leaves([node], set()))):
                self._flat[name] = node.name().partition("Backward")[0].lower()

    def _read_kept(self, kept: list[KeptTensor], outsiders: set[int], nodes: set[Node]) -> None:
        if kept and (fault := fault_of_kept(self.model, self.parameters(), kept, outsiders, nodes)):
            self._report(fault)
        self._caches += [item for item in kept if item.tensor.is_floating_point() and not item.tensor.requires_grad]

    def _cache_fault(self, missing: list[str]) -> str | None:
        """A cache that was filled unwatched shows only as an unused weight beside a tensor that the loss needs."""
        for cache in self._caches:
            if names := self._replaced_by(cache, missing):
                cause = f"The loss uses {cache.label} instead, which an earlier call left and which has no gradient."
                return self.message(names, cause, "Compute that at each training step")
        return None

    def _replaced_by(self, cache: KeptTensor, missing: list[str]) -> list[str]:
        """Those of the unused weights that the kept tensor stands in for."""
        below = [name for name in missing if not cache.holder or name.startswith(f"{cache.holder}.")]
        if cache.tensor in CACHE_SOURCES or not cache.path:  # a call without gradients has left it
            return below
        if cache.path in self._made_from and not cache.is_saved:
            return [name for name in below if name in self._made_from[cache.path]]
        if cache.is_buffer:
            return []
        # Nothing has seen it made. Far from the unused weights it is a constant, such as class weights beside a pooler.
        depths = {name: name.removeprefix(f"{cache.holder}.").count(".") for name in below}
        if near := [name for name in below if depths[name] == 1]:
            self._warn(near, f"If '{cache.path}' was computed from it, compute that at each training step.")
        return [name for name in below if depths[name] == 0]

    def _check_compiled(self, missing: list[str]) -> None:
        compiled = [module for module in self.model.modules() if is_compiled(module)]
        hidden = {id(parameter) for module in compiled for parameter in module.parameters()}
        parameters = self.parameters()
        if names := [name for name in missing if id(parameters[name]) in hidden]:
            self._warn(names, "Run one step without torch.compile to learn whether it is unused or cut off.")

    def _warn(self, names: list[str], advice: str) -> None:
        if not self._warned.issuperset(names):
            self._warned.update(names)
            message = f"{headline(names)}\n{advice} If it is unused, freeze it."
            warnings.warn(message, FineTuneWarning, stacklevel=2)
