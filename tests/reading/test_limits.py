"""Files that are small to store and large to read. `benchmarks/reading.py --limits` times their full-size kin."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile

import pyarrow as pa
import pytest

from lightning_finetune import DataError
from lightning_finetune.data import read_labelled_text
from lightning_finetune.reading import limits, unpacking
from lightning_finetune.reading.formats import parquet
from lightning_finetune.reading.opening import open_table
from tests.reading.files import (
    HEADER,
    as_csv,
    as_json_lines,
    as_parquet,
    as_records,
    as_workbook,
    as_zip,
    read,
    reviews,
    save,
)

ROWS = reviews()
LONG_TEXT = "word " * 180_000
EXPANDS = "decompresses to more than the limit of 200 times its size"


def ordinary_csv(count):
    rng = random.Random(0)
    return as_csv([(f"Order {rng.getrandbits(200):x}", at % 2) for at in range(count)]).encode()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_bomb_after_ordinary_rows_is_refused_before_it_is_parsed(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE_BYTES", 5_000_000)
    path = save(tmp_path, compress(ordinary_csv(5000)) + compress(b"a b,1".ljust(999) * 500 + b"\n") * 20)
    lines = []
    with pytest.raises(DataError, match=EXPANDS), open_table(path) as table:
        lines.extend(row.line for row in table)
    assert 1000 < max(lines) < 5005


def test_repeats_within_the_limit_are_read_whole(tmp_path):
    repeats = as_csv([("A fine teapot. " * 100, 1)] * 1000, None).encode()
    content = ordinary_csv(3000) + repeats + ordinary_csv(3000) + repeats
    packed = save(tmp_path, gzip.compress(content), "reviews.csv.gz")
    assert read(packed) == read(save(tmp_path, content))


@pytest.mark.parametrize("start", ["[", '{"data": [', ""])
@pytest.mark.parametrize("length", [1000, 400_000])
def test_the_limit_on_a_json_record_is_exact(tmp_path, monkeypatch, start, length):
    records = [json.dumps(record, indent=1) for record in [*as_records(ROWS), {"text": "a" * length, "label": 1}]]
    end = {"[": "]", '{"data": [': "]}", "": ""}[start]
    path = save(tmp_path, start + ",\n".join(records) + end, "reviews.json")
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", len(records[-1]))
    assert len(read(path)[0]) == 41
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", len(records[-1]) - 1)
    with pytest.raises(DataError, match="line 161: a row is longer than the limit"):
        read(path)


@pytest.mark.parametrize("count", [1500, 20_000])
def test_a_json_column_past_the_limit(tmp_path, monkeypatch, count):
    monkeypatch.setattr(limits, "MAX_JSON_TABLE_CHARACTERS", 50_000)
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 5000)
    monkeypatch.setattr(unpacking, "CHUNK_BYTES", 1000)
    content = json.dumps({"label": [1], "text": ['A "fine" teapot ] for the price \\'] * count})
    with pytest.raises(DataError, match="one JSON object is longer than the limit of 50,000 characters"):
        read(save(tmp_path, content, "reviews.json"))


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [value])


def one_list(items):
    return pa.ListArray.from_arrays([0, len(items)], items)


PARQUET_COLUMNS = {
    "text": (lambda: repeated(LONG_TEXT, 300), EXPANDS),
    "text in a record": (lambda: pa.StructArray.from_arrays([repeated(LONG_TEXT, 300)], ["body"]), EXPANDS),
    "list of texts": (lambda: one_list(repeated(LONG_TEXT, 300)), EXPANDS),
    "empty rows": (lambda: pa.nulls(3_000_000), EXPANDS),
    "list of numbers": (lambda: one_list(pa.repeat(True, 1_100_000)), "line 1: a field is longer than the limit"),
}


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("shape", PARQUET_COLUMNS)
def test_a_parquet_bomb_is_refused_before_a_cell_is_made(tmp_path, monkeypatch, shape, store_schema):
    make, cause = PARQUET_COLUMNS[shape]
    content = as_parquet(pa.table({"text": make()}), compression="zstd", store_schema=store_schema)
    monkeypatch.setattr(parquet, "to_cell", lambda value: pytest.fail("A cell was made."))
    with pytest.raises(DataError, match=cause):
        read(save(tmp_path, content))


@pytest.mark.parametrize("store_schema", [False, True])
def test_a_parquet_file_too_large_to_measure_is_refused_as_it_is_read(tmp_path, monkeypatch, store_schema):
    monkeypatch.setattr(parquet, "_SMALL_FILE_BYTES", 0)
    table = pa.table({"text": repeated(LONG_TEXT, 300), "label": [1] * 300})
    with pytest.raises(DataError, match=EXPANDS):
        read(save(tmp_path, as_parquet(table, compression="zstd", store_schema=store_schema)))


def workbook_with(xml, before=b"</sheetData>", member="xl/worksheets/sheet1.xml"):
    with zipfile.ZipFile(io.BytesIO(as_workbook(data=[HEADER, *ROWS]))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return as_zip({**members, member: members[member].replace(before, xml + before)})


def test_a_stray_value_in_the_last_cell_of_a_sheet_costs_one_row(tmp_path):
    content = workbook_with(b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>')
    assert read(save(tmp_path, content)) == (ROWS, [1_048_576])


REFUSED = {
    "cells": (lambda: workbook_with(b"<row>" + b"<c/>" * 200_000 + b"</row>"), "limit of 20 XML elements"),
    "styles": (lambda: workbook_with(b"<xf/>" * 200_000, b"</cellXfs>", "xl/styles.xml"), "limit of 20 XML elements"),
    "far row": (lambda: workbook_with(b'<row r="2000000000"><c><v>1</v></c></row>'), EXPANDS),
    "far cells": (lambda: workbook_with(b'<row><c r="XFD1"/></row>' * 100), EXPANDS),
    "quoted fields": (lambda: '"a",' * 100_000, "more columns than the limit"),
    "JSON columns": (lambda: json.dumps({at: [1] for at in range(20_001)}), "more columns than the limit"),
    "long key": (lambda: as_json_lines([{"a": 1}, {LONG_TEXT: dict.fromkeys(range(20))}]), "line 2: a row is longer"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_other_refusals_name_their_limit(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE_BYTES", 1_000_000)
    make, cause = REFUSED[kind]
    with pytest.raises(DataError, match=cause):
        read(save(tmp_path, make()))


def test_a_row_of_too_many_fields_costs_only_itself(tmp_path):
    result = read_labelled_text(save(tmp_path, as_csv(ROWS) + '"a",' * 100_000))
    assert len(result.texts) == 40
    assert [(line, reason[:29]) for line, reason in result.dropped] == [(42, "has over 20,000 fields, not 2")]


@pytest.mark.slow
def test_a_table_at_the_limit_on_columns(tmp_path):
    rows = [(*row, *[at % 7] * 19_998) for at, row in enumerate(ROWS[:6])]
    header = [*HEADER, *(f"feature_{at}" for at in range(19_998))]
    assert read(save(tmp_path, as_csv(rows, header))) == (ROWS[:6], [])


def test_a_long_sheet_is_the_same_in_every_pass(tmp_path):
    rows = reviews(2100)
    with open_table(save(tmp_path, as_workbook(data=[HEADER, *rows]))) as table:
        for _ in range(2):
            assert [tuple(row.values) for row in table] == rows
