"""A list of files gives what one file with all their rows gives, and each row keeps its place."""

import csv
import json
import random
import shutil
from pathlib import Path

import pytest

from lightning_finetune import DataError
from lightning_finetune.commands.arguments import for_hydra
from lightning_finetune.data.table import TableData
from lightning_finetune.data.text import TextData
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
COLUMNS = ("text", "label", "date")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def month(number, labels, count=60):
    rng = random.Random(number)
    texts = (" ".join(rng.choices(tiny.FILLER, k=8)) for _ in range(count))
    return [(text, labels[at % len(labels)], f"2024-{number:02}-{1 + at % 28:02}") for at, text in enumerate(texts)]


def loaded(kind, path, **options):
    columns = {"sparse_columns": ["text"]} if kind is TableData else {"text_column": "text"}
    data = kind(path=path, **columns | options)
    data.load(0)
    return data


@pytest.mark.parametrize("kind", [TextData, TableData])
@pytest.mark.parametrize("split", ["random", "time"])
@pytest.mark.parametrize(
    ("early", "late"),
    [(["bad", "good"], ["good", "new", "bad"]), (["bad"], ["good"]), (["0", "1"], ["-1", "0", "1"])],
)
def test_files_of_other_formats_and_orders_equal_one_file(kind, split, early, late):
    first, second, third = month(1, early), month(2, late), month(3, late + early)
    tiny.write_csv("1.csv", first, COLUMNS)
    Path("2.jsonl").write_text(
        "\n".join(json.dumps(dict(zip(COLUMNS[::-1], row[::-1], strict=True))) for row in second)
    )
    Path("3.tsv").write_text("Label\tDate\tText\n" + "".join(f"{b}\t{c}\t{a}\n" for a, b, c in third))
    tiny.write_csv("all.csv", first + second + third, COLUMNS)
    options = {"split": split, "task": "classification"}
    several, one = (loaded(kind, path, **options) for path in (["1.csv", "2.jsonl", "3.tsv"], "all.csv"))
    assert several.fingerprint() == one.fingerprint() and several.summary() == one.summary()
    assert [several.place_of(row) for row in (59, 60, 121)] == [("1.csv", 61), ("2.jsonl", 1), ("3.tsv", 3)]


def test_labels_get_the_first_spelling_and_each_file_its_own_separator():
    tiny.write_csv("1.csv", month(1, ["price|size", "size", "smell|price"]), COLUMNS)
    tiny.write_csv("2.csv", month(2, ["Price;Size", "Smell;Size", "age"]), COLUMNS)
    data = loaded(TextData, ["1.csv", "2.csv"], task="multi_label")
    assert data.labels == ["age", "price", "size", "smell"]
    assert data.row_targets[[0, 60]].tolist() == [[False, True, True, False]] * 2


@pytest.mark.parametrize("kind", [TextData, TableData])
def test_a_file_counts_once_and_copies_stay_on_one_side(kind):
    rows = month(1, ["bad", "good"], 200)
    tiny.write_csv("1.csv", rows, COLUMNS)
    shutil.copy("1.csv", "copy.csv")
    twice, once = (loaded(kind, path, split="random") for path in (["1.csv", "./1.csv", "copy.csv"], "1.csv"))
    assert twice.fingerprint() == once.fingerprint()
    tiny.write_csv("grown.csv", rows + month(2, ["bad", "good"]), COLUMNS)
    data = loaded(kind, ["1.csv", "grown.csv"], split="random")
    train, test = ({data.describe(row) for row in data.splits[split]} for split in ("train", "test"))
    assert test and not train & test


def test_a_position_means_the_column_of_the_first_file():
    first, second = month(1, ["bad", "good"]), month(2, ["bad", "good"])
    tiny.write_csv("1.csv", first, COLUMNS)
    tiny.write_csv("2.csv", [(c, "mail", b, a) for a, b, c in second], ("date", "channel", "label", "text"))
    data = loaded(TextData, ["1.csv", "2.csv"], text_column=1, label_column=2)
    assert list(data.texts) == [row[0] for row in first + second]
    assert data.unused_columns() == ["date", "channel"]


def test_a_file_with_no_times_is_named():
    tiny.write_csv("1.csv", month(1, ["bad", "good"]), COLUMNS)
    tiny.write_csv("2.csv", [row[:2] for row in month(2, ["bad", "good"])])
    with pytest.raises(DataError, match=r"2\.csv has no time in 60 of 120 rows"):
        loaded(TableData, ["1.csv", "2.csv"])


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["data.path=[a b.csv, März (2).csv]"], "['a b.csv','März (2).csv']"),
        (["data.path=['a,b.csv',c.csv]"], "['a,b.csv','c.csv']"),
        (["data.path=[old] a.csv"], "'[old] a.csv'"),
        (["data.path=a,b.csv"], "'a,b.csv'"),
        (["data.path=a.csv,b.csv", "-m"], "'a.csv','b.csv'"),
        (["data.path=a.csv,[a.csv,b.csv]", "-m"], "'a.csv',['a.csv','b.csv']"),
    ],
)
def test_lists_and_sweeps_as_they_are_typed(typed, expected):
    assert for_hydra(typed)[0] == f"data.path={expected}"


def test_a_run_names_each_rows_file_and_resumes(command, light):
    rows = month(1, ["bad", "good"]), [("", "bad", ""), *month(2, ["bad", "good"])]
    files = {f"{at}.csv": each for at, each in enumerate(rows)}
    for name, each in files.items():
        tiny.write_csv(name, each, COLUMNS)
    assert "'data.path=[0.csv,1.csv]'" in command(*light, "data.path=0.csv,1.csv", status=2).output
    assert "2.csv, but that file does not exist" in command(*light, "data.path=[0.csv,2.csv]", status=2).output
    run = command(*light, "data.path=[0.csv,1.csv]", "data.test_fraction=0.3")
    assert "Dropped 1 from 1.csv, first at line 2" in run.output
    scored = list(csv.DictReader((run.folder / "test_predictions.csv").read_text("utf-8-sig").splitlines()))
    assert {row["file"] for row in scored} == set(files)
    assert all(files[row["file"]][int(row["line"]) - 2][:2] == (row["text"], row["label"]) for row in scored)
    again = *light, "data.test_fraction=0.3", "resume=true"
    assert command(*again, "data.path=[0.csv,1.csv]").result["test"] == run.result["test"]
    assert "the training data changed" in command(*again, "data.path=0.csv", status=2).output
