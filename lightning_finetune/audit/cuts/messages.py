"""What to say about parameters that are cut off from the loss."""

import glob
from collections.abc import Collection
from itertools import takewhile

from lightning_finetune.audit.cuts.tracer import CACHE, CHECKPOINT, INFERENCE_MODE, NO_GRAD, SCRIPT, Cut
from lightning_finetune.autograd.parameters import some_of
from lightning_finetune.introspect.sites import Site

_SWITCHES = {NO_GRAD: "no_grad", INFERENCE_MODE: "inference_mode"}


def headline(names: list[str]) -> str:
    return f"{some_of(names)} {'is' if len(names) == 1 else 'are'} trainable but got no gradient."


def no_gradient(names: list[str], cause: str, fix: str, learners: Collection[str], steps: int) -> str:
    """`learners` are all names of the parameters that the suggested patterns must leave alone."""
    patterns = [f'"{pattern}"' for pattern in _patterns_for(names, learners)]
    schedule = ", ".join(f"{pattern}: None" for pattern in patterns)
    freeze = f", or freeze it: Unfreeze({{{schedule}}})" if learners else ""
    waited = f"Nothing has changed it in {steps} steps. " if steps > 1 else ""
    return (
        f"{headline(names)}\n{cause}\n{fix} to train it{freeze}.\n"
        f"{waited}If that is meant, allow it: GradientCollector(ignore=[{', '.join(patterns)}])."
    )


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


def explain(cuts: list[Cut]) -> tuple[str, str]:
    """The cause and the fix of the first cut."""
    kind, site = cuts[0].kind, cuts[0].site
    if kind in (NO_GRAD, INFERENCE_MODE, CHECKPOINT):
        switch = cuts[0].switch
        same = [cut for cut in cuts if cut.kind == kind and cut.switch == switch]
        modules = list(dict.fromkeys(cut.site.module for cut in same))
        site = Site(_common_part(modules) or site.module, str(switch or site.line))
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
