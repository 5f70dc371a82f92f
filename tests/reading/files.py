"""Made-up reviews, and ways to save and read them."""

import csv
import io
import json
import random
import zipfile

import openpyxl
import pyarrow.parquet as pq

from lightning_finetune.data import read_labelled_text
from lightning_finetune.reading.opening import open_table

HEADER = ("text", "label")
_REMARKS = ("fell apart, sadly", "leaks a little", "is fine; no more", "brews fast, and quietly", "never lets me down")
_WORDS = {"1": "bad", "2": "bad", "3": "fair", "4": "good", "5": "good"}


def reviews(count=40, seed=0, texts=None):
    """Distinct (text, stars) pairs, with `texts` put in at their positions."""
    rng = random.Random(seed)
    stars = [rng.randint(1, 5) for _ in range(count)]
    return [
        ((texts or {}).get(at, f"After {at + 1} weeks this teapot {_REMARKS[star - 1]}."), str(star))
        for at, star in enumerate(stars)
    ]


def with_word_labels(rows):
    return [(text, _WORDS[stars]) for text, stars in rows]


def as_csv(rows, header=HEADER, **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **options}).writerows([header, *rows] if header else rows)
    return out.getvalue()


def unquoted(rows, header=HEADER, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in ([header, *rows] if header else rows))


def as_records(rows):
    return [{"text": text, "label": int(stars)} for text, stars in rows]


def as_json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def as_parquet(table, **options):
    pq.write_table(table, out := io.BytesIO(), **options)
    return out.getvalue()


def as_zip(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def save(folder, content, name="reviews.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, **options):
    """The (text, label) pairs that were kept, and the lines that were dropped."""
    result = read_labelled_text(path, **options)
    assert all(row.reason for row in result.dropped)
    return list(zip(result.texts, result.labels, strict=True)), [row.line for row in result.dropped]


def read_grid(path, **options):
    """The header, or None, and every row's cells."""
    with open_table(path, **options) as table:
        return table.columns if table.has_header else None, [row.values for row in table]
