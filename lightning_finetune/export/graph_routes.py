"""Capturing with torch.export, and the ways to a .pt2 file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from lightning_finetune.export.assumptions import probe_beyond_assumptions
from lightning_finetune.export.diagnosis import RouteError, line_of
from lightning_finetune.export.formulas import FormulaTooLongError, FormulaWatch
from lightning_finetune.export.job import Job, NotApplicableError, Route
from lightning_finetune.export.probes import NO_BOUND
from lightning_finetune.export.reference import Probe
from lightning_finetune.export.signature import Inputs, with_signature
from lightning_finetune.export.unpacked import packing_replaced
from lightning_finetune.export.writing import save_program
from lightning_finetune.torchscript.dependence import SIZES
from lightning_finetune.torchscript.python_reads import Read
from lightning_finetune.torchscript.trace_patches import builtins_following_tensors

Save = Callable[[Job, Any, Path], None]


@contextmanager
def recurrent_lengths_left_open() -> Iterator[None]:
    """Keep torch.export from unrolling an LSTM or a GRU, which would fix its length."""
    from torch.export import _patches

    def forget_kernels() -> None:
        # An operator remembers the decomposition of its first export, whatever is registered later.
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            operator._dispatch_cache.clear()

    forget_kernels()
    try:
        with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
            yield
    finally:
        forget_kernels()


def axis_names(job: Job) -> list[dict[int, str]]:
    """For each input, the names of the dimensions that vary."""
    names: list[dict[int, str]] = [{} for _ in job.signature.names]
    for axis in job.probes.axes:
        for position, dim in axis.dimensions:
            names[position][dim] = axis.name
    return names


def _has_something_to_rewrite(job: Job) -> bool:
    return job.packs or any(read.conversion in ("__len__", "__int__", "__float__") for read in job.reads)


def _watched(job: Job, inputs: Inputs) -> FormulaWatch:
    """Declare the bounds, which a .pt2 file then checks."""
    for (position, dim), (lowest, highest) in job.probes.bounds_of_dimensions.items():
        torch._check(inputs[position].size(dim) >= lowest)
        if highest != NO_BOUND:
            torch._check(inputs[position].size(dim) <= highest)
    return FormulaWatch()


@cache
def _start_autograd() -> None:
    """torch.export registers a made-up GPU where there is none.

    If autograd first ran after that, it would start a thread for it, and no process forked later could train.
    """
    if not torch.accelerator.is_available():
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):  # This may be such a fork.
            number = torch.zeros((), device="cpu", requires_grad=True)
            torch.autograd.grad(number + 1, number)


def _program(job: Job, probe: Probe, *, rewrite: bool) -> Any:
    _start_autograd()
    model = job.fresh_model()
    with ExitStack() as stack:
        stack.enter_context(recurrent_lengths_left_open())
        if rewrite:
            stack.enter_context(packing_replaced(model))
            stack.enter_context(builtins_following_tensors(job.namespaces()))
        shapes = tuple(dict.fromkeys(names, torch.export.Dim.AUTO) for names in axis_names(job))
        inputs = tuple(tensor.clone() for tensor in probe.inputs)
        entry = with_signature(model, job.signature, around=partial(_watched, job))
        try:
            return torch.export.export(entry, inputs, dynamic_shapes=shapes, strict=False)
        except FormulaTooLongError as error:
            job.obstacle_to_graphs = str(error)
            raise RouteError(str(error), line=line_of(error)) from None


def _write(save: Save, job: Job, probe: Probe, path: Path, *, rewrite: bool) -> Sequence[Read]:
    if rewrite and not _has_something_to_rewrite(job):
        raise NotApplicableError
    program = _program(job, probe, rewrite=rewrite)
    probe_beyond_assumptions(job, program, probe, file_checks_all=path.suffix == ".pt2")
    save(job, program, path)
    # torch.export may have baked in a read of sizes. One of values it keeps open, or refuses.
    return [read for read in job.scout(probe, keep_numbers=rewrite).reads if read.depends_on == SIZES]


def _write_from_size_one(save: Save, job: Job, probe: Probe, path: Path) -> Sequence[Read]:
    """Keep torch.export from assuming that each size is at least 2, and that no slice reaches its end."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return _write(save, job, probe, path, rewrite=_has_something_to_rewrite(job))


def _unless_hopeless(write: Callable[..., Sequence[Read]], job: Job, probe: Probe, path: Path) -> Sequence[Read]:
    if job.holds_torchscript:
        raise RouteError("it cannot take TorchScript code, such as an archive from load_torchscript")
    if job.obstacle_to_graphs:
        raise RouteError(job.obstacle_to_graphs)
    return write(job, probe, path)


def routes_through_torch_export(save: Save) -> tuple[Route, ...]:
    writers = {
        "torch.export": partial(_write, save, rewrite=False),
        "torch.export with rewrites": partial(_write, save, rewrite=True),
        "torch.export from size 1": partial(_write_from_size_one, save),
    }
    return tuple(Route(name, partial(_unless_hopeless, write)) for name, write in writers.items())


def _keep_only_the_model(program: Any) -> None:
    """Take out the paths of this machine, the example's values, and the buffers that are never read."""
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    # With no example at all, the loaded file would not check the sizes of its inputs.
    program.example_inputs = tuple(map(torch.zeros_like, program.example_inputs[0])), {}
    specs = program.graph_signature.input_specs
    for node, spec in list(zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)):
        if spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR) and not node.users:
            program.graph.erase_node(node)
            specs.remove(spec)
            for stored in (program.state_dict, program.constants):
                stored.pop(spec.target, None)
    program.graph_module.recompile()


def _save_pt2(job: Job, program: Any, path: Path) -> None:
    _keep_only_the_model(program)
    job.note_operators(lambda: program.graph)
    save_program(program, path)


PT2_ROUTES = routes_through_torch_export(_save_pt2)
