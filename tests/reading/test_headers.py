import csv

import pytest

from lightning_finetune import DataError, FineTuneWarning
from lightning_finetune.data import read_labelled_text
from tests.reading.files import as_csv, read, read_grid, reviews, save, with_word_labels

TITLES = [
    "Teapots, as our customers see them\n",
    "Teapots,\n,\n",
    "Exported on March 3, 2024\n",
    "Report,Teapots\nDate,2024-03-03\nRows,40\n\n",
    "# made by hand\n# second edition\n",
    '"A title\nof two lines"\n',
]


@pytest.mark.parametrize("title", [*TITLES, "Customer reviews, ratings\n", "About the review,About the author\n"])
@pytest.mark.parametrize("rows", [reviews(), with_word_labels(reviews()), reviews(3)])
def test_titles_above_a_usual_header(tmp_path, title, rows):
    result = read_labelled_text(save(tmp_path, title + as_csv(rows)))
    assert (result.text_column, result.label_column) == ("text", "label")
    assert list(zip(result.texts, result.labels, strict=True)) == rows


@pytest.mark.parametrize("title", ["", *TITLES])
@pytest.mark.parametrize("header", [["Meinung", "Urteil"], ["What did you think of it?", "How would you sum it up?"]])
@pytest.mark.parametrize("rows", [reviews(), with_word_labels(reviews())])
def test_titles_above_a_header_of_unknown_words(tmp_path, title, header, rows):
    assert read_grid(save(tmp_path, title + as_csv(rows, header))) == (header, [list(row) for row in rows])


@pytest.mark.parametrize(
    "first",
    [("review", "5"), ("Great", "good"), ("This one has a label that no other has.", "unique"), ("No label", "")],
)
def test_the_first_row_is_not_taken_for_a_header(tmp_path, first):
    rows = [first, *(with_word_labels(reviews()) if first[1].isalpha() else reviews())]
    assert read_grid(save(tmp_path, as_csv(rows, None))) == (None, [list(row) for row in rows])


@pytest.mark.parametrize(
    "rows",
    [
        [["nice pot", "pos"], ["leaks badly", "neg"], ["good lid", "pos"]],
        [["It keeps the tea warm for hours.", "pos"], ["Leaks", "neg"], ["It does what it should do.", "neutral"]],
    ],
)
def test_a_tiny_file_with_no_header(tmp_path, rows):
    assert read_grid(save(tmp_path, as_csv(rows, None))) == (None, rows)


@pytest.mark.parametrize("first", [("Meh", "neutral"), ("Not bad", "Mixed"), ("Price", "other")])
def test_a_short_first_row_with_a_usual_class_is_kept(tmp_path, first):
    rows = [first, *with_word_labels(reviews())]
    with pytest.warns(FineTuneWarning, match="line 1 is read as a row"):
        assert read(save(tmp_path, as_csv(rows, None))) == (rows, [])


@pytest.mark.parametrize("rows", [reviews(), with_word_labels(reviews())])
def test_a_header_that_could_be_a_row_is_warned_of(tmp_path, rows):
    path = save(tmp_path, "\n" + as_csv(rows, ("Meh", "so-so")))
    for options in ({}, {"text_column": 1, "label_column": "2"}):
        with pytest.warns(FineTuneWarning, match="line 2: 'Meh' and 'so-so' are taken for the names"):
            assert read(path, **options) == (rows, [])


def test_a_sentence_beside_a_usual_name_is_warned_of(tmp_path):
    path = save(tmp_path, as_csv(with_word_labels(reviews()), ("It pours well enough.", "feedback")))
    with pytest.warns(FineTuneWarning, match="line 1: .* and 'feedback' are taken for the names"):
        read(path, text_column=1, label_column=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("header", "options"),
    [
        (("Saying", "mood"), {"text_column": "saying"}),
        (("v1", "v2"), {}),
        (("Review", "Good"), {}),
        (("Saying", "label"), {}),
    ],
)
def test_a_header_beyond_doubt_is_not_warned_of(tmp_path, header, options):
    rows = with_word_labels(reviews())
    assert read(save(tmp_path, as_csv(rows, header)), **options) == (rows, [])


def test_a_header_that_is_read_as_a_row_makes_no_class(tmp_path):
    with pytest.raises(DataError, match="line 1 is read as a row, but no other row has its label 'Tone'"):
        read(save(tmp_path, as_csv(with_word_labels(reviews()), ("What did you think?", "Tone"))))


@pytest.mark.parametrize("header", [["review_id", "user_name", "opinion", "label"], None])
def test_codes_that_look_like_names(tmp_path, header):
    codes = [first + second for first in "abcdefgh" for second in "vwxyz"]
    rows = [[f"review_{code}", f"user_{code}", *row] for code, row in zip(codes, reviews(), strict=True)]
    assert read_grid(save(tmp_path, as_csv(rows, header))) == (header, rows)


@pytest.mark.parametrize("header", [["Saying", "mood"], None])
def test_a_class_that_is_also_a_usual_name(tmp_path, header):
    rows = [[text, "feedback" if stars > "3" else "billing"] for text, stars in reviews()]
    rows[5] = ["Review", "feedback"]
    assert read_grid(save(tmp_path, as_csv(rows, header))) == (header, rows)


@pytest.mark.filterwarnings("error")
def test_a_label_column_named_after_one_of_its_classes(tmp_path):
    rows = [(text, "spam" if stars < "3" else "ham") for text, stars in reviews()]
    assert read(save(tmp_path, as_csv(rows, ("text", "spam")))) == (rows, [])
    assert read(save(tmp_path, as_csv([row[::-1] for row in rows], ("spam", "Text")))) == (rows, [])
    with pytest.warns(FineTuneWarning, match="'message' and 'spam' are taken for the names"):
        assert read(save(tmp_path, as_csv(rows, ("message", "spam")))) == (rows, [])


def test_values_that_look_like_names(tmp_path):
    rows = [[f"review_{at}", text, f"LABEL_{stars}"] for at, (text, stars) in enumerate(reviews())]
    assert read_grid(save(tmp_path, as_csv(rows, None))) == (None, rows)


@pytest.mark.parametrize("at", [0, 2])
def test_a_mistyped_label_does_not_make_a_header(tmp_path, at):
    rows = reviews()
    content = as_csv([*rows[:at], ("It is about as good as the last one.", "about 4"), *rows[at:]], None)
    assert read(save(tmp_path, content)) == (rows, [at + 1])


def test_rows_above_a_header_are_reported(tmp_path):
    rows = reviews()
    assert read(save(tmp_path, as_csv(rows[:2], None) + as_csv(rows[2:]))) == (rows[2:], [1, 2])


@pytest.mark.parametrize("rows", [reviews(), with_word_labels(reviews())])
def test_joined_files_repeat_their_header(tmp_path, rows):
    assert read(save(tmp_path, as_csv(rows[:5]) + "\ufeff" + as_csv(rows[5:]))) == (rows, [7])


@pytest.mark.parametrize("first", [("text", "label"), None])
@pytest.mark.parametrize("second", [("text", "label"), ("Text", " LABEL"), ("review", "sentiment"), None])
def test_joined_files_with_marks_quotes_and_other_names(tmp_path, first, second):
    rows = with_word_labels(reviews(80))
    parts = as_csv(rows[:40], first, quoting=csv.QUOTE_ALL), as_csv(rows[40:], second, quoting=csv.QUOTE_ALL)
    assert read(save(tmp_path, "\ufeff".join(parts))) == (rows, [41 + bool(first)] if second else [])


@pytest.mark.parametrize("second", [("title", "text", "label"), ("headline", "review", "stars")])
def test_joined_files_with_their_columns_in_another_order_are_refused(tmp_path, second):
    content = as_csv([(text, "A title", stars) for text, stars in reviews()], ("text", "title", "label"))
    content += as_csv([("A title", *row) for row in reviews()], second)
    with pytest.raises(DataError, match="line 42: a second header has its columns in another order"):
        read(save(tmp_path, content))


def test_a_rule_below_the_header_is_reported(tmp_path):
    rows = with_word_labels(reviews())
    assert read(save(tmp_path, as_csv([("----", "-----"), *rows]))) == (rows, [2])


@pytest.mark.parametrize("header", [("", "text", "label"), ("text", "label"), ("", "0", "1")])
def test_row_numbers_from_pandas_and_r(tmp_path, header):
    rows = reviews()
    assert read(save(tmp_path, as_csv([(at, *row) for at, row in enumerate(rows)], header))) == (rows, [])


@pytest.mark.parametrize(("header_end", "row_end"), [(("",), ("",)), ((), ("",)), (("", ""), ())])
def test_separators_at_the_ends_of_lines(tmp_path, header_end, row_end):
    rows = reviews()
    path = save(tmp_path, as_csv([row + row_end for row in rows], ("text", "label", *header_end)))
    assert read_grid(path) == (["text", "label"], [list(row) for row in rows])


def test_rows_of_units_and_totals_are_reported(tmp_path):
    rows = reviews()
    assert read(save(tmp_path, as_csv([("(words)", "(stars)"), *rows, ("Total", "123")]))) == (rows, [2, 43])


def test_a_last_review_may_read_total(tmp_path):
    rows = reviews(texts={39: "Average"})
    assert read(save(tmp_path, as_csv(rows))) == (rows, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "empty"), ("\ufeff\n \n", "empty"), (",,\n,,\n", "empty|no "), ("text,label", "only a header")],
)
def test_no_rows(tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        read(save(tmp_path, content))
