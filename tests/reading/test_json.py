import json

import pytest

from lightning_finetune import DataError
from lightning_finetune.data import read_labelled_text
from lightning_finetune.reading import limits, unpacking
from tests.reading.files import as_json_lines, as_records, read, read_grid, reviews, save

ROWS = reviews(texts={3: 'Odd "},{" and\u2028more\nlines', 5: "null"})
RECORDS = as_records(ROWS)
TAGGED = [{**record, "tags": [{"name": "tea"}]} for record in RECORDS]
BY_COLUMN = {key: [record[key] for record in RECORDS] for key in ("text", "label")}
LAYOUTS = {
    "lines": as_json_lines(RECORDS),
    "lines with commas": as_json_lines(RECORDS).replace("\n", ",\n"),
    "lines of Python": "".join(f"{record!r}\n" for record in RECORDS),
    "arrays in one line": json.dumps([["text", "label"], *ROWS]),
    "lines of arrays": as_json_lines([["text", "label"], *ROWS]),
    "nested": as_json_lines({"review": {"text": text}, "meta": {"stars": float(stars)}} for text, stars in ROWS),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=1),
    "array with an item per line": "[" + ",\n".join(map(json.dumps, RECORDS)) + "]",
    "array of arrays": json.dumps(ROWS, indent=1),
    "array as it is copied": f"```json\n// teapots\n{json.dumps(RECORDS, indent=1)[:-2]},\n]\n```\n",
    "indented objects": "\n".join(json.dumps(record, indent=1) for record in TAGGED),
    "wrapped": json.dumps({"version": 1, "data": TAGGED, "next": None}, indent=1),
    "wrapped with an item per line": '{"data": [' + ",\n".join(map(json.dumps, RECORDS)) + "]}",
    "lists by column": json.dumps(BY_COLUMN),
    "pandas columns": json.dumps({key: dict(enumerate(values)) for key, values in BY_COLUMN.items()}),
    "pandas index": json.dumps(dict(enumerate(RECORDS))),
    "pandas split": json.dumps({"columns": ["text", "label"], "index": list(range(40)), "data": ROWS}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    assert read(save(tmp_path, LAYOUTS[layout], "reviews.json")) == (ROWS, [])


@pytest.mark.parametrize("layout", ["lines", "array", "wrapped"])
def test_content_counts_and_not_the_name(tmp_path, layout):
    assert read(save(tmp_path, LAYOUTS[layout], "reviews.csv")) == (ROWS, [])


def test_an_array_is_streamed_and_its_lines_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "CHUNK_BYTES", 53)
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 600)
    rows = reviews(300, texts={7: "long " * 99 + "text", 250: ""})
    path = save(tmp_path, json.dumps(as_records(rows), indent=1), "reviews.json")
    assert read(path) == (rows[:250] + rows[251:], [2 + 4 * 250])


@pytest.mark.parametrize("bad", ['{"text": "cut sho', "[1, 2]", "null", '{"text": null, "label": 1}', '{"text": "a"}'])
@pytest.mark.parametrize("at", [0, 7, 40])
def test_a_bad_line_costs_only_its_row(tmp_path, bad, at):
    content = f"{as_json_lines(RECORDS[:at])}{bad}\n{as_json_lines(RECORDS[at:])}"
    assert read(save(tmp_path, content, "reviews.jsonl")) == (ROWS, [at + 1])


def test_a_key_that_comes_late_is_a_column(tmp_path):
    records = [{"text": "No label yet"}] * 10_500 + RECORDS
    path = save(tmp_path, as_json_lines([*records, {"text": "Last", "more": [1, True]}]), "reviews.jsonl")
    columns, rows = read_grid(path)
    assert (columns, rows[-1]) == (["text", "label", "more"], ["Last", "", "[1, true]"])
    assert read(path, label_column="label")[0] == ROWS


@pytest.mark.parametrize(
    "layout", ["lines", "lines of Python", "array with an item per line", "wrapped with an item per line"]
)
@pytest.mark.parametrize("at", [0, 7])
def test_a_key_with_two_values_costs_its_row(tmp_path, layout, at):
    lines = LAYOUTS[layout].split("\n")
    quote = "'" if layout == "lines of Python" else '"'
    label = f"{quote}label{quote}: "
    lines[at] = lines[at].replace(label, f"{label}9, {label}")
    lines[20] = lines[20].replace(label, f"{label}{ROWS[20][1]}, {label}")  # The same value twice is no doubt.
    result = read_labelled_text(save(tmp_path, "\n".join(lines), "reviews.json"))
    assert list(zip(result.texts, result.labels, strict=True)) == ROWS[:at] + ROWS[at + 1 :]
    assert result.dropped == [(at + 1, "has two different values for the key 'label'")]


def test_columns_with_gaps_keep_their_order(tmp_path):
    path = save(tmp_path, json.dumps({"a": {"0": 1, "1": 2}, "b": {"1": 3}, "c": {"2": 5, "0": 4}}), "a.json")
    assert read_grid(path) == (["a", "b", "c"], [["1", "", "4"], ["2", "3", ""], ["", "", "5"]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_that_are_longer_than_the_limit_on_a_record(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 200)
    monkeypatch.setattr(unpacking, "CHUNK_BYTES", 997)
    assert read(save(tmp_path, LAYOUTS[layout], "reviews.json")) == (ROWS, [])


def test_a_list_of_texts(tmp_path):
    texts = ["Good, I think", "", "Bad"]
    assert read_grid(save(tmp_path, json.dumps(texts, indent=1), "new.json")) == (None, [[text] for text in texts])


def test_half_an_emoji_is_replaced(tmp_path):
    path = save(tmp_path, '{"text": "Nice \\ud83d", "label": true}', "reviews.json")
    assert read(path) == ([("Nice \ufffd", "true")], [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LAYOUTS["indented array"][:-1], "line 162: not valid JSON.*cut short"),
        (LAYOUTS["indented array"].replace('"label"', "label", 1), "line 4: not valid JSON"),
        (json.dumps({"train": RECORDS, "test": RECORDS}), "'train' and 'test'"),
        (
            '{"r1": {"text": "Good", "label": 1},\n"r1": {"text": "Bad", "label": 0}}',
            "line 2: an object has two .* 'r1'",
        ),
        (json.dumps({"data": {"reviews": RECORDS}}), "Save the records in 'reviews' as one JSON array"),
        ('{"text": {"0": "Good", "0": "Bad"}, "label": {"0": 1}}', "two different values for the key '0'"),
        ('{"columns": ["text", "text"], "data": [["Good", "Bad"]]}', "an object has two .* 'text'"),
        ('{"text": "Good", "text": "Bad", "label": 1}', "an object has two .* 'text'"),
        ('{"text": "Good", "text": "Bad", "label": 1}\n' * 3, "line 1 has two different values for the key 'text'"),
        ("[]", "no records"),
        ("{}", "no records"),
    ],
    ids=range(11),
)
def test_documents_with_no_right_answer(tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        read(save(tmp_path, content, "reviews.json"))
