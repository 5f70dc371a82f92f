"""Parquet files, a batch at a time. A row's `line` is its number, counted from 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_finetune.data.reading import limits
from lightning_finetune.data.reading.cells import tidy, to_cell
from lightning_finetune.data.reading.source import Source
from lightning_finetune.data.reading.table import Row, Table
from lightning_finetune.errors import DataError
from lightning_finetune.extras import import_extra

_BATCH_ROWS = 256


def read_parquet(source: Source) -> Table:
    arrow = import_extra("pyarrow", "files", "Reading Parquet")
    parquet = import_extra("pyarrow.parquet", "files", "Reading Parquet")

    @contextmanager
    def open_file() -> Iterator[Any]:
        try:
            with source.unpacked_file().open("rb") as stream:
                yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise DataError(f"{source.path} is not a readable Parquet file ({error}). Export it again.") from error

    def flatten(table: Any) -> Any:
        for _ in range(limits.MAX_NESTING):
            if not any(arrow.types.is_struct(field.type) for field in table.schema):
                return table
            table = table.flatten()
        raise limits.nested_too_deeply(source.path, 1)

    def cells_of(column: Any) -> list[str]:
        # Arrow spells a float32 as it was typed, and has nanoseconds, which Python's times lack.
        if column.type == arrow.float32() or getattr(column.type, "unit", None) == "ns":
            column = column.cast(arrow.string())
        return [to_cell(value) for value in column.to_pylist()]

    def read_rows() -> Iterator[Row]:
        number = unpacked = 0
        with open_file() as file:
            for batch in file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False):
                unpacked += batch.nbytes  # A value that is stored once can fill any number of rows.
                limits.check_expansion(source.path, source.packed_bytes, unpacked)
                for values in zip(*map(cells_of, flatten(arrow.Table.from_batches([batch])).columns), strict=True):
                    number += 1
                    yield Row(number, list(values))

    with open_file() as file:
        unpacked = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
        limits.check_expansion(source.path, source.packed_bytes, unpacked)
        names = flatten(arrow.Table.from_batches([], file.schema_arrow)).column_names
    return Table(source.path, [tidy(name) or str(at + 1) for at, name in enumerate(names)], read_rows)
