import bz2
import datetime
import gzip
import io
import json
import lzma
import os
import random
import sys
import threading

import openpyxl
import pyarrow as pa
import pytest

from lightning_finetune import ConfigError, DataError
from lightning_finetune.reading import limits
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
    read_grid,
    reviews,
    save,
    with_word_labels,
)

ROWS = reviews(texts={3: 'Two "lines",\nthé', 5: "123"})


CONTENTS = {
    "csv": as_csv(ROWS).encode(),
    "jsonl": as_json_lines(as_records(ROWS)).encode(),
    "json": json.dumps(as_records(ROWS), indent=1).encode(),
    "parquet": as_parquet(pa.Table.from_pylist(as_records(ROWS)), row_group_size=7),
    "xlsx": as_workbook(data=[HEADER, *((text, int(stars)) for text, stars in ROWS)]),
}
PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda content: as_zip({"a/README.txt": "Hello", "__MACOSX/._data": "x", "a/data": content}),
    "gzip in zip": lambda content: as_zip({"data.gz": gzip.compress(content)}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("kind", CONTENTS)
def test_every_format_in_every_compression_under_any_name(tmp_path, kind, packer):
    assert read(save(tmp_path, PACKERS[packer](CONTENTS[kind]), "download")) == (ROWS, [])


@pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
@pytest.mark.parametrize("packer", ["plain", "gzip", "zip"])
@pytest.mark.parametrize("kind", CONTENTS)
def test_random_damage_is_read_or_refused_and_never_a_crash(tmp_path, kind, packer):
    rng = random.Random(0)
    for _ in range(40):
        content = bytearray(PACKERS[packer](CONTENTS[kind]))
        at = rng.randrange(len(content))
        content[at : at + rng.choice([1, 1, 20, len(content)])] = rng.randbytes(rng.choice([0, 1, 1, 20]))
        path = save(tmp_path, content, f"reviews.{kind}")
        try:
            assert read(path)[0]
        except DataError as error:
            assert str(path) in str(error)


def test_a_table_can_be_read_twice_and_has_a_sample(tmp_path):
    with open_table(save(tmp_path, gzip.compress(as_csv(reviews(1200)).encode()))) as table:
        rows = list(table)
        assert (len(rows), rows[:1000], rows) == (1200, table.sample, list(table))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=[CONTENTS["csv"]], daemon=True).start()
    assert read(path) == (ROWS, [])


WORDS = sorted(with_word_labels(ROWS), key=lambda row: row[1] != "good")
ORDERS = [("user", "price", "label"), *((f"u{at}", at * 1.5, at % 2) for at in range(60))]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([HEADER, *ROWS[:3]], ROWS[3:]),
        ([HEADER, *ROWS[:30]], ROWS[30:]),
        ([HEADER, *ROWS[:39]], ROWS[39:]),
        ([HEADER, *ROWS[:30]], [(None, *row) for row in ROWS[30:]]),
        ([HEADER, *(row for row in WORDS if row[1] == "good")], [row for row in WORDS if row[1] != "good"]),
        (ORDERS[:55], ORDERS[55:]),
        (ORDERS[:58], [row[::-1] for row in (ORDERS[0], *ORDERS[58:])]),
    ],
)
def test_a_table_that_goes_on_in_another_sheet_is_refused(tmp_path, first, second):
    with pytest.raises(DataError, match=r"several sheets .* 'first', 'second'"):
        read_grid(save(tmp_path, as_workbook(first=first, second=second), "a.xlsx"))


@pytest.mark.parametrize(
    "other",
    [
        [("stars", "count"), *((stars, 8) for stars in range(1, 6))],
        [(f"Teapot {at}", "kitchen", at) for at in range(30)],
        [("Read the first sheet from the top to the bottom.",)] * 4,
    ],
)
def test_unrelated_and_hidden_sheets_are_passed_over(tmp_path, other):
    book = openpyxl.load_workbook(io.BytesIO(as_workbook(other=other, data=[HEADER, *ROWS], old=[HEADER, *ROWS])))
    book["old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == (ROWS, [])


@pytest.mark.filterwarnings("error")
def test_a_workbook_with_notes_a_title_and_a_margin(tmp_path):
    data = [[], [None, "Teapots"], [], [None, *HEADER], *([None, *row] for row in ROWS), [None, "No label"]]
    path = save(tmp_path, as_workbook(notes=[["Made by", "the shop"], ["Year", 2024]], data=data, empty=[]), "a.xlsx")
    assert read(path) == (ROWS, [45])


def test_typed_parquet_columns(tmp_path):
    table = pa.table(
        {
            "review": [{"text": b"Good", "stars": 4.0}, {"text": None, "stars": float("nan")}],
            "price": pa.array([4.1, None], pa.float32()),
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "day": [datetime.date(2024, 3, 3), None],
        }
    )
    assert read_grid(save(tmp_path, as_parquet(table))) == (
        ["review.text", "review.stars", "price", "kind", "day"],
        [["Good", "4.0", "4.1", "a", "2024-03-03"], ["", "", "", "b", ""]],
    )


@pytest.mark.parametrize(("kind", "package"), [("parquet", "pyarrow"), ("xlsx", "openpyxl")])
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, kind, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "lightning_finetune.reading.formats.parquet", raising=False)
    with pytest.raises(ConfigError, match=f"pip install {package}"):
        read(save(tmp_path, CONTENTS[kind]))


REFUSED = {
    "cut short": lambda: gzip.compress(CONTENTS["csv"])[:-30],
    "(?s)2 data files.*train.csv.*test.csv": lambda: as_zip({"train.csv": "a", "test.csv": "b"}),
    "'train', 'test'": lambda: as_workbook(train=[HEADER, *ROWS], test=[HEADER, *ROWS[:3]]),
    "old Excel": lambda: b"\xd0\xcf\x11\xe0" + bytes(500),
    "web page": lambda: b"<!DOCTYPE html>\n<p>Not found, sorry</p>",
    "binary": lambda: random.Random(0).randbytes(5000),
    "line 42: a field is longer": lambda: as_csv([*reviews(), ("x" * 1_000_001, "1")]).encode(),
    "line 42: a field is longer than": lambda: as_csv([*reviews(), ("some words\n" * 100_000, "1")]).encode(),
    "line 2: a row is longer": lambda: b"text,label\n" + b"x" * 10_000_001,
    "line 1: a row is longer": lambda: b'[{"text": "' + b"x" * 25_000_000,
    "more columns": lambda: b"1," * 30_000,
    "line 1: values are nested": lambda: b'{"a":' * 100_000,
    "line 41: values are nested": lambda: CONTENTS["jsonl"] + b'{"a":' + b"[" * 60 + b"]" * 60 + b"}",
    "layers of compression": lambda: gzip.compress(gzip.compress(gzip.compress(gzip.compress(CONTENTS["csv"])))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_cause(tmp_path, cause):
    with pytest.raises(DataError, match=cause):
        read(save(tmp_path, REFUSED[cause]()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: gzip.compress(b"a b,1\n" * 2_000_000),
        lambda: as_zip({"a.csv": b"a b,1\n" * 2_000_000}),
        lambda: as_parquet(pa.table({"text": ["a b" * 3000] * 2000, "label": [1] * 2000})),
        lambda: as_workbook(data=[HEADER, *[("a b" * 10_000, 1)] * 1000]),
    ],
    ids=["gzip", "zip", "parquet", "xlsx"],
)
def test_the_limit_on_decompression(tmp_path, monkeypatch, make):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE_BYTES", 100_000)
    with pytest.raises(DataError, match="decompresses to more than"):
        read(save(tmp_path, make()))


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        read(tmp_path / "nowhere.csv")
    with pytest.raises(DataError, match=r"(?s)is a folder.*reviews\.csv"):
        read(save(tmp_path, "a").parent)
