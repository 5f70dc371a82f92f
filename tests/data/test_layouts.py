"""Every file after the training file is read by the columns that training settled."""

import csv
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from lightning_finetune import DataError, Predictor
from lightning_finetune.data import read_labelled_text
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.table import TableData
from lightning_finetune.data.table.encoder import TableEncoder
from lightning_finetune.data.text.files import TextReader
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.reading.opening import open_table
from tests.reading.files import as_csv, reviews, save

RELEASE = Path(__file__).parents[1] / "releases" / "c256e4d"
CELLS = {
    "": [str(at) for at in range(40)],
    "title": [f"Week {at} notes" for at in range(40)],
    "text": [text for text, _ in reviews()],
    "reply": [f"We are sorry to hear that about your order number {at}." for at in range(40)],
    "label": [stars for _, stars in reviews()],
    "votes": [str(at % 3) for at in range(40)],
    "user": [f"u{at % 7}" for at in range(40)],
}


def file(folder, columns, name="new.csv"):
    """`columns` has a key of CELLS for each, with its name after a colon. A leading "-" leaves out the header."""
    keys = [each.split(":") for each in columns.removeprefix("-").split(",")]
    header = None if columns.startswith("-") else [each[-1] for each in keys]
    return save(folder, as_csv(zip(*(CELLS[each[0]] for each in keys), strict=True), header), name)


def located(encoder, path):
    with open_table(path) as opened:
        table, places = encoder.locate(opened, None)
        return [[row.values[at] for at in places] for row in table]


def cells(keys):
    return [list(row) for row in zip(*(CELLS[key] for key in keys.split(",")), strict=True)]


def encoder_of(trained):
    stored = json.loads(json.dumps(trained.layout.config()))
    return trained.encoder(None, 8, trained.text_columns, layout=Layout.from_config(stored))


@pytest.mark.parametrize(
    ("training", "named", "new", "expected"),
    [
        ("-text,label", None, ",text,label", "text"),
        ("-text,label", None, "-,text", "text"),
        ("-label,text", None, ",text:0,label:1", "text"),
        ("text:0,label:1", None, ",text:0,label:1", "text"),
        ("text:Saying,label", None, "text:Saying", "text"),
        ("-title,text,label", 1, "-title,text,label", "title"),
        ("-title,text,label", 1, "-,title,text", "title"),
        ("title,text,label", 1, "text,title", "title"),
        ("title,text,label", "title", "-title,text", "title"),
        ("title:review_title,text:review_body,label", None, "title,text", "text"),
        ("-text,reply,label", [1, 2], ",text:a,reply:b", "text,reply"),
        ("-text,reply,label", [2, 1], "-,text,reply", "reply,text"),
        ("title,text,label", "title", "text,votes", None),
        ("-title,text,label", 1, "title,text", None),
        ("text,reply,label", [1, 2], "reply:a,text:b", None),
        ("-text,reply,label", [1, 2], ",text", None),
    ],
)
def test_prediction_reads_the_texts_that_training_read_or_names_the_option(tmp_path, training, named, new, expected):
    encoder = encoder_of(TextReader(named).read(file(tmp_path, training, "train.csv"), None))
    if expected:
        assert located(encoder, file(tmp_path, new)) == cells(expected)
    else:
        with pytest.raises(DataError, match="--text-column"):
            located(encoder, file(tmp_path, new))


@pytest.mark.parametrize(
    ("training", "named", "given"),
    [
        ("-text,label", (None, None), ",text,label"),
        ("-text,label", (1, 2), ",text,label"),
        ("text,label", (1, 2), "label,text"),
        ("text,label,votes", (None, None), "-text,label,votes"),
        ("-text,votes,label", (None, 3), "-text,votes,label"),
    ],
)
def test_given_files_and_evaluation_read_the_labels_that_training_read(tmp_path, training, named, given):
    reader = TextReader(*named)
    first = reader.read(file(tmp_path, training, "train.csv"), None)
    for each in (reader, TextReader()):
        other = each.read(file(tmp_path, given), None, like=first)
        assert (list(other.texts), list(other.cells)) == (CELLS["text"], CELLS["label"])


def test_a_column_that_training_passed_over_is_not_the_label(tmp_path):
    first = TextReader().read(file(tmp_path, "text,label,votes:topic", "train.csv"), None)
    with pytest.raises(DataError, match=r"(?s)Training read 'label'.*data\.label_column"):
        TextReader().read(file(tmp_path, "text,votes:topic"), None, like=first)


@pytest.mark.parametrize("training", ["-label,user,votes", "label,user,votes"])
def test_a_tables_positions_are_those_of_its_training_file(tmp_path, training):
    columns = {"label_column": 1, "sparse_columns": [2], "dense_columns": [3], "task": "classification"}
    test = file(tmp_path, ",label,user,votes", "test.csv")
    data = TableData(path=str(file(tmp_path, training, "train.csv")), test_path=str(test), **columns)
    assert list(data.read()["test"].labels) == CELLS["label"]
    encoder = TableEncoder(TableEncoder.open(RELEASE / "table/finished/model", {}).features, data._layout)
    for new in ("-label,user,votes", "-user,votes", ",user,votes", ",label,user,votes"):
        assert located(encoder, file(tmp_path, new)) == cells("user,votes")
    with pytest.raises(DataError, match="nothing says where"):
        located(encoder, file(tmp_path, "-label,title,user,votes"))


def test_a_table_whose_columns_are_named_by_numbers_goes_by_those_names(tmp_path):
    records = [{"0": f"u{at % 3}", "1": f"p{at % 5}", "label": at % 2} for at in range(30)]
    for name, keys in (("train.jsonl", ["0", "1", "label"]), ("test.jsonl", ["label", "1", "0"])):
        (tmp_path / name).write_text("".join(json.dumps({key: row[key] for key in keys}) + "\n" for row in records))
    paths = {"path": str(tmp_path / "train.jsonl"), "test_path": str(tmp_path / "test.jsonl")}
    train, test = TableData(**paths, sparse_columns=["0", "1"]).read().values()
    assert list(test.labels) == list(train.labels) and test.hashes.tolist() == train.hashes.tolist()


@pytest.mark.parametrize(
    "path", ["images/cat/{:04}.jpg", "{:04}.PNG", "C:\\My Sounds\\take {}.wav", "https://example.org/{}.webp?w=9"]
)
def test_paths_are_texts_only_where_the_user_says_so(tmp_path, path):
    rows = [(path.format(at), *row) for at, row in enumerate(reviews())]
    bare = save(tmp_path, as_csv([(name, stars) for name, _, stars in rows], ("image", "label")))
    with pytest.raises(DataError, match="paths of images or of other files"):
        read_labelled_text(bare)
    assert read_labelled_text(bare, text_column="image").texts[1] == path.format(1)
    assert read_labelled_text(save(tmp_path, as_csv(rows, ("image", "caption", "label")))).text_column == "caption"


def test_a_text_may_end_in_the_name_of_a_file(tmp_path):
    for text in ("Please find the bill attached as {}.pdf", "Look https://example.org/{}.jpg"):
        rows = [(text.format(at), at % 2) for at in range(40)]
        assert len(read_labelled_text(save(tmp_path, as_csv(rows))).texts) == 40


_rng = random.Random(0)
SENTENCES = [
    [
        ("Ann", "B-person"),
        *((word, "O") for word in _rng.sample(["met", ",", '"', "us", "in", "#1"], _rng.randint(2, 5))),
    ]
    + [(f"Town{at}", "B-place")]
    + [(".", "O")] * (at % 10 == 9)
    for at in range(30)
]
WORDS, TAGS = ([[pair[side] for pair in each] for each in SENTENCES] for side in (0, 1))


def word_rows(row):
    return [row(n, at, *pair) for n, each in enumerate(SENTENCES) for at, pair in enumerate(each)]


def lines(line, above="", between=""):
    return above + between.join("".join(f"{line(n, *pair)}\n" for pair in each) for n, each in enumerate(SENTENCES))


@pytest.mark.parametrize(
    "content",
    [
        *(
            as_csv(word_rows(lambda n, at, *pair: (f"t{n}", *pair)), (name, "word", "tag"))
            for name in ("id", "tweet_id", "story")
        ),
        as_csv(word_rows(lambda n, at, *pair: (900 - n, *pair)), None).replace("\n", "\n\n", 2),
        as_csv(word_rows(lambda n, at, *pair: (n if at == 0 else "", *pair)), ("post_id", "word", "tag")),
        as_csv(
            word_rows(lambda n, at, *pair: (n // 2 + n % 5 // 4 * 99, n % 2, *pair)), ("doc", "sent", "word", "tag")
        ),
        as_csv(word_rows(lambda n, at, *pair: (at + 1, *pair)), ("token_id", "word", "tag")),
        lines(lambda n, word, tag: f"{n}, {word}, {tag}", above="sentence_id, word, tag\n"),
        lines(lambda n, word, tag: f"{word}; {tag}", between="\n"),
        lines(lambda n, word, tag: f"{n // 5}\t{word}\t{tag}", above="doc_id\tword\ttag\n", between="\n"),
    ],
    ids=range(10),
)
def test_words_make_up_their_sentences_by_any_id(tmp_path, content):
    read = TextReader().read(save(tmp_path, content), None)
    assert list(read.texts) == list(map(WordsEncoder.joined, WORDS)) and list(map(json.loads, read.cells)) == TAGS


@pytest.mark.parametrize(
    "content",
    [
        lines(lambda n, word, tag: word, between="\n"),
        lines(lambda n, word, tag: word, above="-DOCSTART-\n\n", between="\n# text = more\n"),
        lines(lambda n, word, tag: word, above="token\n", between="\n"),
        lines(lambda n, word, tag: f"{word} _", between="\n"),
        lines(lambda n, word, tag: f"{word}\tO", between="\n"),
        as_csv(word_rows(lambda n, at, word, tag: (n, word)), ("tweet_id", "word")),
    ],
    ids=range(6),
)
def test_words_with_no_tags_are_answered_as_sentences_and_not_trained_on(tmp_path, content):
    path = save(tmp_path, content, "test.txt" if "tweet_id" not in content else "test.csv")
    assert [json.loads(cell) for (cell,) in located(WordsEncoder(None, 8, ["1"]), path)] == WORDS
    if "tweet_id" in content:
        with pytest.raises(DataError, match="no tags"):
            TextReader().read(path, None)


@pytest.mark.parametrize("texts", [["Berlin", "Paris", "Rome", "Oslo"], ["我在北京工作。", "他去了广州。"] * 3])
def test_short_texts_stay_texts_of_their_own(tmp_path, texts):
    path = save(tmp_path, "\n".join(texts[:2]) + "\n" * (1 + (len(texts) > 4)) + "\n".join(texts[2:]), "new.txt")
    assert located(WordsEncoder(None, 8, ["1"]), path) == [[text] for text in texts]


def test_a_list_of_words_that_is_sorted_by_a_column_has_classes(tmp_path):
    rows = [(f"p{at // 8}", f"keyword{'abcdefgh'[at % 8]}{at}", ["yes", "no"][at % 2]) for at in range(80)]
    assert TextReader().read(save(tmp_path, as_csv(rows, ("product_id", "text", "label"))), None).task is None


@pytest.mark.parametrize(("name", "rows"), [("text", "reviews.csv"), ("pairs", "pairs.csv"), ("table", "orders.csv")])
def test_a_table_in_memory_is_answered_as_its_file_is(name, rows):
    model, frame = Predictor(RELEASE / name / "finished/model"), pd.read_csv(RELEASE / rows)[:5]
    with (RELEASE / name / "answers.csv").open(encoding="utf-8-sig") as answers:
        expected = [
            (row["prediction"], pytest.approx(float(row["confidence"]), abs=1e-4)) for row in csv.DictReader(answers)
        ]
    tables = [frame, frame.convert_dtypes(), pa.Table.from_pandas(frame), frame.to_records()]
    if name == "text":
        column = frame.iloc[:, 0]
        tables += [column, np.array(column.tolist()), pa.chunked_array([column.tolist()]), pd.DataFrame(column.values)]
    if name == "pairs":
        tables.append(frame.iloc[:, :2].to_numpy())
    for table in tables:
        assert model.predict(table) == expected[:5], type(table)
    assert model.predict(frame[:0]) == []
    with pytest.raises(DataError, match="Name its columns as in training"):
        model.predict(pd.DataFrame({"a": [1, 2], "b": [3, 4]}))


def test_a_frames_bools_are_those_of_an_old_folder_that_read_them_as_pandas_writes_them():
    predictor = Predictor(RELEASE / "table/finished/model")
    features = replace(predictor._encoder.features, sparse={"customer": ["False", "True"]})
    predictor._encoder = TableEncoder(features)
    frame = pd.DataFrame({"price": [1.0, 1.0], "customer": [True, False]})
    written = [{"customer": cell, "price": "1"} for cell in ("True", "False")]
    assert predictor.predict(frame) == predictor.predict(written)
    assert len({answer.confidence for answer in predictor.predict(frame)}) == 2
