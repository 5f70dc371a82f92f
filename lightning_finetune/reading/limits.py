"""What a file may hold. Past these limits it is refused before it fills the memory."""

from pathlib import Path

from lightning_finetune.errors import DataError

MAX_FIELD_CHARACTERS = 1_000_000
MAX_ROW_CHARACTERS = 10_000_000
MAX_COLUMNS = 20_000
MAX_NESTING = 50
# JSON that is laid out by column cannot be streamed.
MAX_JSON_TABLE_CHARACTERS = 100_000_000
# Reviews unpack to 3 to 10 times their size. The allowance is for small files that repeat themselves.
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE_BYTES = 64_000_000
# Workbooks have about one.
MAX_XML_ELEMENTS_PER_BYTE = 20
XML_ELEMENTS_ALLOWANCE = 100_000


def field_too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: a field is longer than the limit of {MAX_FIELD_CHARACTERS:,} characters.\n"
        "Shorten it, or look there for a quote that is never closed."
    )


def row_too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.\n"
        "Save the table with one row per line."
    )


def json_table_too_long(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: a table in one JSON object is longer than the limit of {MAX_JSON_TABLE_CHARACTERS:,} "
        "characters.\nSave it as JSON Lines, or as an array of records."
    )


def nested_too_deeply(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: values are nested deeper than the limit of {MAX_NESTING} levels.\n"
        "Save the table with one flat record per row."
    )


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(f"{path} has more columns than the limit of {MAX_COLUMNS:,}. Save only those that you need.")


def most_unpacked_bytes(packed_bytes: int) -> int:
    return EXPANSION_ALLOWANCE_BYTES + MAX_EXPANSION * packed_bytes


def check_expansion(path: Path, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > most_unpacked_bytes(packed_bytes):
        raise DataError(
            f"{path} decompresses to more than the limit of {MAX_EXPANSION} times its size.\n"
            "If you trust the file, unpack it or save it as plain CSV, and read that."
        )
