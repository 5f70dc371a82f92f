"""How much a Parquet file unpacks to, told before it does: a value that is stored once can fill any number of rows."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lightning_finetune.reading import limits
from lightning_finetune.reading.source import Source

# What a row and a value count at least toward the limit on decompression. Empty ones take no room, but take time.
_ROW_BYTES = 32
_CELL_BYTES = 2
_LIST_ITEM_BYTES = 8

_MOST_BATCH_ROWS = 256
_BATCH_BYTES = 16_000_000
_BATCH_BYTES_PER_PACKED_BYTE = 100


class Layout:
    """What a file's metadata says of its sizes. A file that they show to be past a limit is refused."""

    def __init__(self, source: Source, metadata: Any) -> None:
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
    if pa.types.is_dictionary(kind):
        return _bytes_of_repeats(array)
    if pa.types.is_struct(kind):
        return sum(map(unpacked_bytes, array.flatten()))
    if pa.types.is_map(kind):
        array = array.cast(pa.list_(kind.field(0)))
    if pa.types.is_nested(kind):
        items = array.flatten()
        return max(unpacked_bytes(items), _LIST_ITEM_BYTES * len(items))
    return array.nbytes


def _bytes_of_repeats(array: Any) -> int:
    if pa.types.is_primitive(array.type.value_type):
        return array.indices.nbytes
    lengths = pc.binary_length(array.dictionary).take(array.indices)
    return array.indices.nbytes + pc.sum(lengths, min_count=0).as_py()
