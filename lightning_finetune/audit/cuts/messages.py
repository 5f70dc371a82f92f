"""What to say about parameters that are cut off from the loss."""

import glob
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

from lightning_finetune.audit.cuts.tracer import CACHE, CHECKPOINT, INFERENCE_MODE, NO_GRAD, SCRIPT, Cut
from lightning_finetune.audit.findings import NO_GRADIENT, Fault
from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.parameters import some_of
from lightning_finetune.introspect.sites import Line, Site

_SWITCHES = {NO_GRAD: "no_grad", INFERENCE_MODE: "inference_mode"}


class Why(NamedTuple):
    cause: str
    fix: str
    line: Line | None = None


def headline(names: list[str]) -> str:
    return f"{some_of(names)} {'is' if len(names) == 1 else 'are'} trainable but got no gradient."


def no_gradient(loop: Loop, names: list[str], why: Why, learners: Collection[str], steps: int) -> Fault:
    """`learners` are all names of the parameters that the suggested patterns must leave alone."""
    patterns = [f'"{pattern}"' for pattern in _patterns_for(names, learners)]
    schedule = ", ".join(f"{pattern}: None" for pattern in patterns)
    allow = loop.how_to_allow(f"ignore=[{', '.join(patterns)}]")
    freeze = f"Unfreeze({{{schedule}}})" if loop.is_lightning else "requires_grad_(False)"
    fix = f"{why.fix} to train it, or freeze it: {freeze}." if learners else f"{why.fix} to train it."
    waited = f"Nothing has changed it in {steps} steps. " if steps > 1 else ""
    return Fault(NO_GRADIENT, f"{headline(names)}\n{why.cause}\n{fix}\n{waited}If that is meant, {allow}.", why.line)


def parts_apart_from(names: Collection[str], others: Collection[str]) -> dict[str, list[str]]:
    """The names, grouped by the largest part of the model that holds none of the `others`."""
    taken = {prefix for name in others for prefix in _prefixes(name)}
    parts: dict[str, list[str]] = {}
    for name in names:
        part = next((prefix for prefix in _prefixes(name) if prefix not in taken), name)
        parts.setdefault(part, []).append(name)
    return parts


def _patterns_for(names: Collection[str], learners: Collection[str]) -> list[str]:
    """Few patterns that match all the names and none of the learners."""
    groups = parts_apart_from(names, learners).values()
    return [glob.escape(group[0]) if len(group) == 1 else f"{glob.escape(_common_part(group))}.*" for group in groups]


def explain(cuts: list[Cut]) -> Why:
    """Names the first cut."""
    kind, site = cuts[0].kind, cuts[0].site
    if kind in (NO_GRAD, INFERENCE_MODE, CHECKPOINT):
        switch = cuts[0].switch
        same = [cut for cut in cuts if cut.kind == kind and cut.switch == switch]
        modules = list(dict.fromkeys(cut.site.module for cut in same))
        site = Site(_common_part(modules) or site.module, switch or site.line)
    return Why(*_cause_and_fix(kind, site), site.line)


def _cause_and_fix(kind: str, site: Site) -> tuple[str, str]:
    if kind in _SWITCHES:
        return f"{site.part} ran under {kind}{site.at}.", f"Remove {_SWITCHES[kind]}"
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


def _prefixes(name: str) -> list[str]:
    levels = name.split(".")
    return [".".join(levels[:count]) for count in range(1, len(levels) + 1)]


def _common_part(names: list[str]) -> str:
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
