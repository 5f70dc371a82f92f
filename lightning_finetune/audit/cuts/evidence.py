"""What the watched batches of one step show about the gradients that did not arrive."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.cuts.kept import Kept, KeptTensor, fault_of_kept, find_kept, is_spent, refuse_spent
from lightning_finetune.audit.cuts.messages import Why, explain, headline, no_gradient
from lightning_finetune.audit.cuts.tracer import Cut, CutTracer
from lightning_finetune.audit.findings import NO_GRADIENT, Fault, Reporter
from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.graphs import graph_ends, leaves
from lightning_finetune.autograd.inference_tensors import CACHE_SOURCES
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.autograd.watching import Call, is_compiled

_ZERO_GRADIENT_NODES = ("RoundBackward", "FloorBackward", "CeilBackward", "TruncBackward", "SignBackward")
# For each model, the weights behind what a watched call left in an attribute, by its path. It outlasts a run.
_MADE_FROM = WeakIdKeyDictionary()


class Evidence:
    """Watch a step, call `note_loss` with each loss, then ask about the parameters that got no gradient.

    Attributes:
        cuts: For each parameter, the first cut through which it shaped a loss.
        followers: The parameters into which the step wrote values that come from others.
    """

    def __init__(self, loop: Loop, reporter: Reporter) -> None:
        self._loop, self.model = loop, loop.model
        self._report = reporter.report
        self.stock: Kept | None = None
        self._carried = WeakIdKeyDictionary()
        self._tracer: CutTracer | None = None
        self._warned: set[str] = set()
        self._made_from: dict[str, set[str]] = _MADE_FROM.setdefault(loop.model, {})
        self.forget()

    def forget(self) -> None:
        """Drop what earlier losses showed."""
        self.cuts: dict[str, Cut] = {}
        self.followers: set[str] = set()
        self._caches: list[KeptTensor] = []
        self._flat: dict[str, str] = {}
        self._connected: set[str] = set()
        self._penalized: set[str] = set()
        self.has_loss = self._has_data_loss = False

    def take_stock(self, updated: Collection[int] | None) -> None:
        """For a step that is watched in several blocks: what the model keeps now is what comes from before the step.

        `updated` holds the ids of the weights that have just changed. What comes from others alone is still up to date,
        as is a generator's output after the step of its critic.
        """
        self.stock = find_kept(self.model, self._loop.prefix)
        if updated is None:
            return
        for key, item in list(self.stock.tensors.items()):
            is_computed = item.tensor.requires_grad and not item.tensor.is_leaf
            if is_computed and not any(id(leaf) in updated for leaf in leaves(graph_ends([item.tensor]), set())):
                del self.stock.tensors[key]

    @contextmanager
    def watching(self, batch: Any, run: Callable[[Call], Any], *, training: bool, is_idle: bool) -> Iterator[None]:
        """`run` is asked to make each call of a torch function."""
        kept = self.stock or find_kept(self.model, self._loop.prefix)
        unread = {path: generator for path, generator in kept.generators.items() if not is_spent(generator)}
        tracer = CutTracer(self.model, self._loop.prefix, kept.tensors if training else {}, batch, run, self._report)
        self._tracer, tracer.carried, tracer.is_idle = tracer, self._carried, is_idle
        try:
            with tracer.watching(outermost=not self._loop.is_lightning):
                yield
        finally:
            self._tracer = None
        if not self._loop.is_lightning:  # its blocks end where the loop's own code may not
            tracer.carry_over()
        refuse_spent(unread, self._report)
        if not training:
            tracer.note_caches()
        for key, item in find_kept(self.model, self._loop.prefix).tensors.items():
            if key not in kept.tensors:
                self._made_from.setdefault(item.path, set()).update(tracer.weights_cut_from(item.tensor))

    def note_loss(self, loss: Tensor, unoptimized: Callable[[set[int]], set[int]]) -> None:
        """Learn what shaped this loss. `unoptimized` picks the ids of the tensors that no optimizer holds."""
        if tracer := self._tracer:
            self.has_loss = True
            events = tracer.events_behind(loss)
            nodes: set[Node] = set()
            reached = list(leaves([loss.grad_fn or loss], nodes, _ZERO_GRADIENT_NODES))
            self._read_cuts(tracer, [event for event in events if isinstance(event, Cut)])
            self._read_graph(tracer, loss, reached, nodes)
            kept = [event for event in events if isinstance(event, KeptTensor)]
            outsiders = {id(leaf) for leaf in reached if tracer.name_of(leaf) is None}
            self._read_kept(kept, unoptimized(outsiders) if kept else set(), nodes)

    def fault_of_bare_loss(self) -> Fault:
        """Why a loss has no graph at all."""
        trainable = [name for name, parameter in self.parameters().items() if parameter.requires_grad]
        cause = "Look for torch.no_grad(), .detach() or .item() between the model and the loss."
        message = "The loss does not require grad and does not have a grad_fn: it depends on no trainable parameter.\n"
        message += cause if trainable else "Every parameter is frozen. Make those that should learn trainable."
        return self.immediate_fault(trainable) or Fault(NO_GRADIENT, message)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(name, self._loop.prefix): parameter for name, parameter in self.model.named_parameters()}

    def only_penalized(self) -> set[str]:
        """The parameters whose whole gradient comes from terms of the loss that no data went into."""
        return self._penalized - self._connected if self._has_data_loss else set()

    def cut_off(self, missing: Collection[str]) -> list[str]:
        """Those of the parameters without a gradient that shaped the loss, and that the step did not update itself."""
        return [name for name in missing if name in self.cuts and name not in self.followers]

    def immediate_fault(self, missing: Collection[str], ignored: Collection[int] = ()) -> Fault | None:
        """For a caller that waits for no later step. A part that has only a penalty's gradient proves nothing."""
        judged = [name for name, weight in self.parameters().items() if id(weight) not in ignored]
        without = {*missing, *self.only_penalized()}
        idle = [name for name in judged if name in without]
        if names := self.cut_off(idle):
            fault = self.no_gradient(names, explain([self.cuts[name] for name in names]), idle)
            return fault._replace(is_proven=any(name in missing for name in names))
        return self.other_fault(idle, judged)

    def other_fault(self, missing: list[str], among: Collection[str]) -> Fault | None:
        """What else keeps a gradient from the `missing`, or gives one `among` those that step only ever zero."""
        if flat := [name for name in self._flat if name not in self._connected and name in among]:
            cause = f"The only way to the loss leads through {self._flat[flat[0]]}(), whose gradient is always zero."
            fix = "Pass the gradient around it, as in x + (x.round() - x).detach()"
            return self.no_gradient(flat, Why(cause, fix), missing)
        unexplained = [name for name in missing if name not in self.cuts]
        if not unexplained:
            return None
        if fault := self._cache_fault(unexplained):
            return fault
        self._check_compiled(unexplained)
        return None

    def no_gradient(self, names: list[str], why: Why, idle: Collection[str] = (), steps: int = 1) -> Fault:
        """Its advice to freeze the named parameters may cover the `idle` ones too, and no other that is trainable."""
        parameters = self.parameters()
        spared = {id(parameters[name]) for name in (*names, *idle) if name in parameters}
        learners = [
            plain_name(name, self._loop.prefix)
            for name, weight in self.model.named_parameters(remove_duplicate=False)
            if weight.requires_grad and id(weight) not in spared
        ]
        return no_gradient(self._loop, names, why, learners, steps)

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

    def _cache_fault(self, missing: list[str]) -> Fault | None:
        """A cache that was filled unwatched shows only as an unused weight beside a tensor that the loss needs."""
        for cache in self._caches:
            if names := self._replaced_by(cache, missing):
                cause = f"The loss uses {cache.label} instead, which an earlier call left and which has no gradient."
                return self.no_gradient(names, Why(cause, "Compute that at each training step"))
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
        compiled = [module for module in self.model.modules() if self._loop.is_compiled or is_compiled(module)]
        hidden = {id(parameter) for module in compiled for parameter in module.parameters()}
        parameters = self.parameters()
        if names := [name for name in missing if id(parameters[name]) in hidden]:
            self._warn(names, "Run one step without torch.compile to learn whether it is unused or cut off.")

    def _warn(self, names: list[str], advice: str) -> None:
        if not self._warned.issuperset(names):
            self._warned.update(names)
            message = f"{headline(names)}\n{advice} If it is unused, freeze it."
            self._report(Fault(NO_GRADIENT, message, is_proven=False))
