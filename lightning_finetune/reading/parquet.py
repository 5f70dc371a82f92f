"""Parquet files, a batch at a time. A row's `line` is its number, counted from 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_finetune.cells import tidy, to_cell
from lightning_finetune.errors import DataError
from lightning_finetune.extras import import_extra
from lightning_finetune.reading import limits
from lightning_finetune.reading.source import Source
from lightning_finetune.reading.table import Row, Table

# A file of up to this size is measured before it is read, which is quick beside making its rows.
_SMALL_FILE_BYTES = 8_000_000
_MEASURED_ROWS = 16_384
# No field within the limit on its characters takes more in Arrow.
_MAX_FIELD_BYTES = 8 * limits.MAX_FIELD_CHARACTERS


def read_parquet(source: Source) -> Table:
    arrow = import_extra("pyarrow", "files", "Reading Parquet")
    parquet = import_extra("pyarrow.parquet", "files", "Reading Parquet")
    from lightning_finetune.reading.parquet_sizes import Layout, unpacked_bytes  # It needs the extra too.

    @contextmanager
    def open_file(**options: Any) -> Iterator[Any]:
        try:
            with source.unpacked_file().open("rb") as stream:
                yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, **options)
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

    def measure_strings() -> None:
        unpacked = 0
        with open_file(metadata=metadata, read_dictionary=sorted(layout.dictionary_columns)) as file:
            paths = [file.schema.column(at).path for at in layout.dictionary_columns]
            for group in range(file.num_row_groups if paths else 0):
                for batch in file.iter_batches(_MEASURED_ROWS, [group], paths, use_threads=False):
                    unpacked += sum(map(unpacked_bytes, batch.columns))
                    limits.check_expansion(source.path, source.packed_bytes, unpacked)

    def read_rows() -> Iterator[Row]:
        number = unpacked = 0
        with open_file(metadata=metadata) as file:
            for batch in file.iter_batches(batch_size=layout.batch_rows, use_threads=False):
                columns = [column.chunk(0) for column in flatten(arrow.Table.from_batches([batch])).columns]
                sizes = list(map(unpacked_bytes, columns))
                unpacked += sum(sizes)
                limits.check_expansion(source.path, source.packed_bytes, unpacked)
                for column, size in zip(columns, sizes, strict=True):
                    if size > _MAX_FIELD_BYTES:
                        check_fields(column, number + 1)
                for values in zip(*map(cells_of, columns), strict=True):
                    number += 1
                    yield Row(number, list(values))

    def check_fields(column: Any, first_line: int) -> None:
        for at in range(len(column)):
            if unpacked_bytes(column.slice(at, 1)) > _MAX_FIELD_BYTES:
                raise limits.field_too_long(source.path, first_line + at)

    with open_file() as file:
        metadata = file.metadata
        layout = Layout(source, metadata)
        names = flatten(arrow.Table.from_batches([], file.schema_arrow)).column_names
    may_be_a_bomb = layout.most_repeated_bytes > limits.most_unpacked_bytes(source.packed_bytes)
    if may_be_a_bomb and source.packed_bytes <= _SMALL_FILE_BYTES:
        measure_strings()
    return Table(source.path, [tidy(name) or str(at + 1) for at, name in enumerate(names)], read_rows)
