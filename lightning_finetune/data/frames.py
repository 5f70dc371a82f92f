"""Tables in memory, as pandas, polars, Arrow, numpy and datasets have them. None of these is imported."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_finetune.errors import DataError
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.rows import Row, Table


def column_names(rows: Any) -> list[Any]:
    """Empty for what is no table. To iterate over a table gives its names or its columns, and not its rows."""
    if getattr(rows, "ndim", None) == 1:  # A Series would answer for `columns` with a cell of that name.
        return list(getattr(getattr(rows, "dtype", None), "names", None) or ())
    return list(getattr(rows, "column_names", None) or getattr(rows, "columns", ()))


def as_table(frame: Any) -> Table | None:
    """None if it has no rows. A row's `line` is its place, counted from 0."""
    names = column_names(frame)
    columns = _columns(frame, names)

    def read_rows() -> Iterator[Row]:
        for at, values in enumerate(zip(*columns, strict=True)):
            yield Row(at, [to_cell(plain(value)) for value in values])

    if next(read_rows(), None) is None:
        return None
    has_header = names != list(range(len(names)))
    titles = [str(name if has_header else name + 1) for name in names]
    return Table(Path(f"the {type(frame).__name__}"), titles, read_rows, has_header=has_header)


def records(frame: Any, names: list[str]) -> list[dict[str, Any]]:
    """These columns of each row."""
    return [dict(zip(names, map(plain, row), strict=True)) for row in zip(*_columns(frame, names), strict=True)]


def _columns(frame: Any, names: list[Any]) -> list[Any]:
    if len(set(every := column_names(frame))) < len(every):
        raise DataError(f"The {type(frame).__name__} has two columns of one name. Rename one of them.")
    return [plain(frame[name]) for name in names]


def plain(value: Any) -> Any:
    """An array or a column as a list, and a scalar of numpy or Arrow as Python's."""
    if type(value).__name__ == "NAType":  # pandas' NA cannot even be compared.
        return None
    methods = (getattr(value, name, None) for name in ("to_pylist", "tolist", "to_list", "as_py"))
    return next((method() for method in methods if method), value)
