"""What an export tells its caller: the report, and the warnings."""

from dataclasses import dataclass

from lightning_finetune.export.evidence import idle_outputs
from lightning_finetune.export.job import Job
from lightning_finetune.export.planning import Outcome, Request


@dataclass(frozen=True)
class ExportReport:
    """How a file was made, how it is called, and on what it was compared with its model."""

    route: str
    max_difference: float
    varied: tuple[str, ...]
    not_varied: tuple[str, ...]
    inputs: tuple[str, ...] = ()


def report_of(outcome: Outcome) -> ExportReport:
    job = outcome.job
    idle = [f"output {index}: {state} on every input" for index, state in idle_outputs(job).items()]
    constants = [f"{constant}: fixed in the file" for constant in job.signature.constants]
    lines = dict.fromkeys(read.line for read in job.guards.guarded)
    guards = [f"sizes at which {line} takes another course: the file rejects them" for line in lines]
    not_varied = (*job.probes.not_varied, *guards, *idle, *constants)
    return ExportReport(
        outcome.written.route, outcome.written.difference, tuple(job.probes.varied), not_varied, _inputs(job)
    )


def _inputs(job: Job) -> tuple[str, ...]:
    axis_names = {dimension: axis.name for axis in job.probes.axes for dimension in axis.dimensions}
    lines = []
    for position, tensor in enumerate(job.reference.example.inputs):
        shape = ", ".join(str(axis_names.get((position, dim), size)) for dim, size in enumerate(tensor.shape))
        name, place, kind = job.signature.names[position], job.signature.places[position], str(tensor.dtype)
        lines.append(f"{name}: {kind.removeprefix('torch.')} [{shape}], passed to forward as {place}")
    return tuple(lines)


def cautions(outcome: Outcome, request: Request) -> list[str]:
    probes, name, found = outcome.job.probes, request.path.name, []
    if outcome.pinned:
        found.append(
            f"{name} takes only the example's size, {' and '.join(outcome.pinned)}, and rejects any other. "
            f"No file was right at all sizes: {outcome.why_narrow}\n"
            "Give an example of the size that you will serve. With dynamic_axes this warning goes."
        )
    if probes.bounds:
        sizes = " and ".join(f"a {probes.describe(axis)} {probes.describe_bounds(axis)}" for axis in probes.bounds)
        found.append(
            f"{name} takes only {sizes}, and rejects any other. No file was right at all sizes: {outcome.why_narrow}\n"
            "Pad or cut other inputs, or give an example of their size."
        )
    for package in outcome.job.needed_packages:
        found.append(
            f"{name} calls operators of {package}. Before loading it, import {package}, or load its library in C++ "
            "and Java."
        )
    if request.dynamic_axes is not None and (stuck := [each for each in probes.fixed if each in probes.allowed]):
        found.append(
            f"dynamic_axes lets {', '.join(map(probes.name_of, stuck))} vary, but the model took no other size there, "
            f"so {name} is verified at the example's alone.\nList every input that has to change with it."
        )
    limits = [*outcome.job.guards.limits, *filter(None, outcome.job.untried_assumptions.values())]
    if limit := min(limits, key=lambda limit: limit.number, default=None):
        place = f" at {limit.line}" if limit.line else ""
        found.append(
            f"{name} takes only sizes within the model's limit of {limit.number}{place}, and rejects those beyond, "
            "which were too large to try.\nIf you will serve such inputs, put one in check_inputs."
        )
    idle = idle_outputs(outcome.job)
    if "empty" in idle.values() or len(idle) == len(probes.typical.expected):
        states = ", ".join(f"output {index} {state}" for index, state in idle.items())
        found.append(
            f"The model gave the same on every input tried ({states}), so comparing {name} with it proves little.\n"
            "Put inputs that give real results in check_inputs."
        )
    return found
