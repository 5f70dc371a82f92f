"""Parquet files, a batch at a time. A row's `line` is its number, counted from 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_finetune.errors import DataError
from lightning_finetune.extras import import_extra
from lightning_finetune.reading import limits
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.rows import Row, Table
from lightning_finetune.reading.unpacking import FileBytes

arrow = import_extra("pyarrow", "files", "Reading Parquet")
compute = import_extra("pyarrow.compute", "files", "Reading Parquet")
parquet = import_extra("pyarrow.parquet", "files", "Reading Parquet")

# A file of up to this size is measured before it is read, which is quick beside making its rows.
_SMALL_FILE_BYTES = 8_000_000
_MEASURED_ROWS = 16_384
# No field within the limit on its characters takes more in Arrow.
_MAX_FIELD_BYTES = 8 * limits.MAX_FIELD_CHARACTERS

# What a row and a value count at least toward the limit on decompression. Empty ones take no room, but take time.
_ROW_BYTES = 32
_CELL_BYTES = 2
_LIST_ITEM_BYTES = 8

_MOST_BATCH_ROWS = 256
_BATCH_BYTES = 16_000_000
_BATCH_BYTES_PER_PACKED_BYTE = 100


def read_parquet(source: FileBytes) -> Table:
    @contextmanager
    def open_file(**options: Any) -> Iterator[Any]:
        try:
            with source.open_unpacked() as stream:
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
        with open_file(metadata=metadata, read_dictionary=sorted(stated.dictionary_columns)) as file:
            paths = [file.schema.column(at).path for at in stated.dictionary_columns]
            for group in range(file.num_row_groups if paths else 0):
                for batch in file.iter_batches(_MEASURED_ROWS, [group], paths, use_threads=False):
                    unpacked += sum(map(unpacked_bytes, batch.columns))
                    limits.check_expansion(source.path, source.packed_bytes, unpacked)

    def read_rows() -> Iterator[Row]:
        number = unpacked = 0
        with open_file(metadata=metadata) as file:
            for batch in file.iter_batches(batch_size=stated.batch_rows, use_threads=False):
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
        stated = _Sizes(source, metadata)
        names = flatten(arrow.Table.from_batches([], file.schema_arrow)).column_names
    may_be_a_bomb = stated.most_repeated_bytes > limits.most_unpacked_bytes(source.packed_bytes)
    if may_be_a_bomb and source.packed_bytes <= _SMALL_FILE_BYTES:
        measure_strings()
    return Table(source.path, names, read_rows)


class _Sizes:
    """What a file's metadata says of its sizes. A file that they show to be past a limit is refused.

    A value that is stored once can fill any number of rows.
    """

    def __init__(self, source: FileBytes, metadata: Any) -> None:
        limits.check_width(source.path, metadata.num_columns)
        columns = [metadata.schema.column(at) for at in range(metadata.num_columns)]
        least_bytes = [_least_bytes(column) for column in columns]
        strings = {at for at, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"}
        # The columns of strings that Arrow can hand over as they are stored, with each distinct value once.
        self.dictionary_columns = set(strings)
        self.most_repeated_bytes = 0
        unpacked, largest_row = _ROW_BYTES * metadata.num_rows, 1
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            row = 0
            for at, least in enumerate(least_bytes):
                chunk = group.column(at)
                unpacked += max(chunk.total_uncompressed_size, least * chunk.num_values)
                if at not in strings or set(chunk.encodings) <= {"PLAIN", "RLE", "BIT_PACKED"}:
                    row += least
                else:  # One value can be nearly all of the chunk, and be in every row.
                    row += chunk.total_uncompressed_size
                    self.most_repeated_bytes += chunk.total_uncompressed_size * chunk.num_values
                if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
                    self.dictionary_columns.discard(at)
            largest_row = max(largest_row, row)
        limits.check_expansion(source.path, source.packed_bytes, unpacked)
        batch_bytes = _BATCH_BYTES + _BATCH_BYTES_PER_PACKED_BYTE * source.packed_bytes
        self.batch_rows = min(max(batch_bytes // largest_row, 1), _MOST_BATCH_ROWS)


def _least_bytes(column: Any) -> int:
    least = _LIST_ITEM_BYTES if column.max_repetition_level else _CELL_BYTES
    return max(column.length, least) if column.physical_type == "FIXED_LEN_BYTE_ARRAY" else least


def unpacked_bytes(array: Any) -> int:
    """The size of an array with every repeat written out."""
    kind = array.type
    if arrow.types.is_dictionary(kind):
        if arrow.types.is_primitive(kind.value_type):
            return array.indices.nbytes
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return array.indices.nbytes + compute.sum(lengths, min_count=0).as_py()
    if arrow.types.is_struct(kind):
        return sum(map(unpacked_bytes, array.flatten()))
    if arrow.types.is_map(kind):
        array = array.cast(arrow.list_(kind.field(0)))
    if arrow.types.is_nested(kind):
        items = array.flatten()
        return max(unpacked_bytes(items), _LIST_ITEM_BYTES * len(items))
    return array.nbytes
