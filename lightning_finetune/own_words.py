"""A message for a file that must quote no row.

What a message was filled in with is not known here, and may be a row. So nothing is searched for and taken out:
only the phrases that this package's code spells out are let through, with the counts and scores between them.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from itertools import groupby
from pathlib import Path
from types import CodeType
from typing import Any

_GAP = "..."
_SHORTEST_PHRASE = 10
# As this package formats them. An id, a date or an amount from a cell has another form.
_COUNT_OR_SCORE = re.compile(r"(?<![\w.])(?:\d\.\d{3}|\d{1,3}(?:\.\d)?%|\d{1,3}(?:,\d{3})*)(?![\w]|\.\d)")


def quoting_no_row(result: Mapping[str, Any]) -> dict[str, Any]:
    """A result as result.json holds it. The terminal and the report have its messages whole."""
    stored = dict(result)
    if "warnings" in stored:
        stored["warnings"] = list(map(own_words, stored["warnings"]))
    if "export" in stored:
        stored["export"] = {
            name: entry | {"error": own_words(entry["error"])} if "error" in entry else entry
            for name, entry in stored["export"].items()
        }
    return stored


def own_words(message: str) -> str:
    """The message with `...` for each text that was put into it: a row, a label, a path, another library's error."""
    literals = {text for text in _all_literals() if text in message}
    is_ours = [False] * len(message)
    for phrase in literals:
        if len(phrase) >= _SHORTEST_PHRASE and " " in phrase.strip():
            for found in re.finditer(re.escape(phrase), message):
                is_ours[found.start() : found.end()] = [True] * len(phrase)
    parts = []
    for ours, letters in groupby(zip(is_ours, message, strict=True), key=lambda pair: pair[0]):
        part = "".join(letter for _, letter in letters)
        parts.append(part if ours or _is_plain(part, literals) else _GAP)
    return "".join(parts)


def _is_plain(part: str, literals: set[str]) -> bool:
    """Whether it is made of counts and scores, with at most two short texts of ours between them."""
    short, pieces = {"", *literals}, _COUNT_OR_SCORE.split(part)
    is_a_list_of_numbers = not all(re.search("[a-z]", piece) for piece in pieces[1:-1])
    return not is_a_list_of_numbers and all(any(piece.removeprefix(one) in short for one in short) for piece in pieces)


@cache
def _all_literals() -> frozenset[str]:
    """From the compiled code, which is not run."""
    loaders = (SourceFileLoader(path.stem, str(path)) for path in Path(__file__).parent.rglob("*.py"))
    return frozenset(text for loader in loaders for text in _texts_in(loader.get_code(loader.name)))


def _texts_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _texts_in(each)
