import pytest

from lightning_finetune import DataError
from lightning_finetune.data import read_labelled_text
from lightning_finetune.reading.cells import normalize_label
from lightning_finetune.reading.columns import find_column, find_text_column
from lightning_finetune.reading.opening import open_table
from tests.reading.files import as_csv, reviews, save, with_word_labels

COUNT = 60
TEXTS, STARS = zip(*reviews(COUNT), strict=True)
OTHER_STARS = [stars for _, stars in reviews(COUNT, seed=1)]
WORDS = [word for _, word in with_word_labels(reviews(COUNT))]
IDS = [f"A{at:05}" for at in range(COUNT)]
TITLES = [f"Week {at}" for at in range(COUNT)]
LONG = [text * 5 for text in TEXTS]
FLAGS = ["YN"[at % 2] for at in range(COUNT)]


def table(folder, columns, header=True):
    return save(folder, as_csv(zip(*columns.values(), strict=True), list(columns) if header else None))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"review_id": IDS, "star_rating": STARS, "helpful_votes": OTHER_STARS, "review_body": TEXTS}, (3, 1)),
        ({"reviewText": TEXTS, "overall": STARS, "description": LONG, "verified": FLAGS}, (0, 1)),
        ({"content": TEXTS, "score": STARS, "replyContent": LONG, "thumbsUpCount": OTHER_STARS}, (0, 1)),
        ({"text": TEXTS, "label_text": [f"{stars} of five" for stars in STARS], "label": STARS}, (0, 2)),
        ({"feedback": TEXTS, "category": FLAGS, "rating": STARS}, (0, 2)),
        ({"feedback": WORDS, "Meinung": TEXTS}, (1, 0)),
        ({"utterance": TEXTS, "intent": WORDS, "channel": FLAGS}, (0, 1)),
        ({"Nr": IDS, "Kopf": TITLES, "Meinung": TEXTS, "Urteil": WORDS, "Laden": ["Nord"] * COUNT}, (2, 3)),
        ({"内容": [f"这个茶壶第{at}天就坏了" for at in range(COUNT)], "类": STARS}, (0, 1)),
        ({"title": TEXTS, "text": ["so good", "so bad"] * (COUNT // 2), "label": STARS}, (1, 2)),
    ],
)
def test_columns_are_found_where_there_is_no_doubt(tmp_path, columns, expected):
    result = read_labelled_text(table(tmp_path, columns))
    assert (result.text_column, result.label_column) == tuple(list(columns)[at] for at in expected)


def test_columns_are_found_with_no_header(tmp_path):
    result = read_labelled_text(table(tmp_path, {"a": STARS, "b": IDS, "c": TITLES, "d": TEXTS}, header=False))
    assert (result.text_column, result.label_column, result.texts) == ("4", "1", list(TEXTS))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": TEXTS, "stars": STARS, "sentiment": WORDS}, r"(?s)several.*stars.*sentiment.*data\.label_column"),
        ({"text": TEXTS, "Note": STARS, "Art": FLAGS}, r"(?s)several.*Note.*Art"),
        ({"sentence1": TEXTS, "sentence2": TEXTS, "label": STARS}, r"(?s)several.*sentence1.*data\.text_column"),
        ({"Ware": [text * 4 for text in LONG], "Meinung": LONG, "label": STARS}, r"(?s)several.*Ware.*Meinung"),
        ({"id": IDS, "text": TEXTS, "verified": FLAGS}, "no column that looks like the label"),
        ({"id": IDS, "date": ["3 May 2024"] * COUNT, "label": STARS}, "no column that looks like the text"),
        ({"text": TEXTS, "label": [""] * COUNT, "Art": FLAGS}, "the label is blank"),
        ({"review": [""] * COUNT, "summary": TEXTS, "label": STARS}, "the text is blank"),
        ({"text": TEXTS}, "has one column"),
    ],
)
def test_doubt_is_an_error(tmp_path, columns, message):
    with pytest.raises(DataError, match=message):
        read_labelled_text(table(tmp_path, columns))


def test_a_file_sorted_by_label_does_not_hide_it(tmp_path):
    rows = [(text, str(at // 1200), "ab"[at % 2]) for at, (text, _) in enumerate(reviews(1500))]
    with pytest.raises(DataError, match="several columns"):
        read_labelled_text(save(tmp_path, as_csv(rows, None)))
    assert read_labelled_text(save(tmp_path, as_csv([row[:2] for row in rows], None))).labels.names == ["0", "1"]


def test_find_column_by_name_or_position(tmp_path):
    with open_table(table(tmp_path, {" Text ": TEXTS, "İÇERİK": LONG, "label": STARS, "LABEL": WORDS})) as opened:
        found = [find_column(opened, name, "data.x") for name in ("text", "içerik", "LABEL", 3, "3")]
        assert found == [0, 1, 3, 2, 2]
        with pytest.raises(DataError, match=r"data\.x=3 or data\.x=4"):
            find_column(opened, "Label", "data.x")
        with pytest.raises(DataError, match=r"(?s)Did you mean 'Text'.*LABEL: .*Set data\.x"):
            find_column(opened, "Txet", "data.x")
        for position in (0, 5, -1):
            with pytest.raises(DataError, match="counted from 1"):
                find_column(opened, position, "data.x")


def test_the_text_of_an_unlabelled_file(tmp_path):
    with open_table(table(tmp_path, {"Nr": IDS, "Meinung": TEXTS})) as opened:
        assert find_text_column(opened) == 1


@pytest.mark.parametrize("cell", ["5", " 5 ", "5.0", "5.00", "5,0", "+5", "5e0", "5.0E+00", "\uff15", "5\u200b", "5."])
def test_spellings_of_five(cell):
    assert normalize_label(cell) == "5"


@pytest.mark.parametrize("cell", ["007", "4.5", "-1", "100", "1,2", "1e5", "5 stars", "²", "12345678901234567890123"])
def test_labels_that_stay(cell):
    assert normalize_label(cell) == cell
