"""Rows of a batch that sway each other, because a layer or a reshape takes them for something else."""

import gc
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.checks.check import Check, are_plain
from lightning_finetune.audit.checks.loaders import running_loaders
from lightning_finetune.audit.checks.model.row_axis import RESHAPES, RowAxis, batch_axis_of_rnn
from lightning_finetune.audit.checks.row_log import tensors_by_path
from lightning_finetune.audit.checks.tokens import padded_tokens_of
from lightning_finetune.autograd.graphs import nodes_behind
from lightning_finetune.autograd.watching import RNN_FUNCTIONS, Call
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.sites import Site

_BATCHES = 2
_READINGS_TO_KEEP = 8  # a validation may run with gradients on
_PERMUTE = "A view or reshape keeps the order of the elements. Move the axes with permute or transpose first."


class _Suspect(NamedTuple):
    node: Any
    site: Site
    problem: str
    fix: str
    is_scrambled: bool = False
    sequences: int | None = None
    """How many sequences a layer takes it for."""


class _Reading(RowAxis):
    """The step as it looks if the rows are along one axis of an input."""

    def __init__(self, source: Tensor, others: list[Tensor], axis: int) -> None:
        super().__init__([each for each in others if each.shape[: axis + 1] == source.shape[: axis + 1]], axis)
        self.axis = axis
        self.other_length = source.shape[1 - axis] if _may_be_time_first(source) else None
        self.is_padded = False
        self.suspects: list[_Suspect] = []
        self.in_data = WeakIdKeyDictionary()
        """The scrambled tensors that have met no weight yet, with their suspects."""
        self.features = WeakIdKeyDictionary()
        """The tensors whose last axis comes from a layer's weight, and so holds no rows however long it is."""

    @cached_property
    def is_batched(self) -> bool:
        """Whether a running loader makes batches of that many rows."""
        gc.collect()  # those of earlier loops
        sizes = {loader.batch_size for loader in running_loaders().values()} - {None}
        return self.rows in sizes and self.other_length not in sizes

    def follow(self, call: Call, result: Any) -> None:
        super().follow(call, result)
        first = call.argument(0, "input")
        if self.place_of(first) and self.place_of(result):
            is_from_a_layer = call.name == "linear" and isinstance(call.argument(1, "weight"), nn.Parameter)
            is_alone = len(tensors_in((call.args, call.kwargs))) == 1
            if is_from_a_layer or (is_alone and first in self.features and first.shape == result.shape):
                self.features[result] = True


class RowsMix(Check):
    """The rows are along the first or the second axis of the input. It follows both, and the answers tell which.

    Only a recurrence, attention, a softmax or a reshape is blamed. Sums and products over the rows are what batch norm,
    in-batch negatives and graphs are made of.
    """

    name = "rows-mix"

    _batches = 0
    _readings: tuple[_Reading, ...] = ()
    _answers: Tensor | None = None
    _has_loss = False

    def before_batch(self, batch: Any, stage: str) -> None:
        if stage != "training" or self._batches >= _BATCHES or self.has_reported:
            return
        tensors = [tensor for tensor in tensors_by_path(batch).values() if not tensor.grad_fn]
        source = max(tensors, key=Tensor.numel, default=None)
        if source is not None and len(source) > 1:
            axes = [axis for axis in range(1 + _may_be_time_first(source)) if source.shape[axis] > 1]
            readings = (_Reading(source, tensors, axis) for axis in axes)
            self._readings = (*self._readings, *readings)[-_READINGS_TO_KEEP:]

    def after_call(self, call: Call, result: Any) -> None:
        first, output = call.argument(0, "input"), next(iter(tensors_in(result)), None)
        if not self._readings or output is None:
            return
        for reading in self._readings:
            reading.follow(call, result)
            if not (isinstance(first, Tensor) and are_plain(output)):
                continue
            suspect = reading.in_data.get(first)
            if place := reading.place_of(first):
                reading.is_padded |= [(tokens.is_time_first, 1) for tokens in padded_tokens_of(call)] == [place]
                suspect = suspect or _suspect(call, first, output, reading, place.axis)
            if suspect and output.grad_fn:
                reading.suspects += [suspect._replace(node=each.grad_fn) for each in tensors_in(result) if each.grad_fn]
            elif suspect and suspect.is_scrambled:
                reading.in_data[output] = suspect
        if call.name.endswith(("_loss", "cross_entropy", "_with_logits")) and are_plain(first) and first.requires_grad:
            self._answers, self._has_loss = first, True
        elif not self._has_loss and _applies_weights(call, output):
            self._answers = output

    def before_backward(self, loss: Tensor) -> None:
        if (answers := self._answers) is None:
            return
        readings = [reading for reading in self._readings if reading.is_padded] or self._readings
        shown = (each for reading in readings for each in reading.suspects if _is_shown(reading, each, answers))
        if suspect := next((each for each in shown if each.node in nodes_behind(loss)), None):
            self.warn(
                f"{suspect.site.part}{suspect.site.at} {suspect.problem}, so a row's answer depends on the other rows "
                f"of its batch.\n{suspect.fix}",
                suspect.site,
            )

    def after_batch(self) -> None:
        self._batches += 1
        self._readings, self._answers, self._has_loss = (), None, False


def _may_be_time_first(source: Tensor) -> bool:
    return source.dim() > (2 if source.is_floating_point() else 1)


def _applies_weights(call: Call, output: Tensor) -> bool:
    """Where the loss is written by hand, the last such call gives the answers."""
    inputs = tensors_in((call.args, call.kwargs))
    is_weight = [isinstance(tensor, nn.Parameter) for tensor in inputs]
    return output.dim() > 0 and any(is_weight) and not is_weight[0]


def _suspect(call: Call, given: Tensor, output: Tensor, reading: _Reading, axis: int) -> _Suspect | None:
    shape = list(given.shape)
    holds_more = shape[axis] > reading.rows

    def found(problem: str, fix: str, **details: Any) -> _Suspect:
        return _Suspect(output.grad_fn, call.site(), problem, fix, **details)

    if call.name in RESHAPES and _is_scrambled(given, output, reading):
        return found(f"reshapes {shape} to {list(output.shape)}, across the rows", _PERMUTE, is_scrambled=True)
    if call.name == "linear" and holds_more and axis == given.dim() - 1 and reading.rows in shape[:-1]:
        return found(f"gets {shape} from a reshape across the rows", _PERMUTE, is_scrambled=True)
    if call.name in ("softmax", "log_softmax") and _softmax_axis(call, given) == axis and not holds_more:
        width = given.numel() // reading.rows
        pairs_rows = given.dim() == 2 and width % reading.rows == 0 and given not in reading.features
        if width > 1 and not pairs_rows:  # else it ranks the rows, or they are each other's negatives
            fix = "Pass the axis of the classes or positions, such as dim=-1."
            return found(f"takes a {call.name} of {shape} over the batch (dim={axis})", fix)
    is_attention = call.name == "scaled_dot_product_attention" and given.shape == call.argument(1, "key").shape
    if is_attention and axis == given.dim() - 2 and not (holds_more or reading.axis):
        # Its other axes may all be heads, as over the nodes of one graph.
        sequences = reading.other_length if reading.other_length in shape[:axis] else 1
        fix = "Pass it [rows, heads, positions, features]: it attends along the last axis but one."
        return found(f"takes the {reading.rows} rows for the positions of a sequence", fix, sequences=sequences)
    if _time_axis(call) == axis:
        sequences = shape[1 - axis] if given.dim() == 3 else 1
        if holds_more and sequences == reading.rows:
            return found(f"gets {shape} from a reshape across the rows", _PERMUTE, is_scrambled=True)
        if not holds_more:
            fix = f"Create the layer with batch_first={not reading.axis}, or move the axes of its input to suit it."
            if sequences == 1:
                fix = "Pass it [rows, positions, features], and create the layer with batch_first=True."
            return found(f"takes the {reading.rows} rows for the positions of a sequence", fix, sequences=sequences)
    return None


def _softmax_axis(call: Call, given: Tensor) -> int:
    axis = call.argument(1, "dim")
    return int(given.dim() not in (0, 1, 3)) if axis is None else int(axis % given.dim())


def _time_axis(call: Call) -> int | None:
    if call.name == "multi_head_attention_forward":
        return 0 if len(call.args[1]) == len(call.args[0]) else None  # else the rows are only queries
    batch_axis = batch_axis_of_rnn(call) if call.name in RNN_FUNCTIONS else None
    return None if batch_axis is None else 1 - batch_axis


def _is_scrambled(given: Tensor, output: Tensor, reading: _Reading) -> bool:
    """Whether a leading axis poses as the rows, which have not just been split into groups."""
    if place := reading.place_of(output):
        is_new = len(output) == reading.rows != len(given)
        return is_new and place.axis > 0 and place.step == 1 and output.shape[place.axis] == len(given) > reading.rows
    strides = {prod(output.shape[axis:]) for axis in range(output.dim() + 1)}
    stride = reading.stride(given)
    return reading.rows in output.shape[:2] and not {stride, stride * reading.rows} <= strides


def _is_shown(reading: _Reading, suspect: _Suspect, answers: Tensor) -> bool:
    """Whether the rows really are where this reading has them."""
    has_one_for_each = answers.shape[:1] == (reading.rows,)
    if suspect.is_scrambled:
        return has_one_for_each and reading.other_length != reading.rows
    place = reading.place_of(answers)
    if place is None:
        return False
    has_no_positions = reading.other_length not in answers.shape[1 : -1 if answers in reading.features else None]
    if has_one_for_each and has_no_positions and place.axis == 0 and suspect.sequences != 1:
        return True
    # With answers for each position, or for a single sequence, the calls are those of a sound time-first model.
    if reading.axis or reading.other_length == reading.rows:
        return reading.is_padded
    return reading.is_padded or reading.is_batched
