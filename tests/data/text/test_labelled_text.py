import gzip
import subprocess
import sys

import pytest

from lightning_finetune import ConfigError, DataError, FineTuneWarning
from lightning_finetune.data import read_labelled_text
from tests.reading.files import as_csv, read, reviews, save, with_word_labels


def test_labels_have_one_name_and_id_per_class(tmp_path):
    rows = [("Very good", "5"), ("Very bad", "1.0"), (" Good too ", " 5.0"), ("Bad too", "1")]
    result = read_labelled_text(save(tmp_path, as_csv(rows)))
    assert result.texts == ["Very good", "Very bad", "Good too", "Bad too"]
    assert result.labels == ["5", "1", "5", "1"]
    assert (result.labels.names, result.labels.ids.tolist()) == (["5", "1"], [0, 1, 0, 1])


@pytest.mark.parametrize("label", ["", " ", "NaN", "NA", "None", "-", "#N/A", "#DIV/0!", "five"])
def test_what_is_no_label_among_numbers(tmp_path, label):
    rows = reviews()
    assert read(save(tmp_path, as_csv([*rows, ("One more teapot", label)]))) == (rows, [42])


def test_words_that_can_be_classes(tmp_path):
    for rows in (
        [*with_word_labels(reviews()), ("No opinion at all", "None")],
        [(text, "EU" if stars > "2" else "NA") for text, stars in reviews()],
        [*reviews(), *[("Cannot say yet", "unrated")] * 3],
    ):
        assert read(save(tmp_path, as_csv(rows))) == (rows, [])


def test_respelt_labels_join_their_class_with_a_warning(tmp_path):
    rows = with_word_labels(reviews())
    path = save(tmp_path, as_csv([("First of all", "GOOD"), *rows, ("At last", "bad.")]))
    with pytest.warns(FineTuneWarning, match="'GOOD' as 'good'"):
        assert read(path) == ([("First of all", "good"), *rows, ("At last", "bad")], [])


def test_a_minus_one_that_leaves_doubt_is_settled_by_an_argument(tmp_path):
    rows = [(text, str(at % 2) if at else "-1") for at, (text, _) in enumerate(reviews())]
    path = save(tmp_path, as_csv(rows))
    with pytest.raises(DataError, match="is '-1' in 1 of 40 rows"):
        read(path)
    assert read(path, unlabelled=[-1]) == (rows[1:], [2]) and read(path, unlabelled=[]) == (rows, [])


def test_columns_by_position(tmp_path):
    rows = reviews()
    path = save(tmp_path, as_csv([(stars, "x", text) for text, stars in rows], None))
    assert read(path, text_column=3, label_column=1) == (rows, [])
    with pytest.raises(DataError, match="two different columns"):
        read(path, text_column=3, label_column="3")


def test_max_rows_counts_kept_rows_and_stops_reading(tmp_path):
    rows = [(text * 40, stars) for text, stars in reviews(4000, texts={1: ""})]
    path = save(tmp_path, gzip.compress(as_csv(rows).encode(), 0)[:-100])
    assert read(path, max_rows=3) == ([rows[0], *rows[2:4]], [3])
    with pytest.raises(DataError, match="cut short"):
        read(path)
    with pytest.raises(ConfigError, match="at least 1"):
        read(path, max_rows=0)


def test_reading_and_splitting_load_no_heavy_package(tmp_path):
    program = (
        "import sys, lightning_finetune.data.splits; from lightning_finetune.data import read_labelled_text;"
        "print(len(read_labelled_text(sys.argv[1]).texts), {'torch', 'pyarrow', 'openpyxl'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, save(tmp_path, as_csv(reviews()))]
    assert subprocess.check_output(command, text=True) == "40 set()\n"
