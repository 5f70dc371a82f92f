"""Files at and past the reader's limits, for `reading.py --limits`. Each function returns a file's bytes."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile
from functools import partial

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

SHEET = "xl/worksheets/sheet1.xml"
LONG_TEXT = "word " * 180_000


def reviews(count=40):
    rng = random.Random(0)
    return [[f"This is review {rng.getrandbits(100):x}", at % 2] for at in range(count)]


def delimited(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows).encode()


def small_csv(count=40):
    return delimited([["text", "label"], *reviews(count)])


def zipped(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def bomb(compress, ordinary_rows):
    """Ordinary rows, and then 1 GB of one row. All three compressions allow streams to be joined."""
    return compress(small_csv(ordinary_rows)) + compress(b"a b,1\n" * 1_700_000) * 100


def wide_rows(columns=20_000, cell=lambda rng: rng.randrange(100)):
    rng = random.Random(0)
    names = ["text", "label", *(f"feature_{at}" for at in range(columns - 2))]
    return [names, *([*row, *(cell(rng) for _ in names[2:])] for row in reviews())]


def wide_records(columns=20_000):
    names, *rows = wide_rows(columns)
    return [dict(zip(names, row, strict=True)) for row in rows]


def wide_columns(columns=20_000, **options):
    return {name: cells for name, *cells in zip(*wide_rows(columns, **options), strict=True)}


def as_json(value):
    return json.dumps(value, ensure_ascii=False).encode()


def json_lines(records):
    return b"\n".join(map(as_json, records))


def records_and(**more):
    return [*({"text": text, "label": label} for text, label in reviews()), {"text": "Last one", "label": 1, **more}]


def huge_value(start, piece, end):
    return b'{"text": ' + start + piece.encode() * (106_000_000 // len(piece)) + end + b', "label": [1]}'


def parquet(columns, **options):
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False, **options}
    pq.write_table(pa.table(columns), out := io.BytesIO(), dictionary_pagesize_limit=1 << 30, **options)
    return out.getvalue()


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [value])


def parquet_of_texts(texts, **options):
    return parquet({"text": texts, "copy": texts, "label": repeated("a", len(texts))}, **options)


def parquet_of_one_list(values):
    return parquet({"text": ["Good tea"], "label": [1], "list": pa.ListArray.from_arrays([0, len(values)], values)})


def workbook(rows, **cells):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save(out := io.BytesIO())
    return out.getvalue()


def small_workbook(**cells):
    return workbook([["text", "label"], *reviews()], **cells)


def workbook_with(xml, before=b"</sheetData>", member=SHEET):
    with zipfile.ZipFile(io.BytesIO(small_workbook())) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return zipped({**members, member: members[member].replace(before, xml + before)})


def far_cells(content):
    return workbook_with(
        b"".join(b'<row r="%d"><c r="XFD%d">%b</c></row>' % (at, at, content) for at in range(42, 50_000))
    )


COMPRESSIONS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": partial(lzma.compress, preset=1)}
DELTAS = {"use_dictionary": ["label"], "column_encoding": {"text": "DELTA_BYTE_ARRAY", "copy": "DELTA_BYTE_ARRAY"}}

FILES = {
    **{f"bomb.{suffix}": partial(bomb, compress, 40) for suffix, compress in COMPRESSIONS.items()},
    **{f"late bomb.{suffix}": partial(bomb, compress, 200_000) for suffix, compress in COMPRESSIONS.items()},
    "late bomb.zip": lambda: zipped({"rows.csv": small_csv(200_000) + b"a b,1\n" * 50_000_000}),
    "late bomb.gz.gz": lambda: gzip.compress(bomb(gzip.compress, 200_000)),
    "long line.csv": lambda: small_csv() + b"word " * 20_000_000,
    "long line of accents.csv": lambda: small_csv() + b"caf\xe9 " * 20_000_000,
    "long line of commas.csv": lambda: b"a," * 4_900_000,
    "long line of quotes.csv": lambda: b'"a",' * 2_400_000,
    "long line of every separator.csv": lambda: b'"a,;|::\t\\",' * 800_000,
    "long line after rows.csv": lambda: small_csv() + b'"a",' * 2_400_000,
    "long field of quotes.csv": lambda: small_csv() + b'"' + b'""' * 4_900_000 + b'",1',
    "open quote.csv": lambda: small_csv() + b'"' + b"some words\n" * 200_000,
    "wide.csv": lambda: delimited(wide_rows()),
    "wide with no header.csv": lambda: delimited(wide_rows()[1:]),
    "wide of words.tsv": lambda: delimited(wide_rows(cell=lambda rng: f"a word{rng.randrange(9999)}"), "\t"),
    "wide and quoted.csv": lambda: delimited([f'"{cell}"' for cell in row] for row in wide_rows()),
    "wide of ratings.csv": lambda: delimited(wide_rows(cell=lambda rng: rng.randrange(5))).replace(
        b"feature", b"rating"
    ),
    "too wide.csv": lambda: delimited(wide_rows(50_000)),
    "wide.jsonl": lambda: json_lines(wide_records()),
    "wide.json": lambda: as_json(wide_records()),
    "wide by columns.json": lambda: as_json(wide_columns()),
    "wide of arrays.json": lambda: as_json(wide_rows()),
    "wide and sparse.jsonl": lambda: json_lines(
        {"text": "Good tea", "label": 1, f"key{at}": 1} for at in range(19_000)
    ),
    "wide and sparse by columns.json": lambda: as_json({f"key{at}": {at: 1} for at in range(19_000)}),
    "too wide.json": lambda: as_json(records_and(**{f"{at:x}": 1 for at in range(800_000)})),
    "too wide by columns.json": lambda: as_json({f"{at:x}": [1] for at in range(2_000_000)}),
    "long record.json": lambda: as_json(records_and(**{f"note{at}": LONG_TEXT for at in range(13)})),
    "long key.jsonl": lambda: json_lines(records_and(**{LONG_TEXT: dict.fromkeys(range(10_000))})),
    "record of lists.jsonl": lambda: json_lines(records_and(lists=[[]] * 2_400_000)),
    "huge string.json": lambda: huge_value(b'"', "word ", b'"'),
    "huge column.json": lambda: huge_value(b"[", '"A fine teapot 🍵", ', b'""]'),
    "huge column of numbers.json": lambda: huge_value(b"[", "1,", b"1]"),
    "huge column of lists.json": lambda: huge_value(b"[", "[],", b"[]]"),
    "deep.json": lambda: b"[" * 50_000_000,
    "deep.jsonl": lambda: json_lines(records_and()) + b"\n" + b'{"a":' * 1_000_000,
    "repeated text.parquet": lambda: parquet_of_texts(repeated(LONG_TEXT, 300)),
    "repeated category.parquet": lambda: parquet_of_texts(repeated(LONG_TEXT, 3000), store_schema=True),
    "repeated huge text.parquet": lambda: parquet_of_texts(repeated(LONG_TEXT * 30, 30)),
    "repeated short text.parquet": lambda: parquet_of_texts(repeated("A fine teapot. " * 4, 1_000_000)),
    "repeated prefix.parquet": lambda: parquet_of_texts(pa.repeat(LONG_TEXT, 300), **DELTAS),
    "repeated bytes.parquet": lambda: parquet_of_texts(pa.repeat(pa.scalar(b"a" * 900_000, pa.binary(900_000)), 300)),
    "list of texts.parquet": lambda: parquet_of_one_list(repeated(LONG_TEXT, 2000)),
    "list of numbers.parquet": lambda: parquet_of_one_list(pa.repeat(True, 100_000_000)),
    "list of records.parquet": lambda: parquet_of_one_list(pa.repeat({"a": True}, 7_000_000)),
    "empty rows.parquet": lambda: parquet({"text": pa.nulls(30_000_000), "label": pa.nulls(30_000_000)}),
    "wide.parquet": lambda: parquet(wide_columns()),
    "wide of words.parquet": lambda: parquet(wide_columns(cell=lambda rng: f"a word{rng.randrange(99)}")),
    "too wide.parquet": lambda: parquet(wide_columns(50_000)),
    "last cell alone.xlsx": lambda: workbook([], XFD1048576="x"),
    "last cell.xlsx": lambda: small_workbook(XFD1048576="x"),
    "last cell after many rows.xlsx": lambda: workbook([["text", "label"], *reviews(5000)], XFD1048576="x"),
    "last cell of the header.xlsx": lambda: workbook([["text", "label"], *reviews(5000)], XFD1="x"),
    "far cells.xlsx": lambda: far_cells(b"<v>1</v>"),
    "far empty cells.xlsx": lambda: far_cells(b""),
    "far row.xlsx": lambda: workbook_with(b'<row r="2000000000"><c><v>1</v></c></row>'),
    "long row.xlsx": lambda: workbook_with(b"<row>" + b"<c/>" * 15_000_000 + b"</row>"),
    "empty rows.xlsx": lambda: workbook_with(b"<row/>" * 10_000_000),
    "deep.xlsx": lambda: workbook_with(b"<a>" * 8_000_000 + b"</a>" * 8_000_000),
    "styles.xlsx": lambda: workbook_with(b"<xf/>" * 300_000, b"</cellXfs>", "xl/styles.xml"),
    "long cell.xlsx": lambda: workbook_with(b'<row><c t="str"><v>' + b"word " * 12_000_000 + b"</v></c></row>"),
    "wide.xlsx": lambda: workbook(wide_rows(16_384)),
}
