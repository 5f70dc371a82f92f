"""From a tag per word to spans of words and back, in any of the usual schemes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUMbi])[-_](\S.*)")
_SUFFIXED = re.compile(r"(\S+)[-_]([BI])")
_NO_TAG = (OUTSIDE, "o", "0", "_", "-")
# What a span is called where the tags are a bare B and I.
_ANY_LABEL = "entity"


class Span(NamedTuple):
    """The words from `start` up to, and not including, `end`."""

    label: str
    start: int
    end: int


def has_position(tag: str) -> bool:
    """Whether the tag says where in a span its word stands, as `B-person` does."""
    return bool(_PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag))


def are_span_tags(tags: Sequence[str]) -> bool:
    """Whether these are the tags of a scheme such as BIO, and not classes such as `A-list` and `B-list`."""
    outside, placed = sum(tag in _NO_TAG[:3] for tag in tags), sum(map(has_position, tags))
    if set(tags) == {"B", "I", OUTSIDE}:
        return True
    has_start = any(tag.startswith(("B", "I", "U", "S", "b")) or tag.endswith("B") for tag in tags if has_position(tag))
    return outside > 0 and has_start and outside + placed >= 0.95 * len(tags)


def spans_of(tags: Sequence[str], *, runs_join: bool = True) -> list[Span]:
    """As the CoNLL script reads them: an `I-` after another label starts a span.

    Equal bare tags in a row are one span if `runs_join`, as in `PER PER O`, and else one each, as parts of speech are.
    """
    spans: list[Span] = []
    is_open = False
    for at, tag in enumerate(tags):
        position, label = _position_and_label(tag, runs_join)
        if position in "IELM" and is_open and spans[-1].label == label:
            spans[-1] = spans[-1]._replace(end=at + 1)
        elif position != OUTSIDE:
            spans.append(Span(label, at, at + 1))
        is_open = position in "BIM"
    return spans


def _position_and_label(tag: str, runs_join: bool) -> tuple[str, str]:
    if tag in (_NO_TAG if runs_join else (OUTSIDE, "_")):
        return OUTSIDE, ""
    if prefixed := _PREFIXED.fullmatch(tag):
        return prefixed[1].upper(), prefixed[2]
    if suffixed := _SUFFIXED.fullmatch(tag):
        return suffixed[2], suffixed[1]
    if runs_join and tag in ("B", "I"):
        return tag, _ANY_LABEL
    return ("I" if runs_join else "S"), tag


def bio_tags(spans: Sequence[Span], words: int) -> list[str]:
    tags = [OUTSIDE] * words
    for label, start, end in spans:
        tags[start:end] = [f"B-{label}"] + [f"I-{label}"] * (end - start - 1)
    return tags
