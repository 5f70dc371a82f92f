"""Opening a table with the reader that its content calls for, whatever its name."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning_finetune.errors import DataError
from lightning_finetune.own_files import user_path
from lightning_finetune.reading.decoding import FileText
from lightning_finetune.reading.formats.conll import read_conll
from lightning_finetune.reading.formats.delimited import read_delimited
from lightning_finetune.reading.formats.fasttext import read_fasttext
from lightning_finetune.reading.formats.json_records import is_json, read_json
from lightning_finetune.reading.formats.workbooks import read_workbook
from lightning_finetune.reading.rows import Table
from lightning_finetune.reading.unpacking import ZIP_MAGIC, FileBytes

_ADVICE = "Save the table as CSV, TSV, JSON, JSON Lines, Parquet or xlsx."
_NOT_TABLES = {
    rb"\xd0\xcf\x11\xe0": f"an old Excel file (.xls), or one with a password. {_ADVICE}",
    rb"%PDF-": f"a PDF document. {_ADVICE}",
    rb"SQLite format 3": f"an SQLite database. {_ADVICE}",
    rb"ARROW1": f"an Arrow file. {_ADVICE}",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive. Unpack it, and name the file to read.",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "a Zstandard, 7z or RAR archive. Unpack it, and name the file to read.",
    rb"(?i)\s*<(!doctype|html|\?xml)": f"a web page or XML, as a failed download can leave. {_ADVICE}",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with: git lfs pull",
}


@contextmanager
def open_table(
    path: str | os.PathLike[str], *, encoding: str | None = None, search_keys_in: int | None = None
) -> Iterator[Table]:
    """Open a table in any format that `docs/data-files.md` lists. A file that has no rows is a DataError.

    JSON is read through once to find every key, unless `search_keys_in` limits that to so many records.
    """
    with ExitStack() as cleanup:
        yield _read(FileBytes(user_path(path), cleanup), encoding, search_keys_in)


def _read(source: FileBytes, encoding: str | None, search_keys_in: int | None) -> Table:
    if source.head.startswith(ZIP_MAGIC):
        return read_workbook(source)
    if source.head.startswith(b"PAR1\x15"):
        from lightning_finetune.reading.formats.parquet import read_parquet  # It needs an extra.

        return read_parquet(source)
    for magic, description in _NOT_TABLES.items():
        if re.match(magic, source.head):
            raise DataError(f"{source.path} is {description}")
    text = FileText(source, encoding)
    if is_json(text):
        return read_json(text, search_keys_in)
    return read_fasttext(text) or read_conll(text) or read_delimited(text)
