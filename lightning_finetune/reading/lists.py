"""Several labels in one cell: as JSON, as Python, numpy, R or Postgres print them, or between separators."""

import json
import re
from collections import Counter
from collections.abc import Callable

from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.cells import is_number, to_cell

# The first of these that a column uses is its separator. The loose ones are also common within a class's name.
SEPARATORS = ("|", ";", "\uff1b", "\n", "\t", ",", "\uff0c", "\u3001")
LOOSE_SEPARATORS = ("/", "+", "&", ":", " ", "#")

_ENCLOSED = re.compile(r"\[(.*)\]|\{(.*)\}|(?:c|set)\((.*)\)|\((\s*['\"].*|\s*|[\d\s]+,[\d\s,]*)\)", re.DOTALL)
# As Stack Exchange writes its tags.
_IN_ANGLES = re.compile(r"(?:<[^<>]+>)+")
_QUOTED = r"""u?'(?:[^'\\]|\\.)*'|u?"(?:[^"\\]|\\.)*\""""
_NUMPY = r"\s*np\.\w+\("
_BARE = r"""[^,;'"\[\]{}()][^,;"\[\]{}]*"""
_ITEM = re.compile(rf"(?:{_NUMPY}|\s*)({_QUOTED})\)?\s*[,;]?|(?:{_NUMPY})?({_BARE})(?:[,;]|$)")
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8}|.)")


def is_enclosed(cell: str) -> bool:
    return any(form.fullmatch(cell.strip()) for form in (_ENCLOSED, _IN_ANGLES))


def items_of(cell: str) -> list[str] | None:
    """The items of a cell in brackets. None for any other cell, and for a list that holds lists or records."""
    cell = cell.strip()
    if _IN_ANGLES.fullmatch(cell):
        return cell[1:-1].split("><")
    enclosed = _ENCLOSED.fullmatch(cell)
    if not enclosed:
        return None
    try:
        value = json.loads(cell, parse_float=str)
    except (ValueError, RecursionError):
        return _printed_items(enclosed[enclosed.lastindex or 1].strip())
    if not value:
        return []
    is_flat = isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)
    return [to_cell(item) for item in value] if is_flat else None


def _printed_items(content: str) -> list[str] | None:
    # numpy puts no commas between its items.
    if "," not in content and all(is_number(item) or (item == "nan" and not old_run()) for item in content.split()):
        return content.split()
    items, at = [], 0
    while at < len(content):
        if not (item := _ITEM.match(content, at)):
            return None
        items.append(_unquoted(item[1]) if item[1] else _bare(item[2]))
        at = item.end()
    return items


def _bare(item: str) -> str:
    # What "np.int64(3)" leaves is the number, but "Jazz (live)" keeps its bracket.
    item = item.strip().removesuffix(")")
    return item + ")" * (item.count("(") - item.count(")"))


def _unquoted(item: str) -> str:
    return _ESCAPE.sub(_unescaped, item.removeprefix("u")[1:-1])


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) > 1:
        return to_cell(chr(min(int(code[1:], 16), 0x10FFFF)))
    return {"n": "\n", "t": "\t"}.get(code, code)


def parts_of(cell: str, separator: str | None) -> list[str]:
    parts = cell.split(separator) if separator else [cell]
    return [part.strip() for part in parts if part.strip()]


def separator_of(counts: Counter[str]) -> str | None:
    """What separates the labels of a column that is known to hold several."""
    cells = Counter({cell.strip(): count for cell, count in counts.items() if not is_enclosed(cell)})
    used = [mark for mark in SEPARATORS if any(mark in cell for cell in cells)]
    loose = (mark for mark in LOOSE_SEPARATORS if joins_labels(cells, mark))
    return next(iter(used), None) or next(loose, None)


def separator_between(counts: Counter[str], is_known: Callable[[str], bool], usual: str | None) -> str | None:
    """For a later file: the `usual` one, unless another stands between known labels more often."""
    cells = Counter({cell: count for cell, count in counts.items() if not is_enclosed(cell) and not is_known(cell)})

    def rows_explained(mark: str) -> int:
        return sum(count for cell, count in cells.items() if mark in cell and all(map(is_known, parts_of(cell, mark))))

    best = max(filter(None, (usual, *SEPARATORS, *LOOSE_SEPARATORS)), key=rows_explained)
    return best if usual or rows_explained(best) else separator_of(cells)


def joins_labels(counts: Counter[str], separator: str) -> bool:
    """Whether the parts between separators come and go freely, as labels do.

    Those of `Sports|Tennis`, of `Yes, mostly` and of `very good` keep their places, and so are names of classes.
    """
    rows = [(parts_of(cell.casefold(), separator), count) for cell, count in counts.items()]
    firsts = {parts[0] for parts, _ in rows if parts}
    lasts = {parts[-1] for parts, _ in rows if parts}
    free = firsts & lasts
    joined = Counter[str]()
    for parts, count in rows:
        if len(parts) > 1:
            joined.update(dict.fromkeys(parts if separator in LOOSE_SEPARATORS else parts[1:], count))
    share_free = sum(joined[part] for part in free) / max(joined.total(), 1)
    if separator in LOOSE_SEPARATORS:
        return share_free >= 0.9 and sum(len(parts) > 1 for parts, _ in rows) >= 3
    return share_free >= 0.5


def has_moving_parts(counts: Counter[str], separator: str) -> bool:
    """Whether parts after the first often change places, as in `toxic,insult` and `toxic,obscene,insult`."""
    rows = [(parts_of(cell.casefold(), separator)[1:], count) for cell, count in counts.items()]
    places = Counter(part for part, _ in {(part, at) for parts, _ in rows for at, part in enumerate(parts)})
    moving = sum(count for parts, count in rows if any(places[part] > 1 for part in parts))
    return 3 * moving > sum(count for parts, count in rows if parts)
