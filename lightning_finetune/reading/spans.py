"""From a tag per word to spans of words and back, in any of the usual schemes."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lightning_finetune.old_runs import old_run

OUTSIDE = "O"
# Begin; inside or middle; end or last; single, unit or whole.
_POSITION = "(?P<position>[BIMELSUWbimelsuw])"
_PREFIXED = re.compile(rf"{_POSITION}[-_](?P<kind>\S.*)")
_SUFFIXED = re.compile(rf"(?P<kind>\S+)[-_]{_POSITION}")
_ALONE = re.compile(f"{_POSITION}(?P<kind>)")
_PREFIXED_IN_OLD_RUNS = re.compile(r"(?P<position>[BIESLUMbi])[-_](?P<kind>\S.*)")
_SUFFIXED_IN_OLD_RUNS = re.compile(r"(?P<kind>\S+)[-_](?P<position>[BI])")
_NO_TAG = (OUTSIDE, "o", "0", "_", "-")
# What a span is called where the tags are a bare B and I.
_ANY_LABEL = "entity"


class Span(NamedTuple):
    """The words from `start` up to, and not including, `end`."""

    label: str
    start: int
    end: int


def positions_of(tags: Collection[str]) -> dict[str, tuple[str, str]]:
    """The position in a span and the kind, for those of a file's distinct tags that give them, as `B-person` does.

    The tags are judged together, since `e-mail` among `PER` and `LOC` is a kind, and so is the start of `E-mail-B`.
    """
    named = [tag for tag in tags if tag not in _NO_TAG]
    if old_run():
        return _in_form(_SUFFIXED_IN_OLD_RUNS, named) | _in_form(_PREFIXED_IN_OLD_RUNS, named)
    if all(map(_ALONE.fullmatch, named)) and {"B", "b"} & set(named):
        return _in_form(_ALONE, named)
    schemes = sorted((_in_form(form, named) for form in (_SUFFIXED, _PREFIXED)), key=len)
    rarer, usual = (each if _can_start(each, are_most=2 * len(each) > len(named)) else {} for each in schemes)
    return rarer | usual


def _in_form(form: re.Pattern[str], tags: list[str]) -> dict[str, tuple[str, str]]:
    matches = filter(None, map(form.fullmatch, tags))
    return {parts[0]: (parts["position"].upper(), parts["kind"] or _ANY_LABEL) for parts in matches}


def _can_start(scheme: dict[str, tuple[str, str]], *, are_most: bool) -> bool:
    positions = {position for position, _ in scheme.values()}
    return bool(positions & set("BI")) or (are_most and positions <= set("SUW"))


def are_span_tags(tags: Sequence[str]) -> bool:
    """Whether these are the tags of a scheme such as BIO, and not classes such as `A-list` and `B-list`."""
    if not (outside := sum(tag in _NO_TAG[:3] for tag in tags)):
        return False
    positions = positions_of(set(tags))
    if all(len(tag) == 1 for tag in positions):
        return {"B", "I"} <= set(map(str.upper, positions)) or set(tags) == {"B", "I", OUTSIDE}
    return outside + sum(tag in positions for tag in tags) >= 0.95 * len(tags)


def has_outside(tags: Collection[str]) -> bool:
    """Whether words can be in no span, as they cannot with parts of speech."""
    return any(tag in _NO_TAG[:3] for tag in tags) or bool(positions_of(tags))


def scheme_of(
    tags: Collection[str], *, runs_join: bool = True, kinds: Collection[str] = ()
) -> dict[str, tuple[str, str]]:
    """The position and the kind for each of a file's distinct tags. One of the known `kinds` is a bare tag.

    Equal bare tags in a row are one span if `runs_join`, as in `PER PER O`, and else one each, as parts of speech are.
    """
    bare = {tag: ("I" if runs_join else "S", tag) for tag in tags}
    placed = ({tag: (tag, _ANY_LABEL) for tag in ("B", "I")} if runs_join else {}) | positions_of(tags)
    outside = dict.fromkeys(_NO_TAG if runs_join else (OUTSIDE, "_"), (OUTSIDE, ""))
    return bare | {tag: parts for tag, parts in placed.items() if tag not in kinds} | outside


def spans_of(tags: Sequence[str], scheme: Mapping[str, tuple[str, str]]) -> list[Span]:
    """As the CoNLL script reads them: an `I-` after another label starts a span."""
    spans: list[Span] = []
    is_open = False
    for at, tag in enumerate(tags):
        position, label = scheme[tag]
        if position in "IELM" and is_open and spans[-1].label == label:
            spans[-1] = spans[-1]._replace(end=at + 1)
        elif position != OUTSIDE:
            spans.append(Span(label, at, at + 1))
        is_open = position in "BIM"
    return spans


def bio_tags(spans: Sequence[Span], words: int) -> list[str]:
    tags = [OUTSIDE] * words
    for label, start, end in spans:
        tags[start:end] = [f"B-{label}"] + [f"I-{label}"] * (end - start - 1)
    return tags
