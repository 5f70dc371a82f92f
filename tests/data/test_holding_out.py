"""No row is scored that the model trains on, or has trained on."""

import random
from datetime import datetime, timedelta
from itertools import combinations

import numpy as np
import pytest

from lightning_finetune import DataError, FineTuneWarning, old_runs
from lightning_finetune.data.splits import split_rows
from lightning_finetune.data.table import TableData
from lightning_finetune.data.table.encoder import TableEncoder
from lightning_finetune.data.task import Source, TaskData
from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.hashes import exact_text_hashes
from lightning_finetune.data.trained_rows import NO_ROWS, TrainedRows
from lightning_finetune.models.lineage import TRAINED_ROWS_KEY, for_a_checkpoint, in_checkpoint
from tests import tiny

REVIEWS = tiny.review_rows(600)
ORDERS = [(f"o{at}", at * 0.37, random.Random(at).randrange(2)) for at in range(600)]
HEADER = ("order", "price", "label")
pytestmark = pytest.mark.filterwarnings("ignore:Too rare", "ignore:The .* test rows hold only")


@pytest.fixture
def load(tmp_path):
    def call(rows, header=("text", "label"), *, validation=None, test=None, after=None, seed=0, **options):
        for key, part in (("path", rows), ("validation_path", validation), ("test_path", test)):
            if part is not None:
                options[key] = str(tiny.write_csv(tmp_path / f"{key}.csv", part, header))
        columns = {"label_column": "label", "sparse_columns": ["order"], "dense_columns": ["price"]}
        data = TextData(**options) if header[0] == "text" else TableData(**columns, **options)
        data.trained_before = after.trained_rows if after else NO_ROWS
        data.load(seed)
        return data

    return call


def rows_of(data, *splits):
    return {data.describe(row).lower().strip("!") for split in splits for row in data.splits[split]}


def assert_apart(data):
    assert not any(rows_of(data, one) & rows_of(data, other) for one, other in combinations(data.splits, 2))
    facts = data.summary()
    assert sum(facts["splits"].values()) + sum(facts["rows_left_out"].values()) == facts["rows_read"]


@pytest.mark.parametrize(("rows", "header"), [(REVIEWS, ("text", "label")), (ORDERS, HEADER)], ids=["texts", "table"])
@pytest.mark.parametrize(
    ("given", "overlapping", "left_out"),
    [
        ({"test": slice(380, 480)}, 20, [20, 0, 0]),
        ({"validation": slice(370, 470)}, 30, [30, 0, 0]),
        ({"validation": slice(390, 490), "test": slice(485, 585)}, 15, [10, 5, 0]),
        ({"validation": slice(300, 450), "test": slice(350, 500)}, 200, [100, 100, 0]),
    ],
)
def test_a_row_in_two_files_stays_in_the_later(load, rows, header, given, overlapping, left_out):
    data = load(rows[:400], header, **{split: rows[part] for split, part in given.items()})
    assert_apart(data)
    facts = data.summary()
    assert (facts["rows_overlapping"], list(facts["rows_left_out"].values())) == (overlapping, left_out)


def test_the_training_file_as_the_test_file_stops(load):
    with pytest.raises(DataError, match="is left for train: they are copies"):
        load(REVIEWS, test=REVIEWS)


def test_copies_in_punctuation_stay_together_and_are_no_conflict(load):
    data = load([*REVIEWS[:200], *((f"{text}!", "loud") for text, _ in REVIEWS[:200])])
    assert_apart(data)
    assert data.summary()["rows_conflicting"] == 0


def test_a_repeated_table_is_kept_apart_and_one_of_few_values_keeps_its_rows(load):
    repeated = load(ORDERS * 3, HEADER)
    assert_apart(repeated)
    assert repeated.features.sparse == {"order": []}
    rows = [(f"o{9 - at % 5}", at % 7, at % 2) for at in range(600)]
    few = load(rows, HEADER, test=rows[:100])
    assert few.summary()["splits"] == {"train": 540, "validation": 60, "test": 100}
    assert few.features.sparse == {"order": ["o5", "o6", "o7", "o8", "o9"]}
    assert not few.trained_rows.found_beyond_chance(few.sources["test"].hashes).any()


def test_no_ancestors_row_is_scored(load):
    first = load(REVIEWS[:400])
    assert rows_of(load(REVIEWS[:400], after=first), "test") == rows_of(first, "test")
    second = load(REVIEWS[400:], after=first)
    third = load([(f"{text.upper()}!", label) for text, label in REVIEWS], after=second, seed=1)
    assert not rows_of(third, "validation", "test") & (rows_of(first, "train") | rows_of(second, "train"))
    assert third.summary()["splits"] == pytest.approx({"train": 480, "validation": 60, "test": 60}, abs=2)
    assert third.summary()["rows_trained_before"] == 480


def test_after_a_run_that_learned_every_row_half_of_the_new_ones_train(load, tmp_path):
    first = load(REVIEWS[:300], validation=REVIEWS[500:550], test=REVIEWS[550:])
    second = load([*REVIEWS[:300], *((text, "new") for text, _ in REVIEWS[300:360])], after=first)
    assert second.summary()["splits"] == {"train": 330, "validation": 15, "test": 15}
    second.trained_rows.save(tmp_path)
    stored = for_a_checkpoint(second.trained_before, second.trained_here)
    assert TrainedRows.of_model_folder(tmp_path).held_out == 30
    assert in_checkpoint({TRAINED_ROWS_KEY: stored}, "here").held_out == 30


def test_given_files_lose_the_ancestors_rows(load):
    first = load(REVIEWS[:200], validation=REVIEWS[200:250], test=REVIEWS[250:300])
    second = load(
        REVIEWS[:20] + REVIEWS[400:], validation=REVIEWS[190:250], test=REVIEWS[:200] + REVIEWS[245:300], after=first
    )
    assert second.summary()["splits"] == {"train": 220, "validation": 45, "test": 55}


def test_a_file_with_no_new_row_stops(load):
    first = load(REVIEWS[:200], validation=REVIEWS[200:250], test=REVIEWS[250:300])
    with pytest.raises(DataError, match=r"(?s)has trained on them.*data\.test_path"):
        load(REVIEWS[:200], after=first)
    assert len(load(REVIEWS[:200], test=REVIEWS[250:300], after=first).splits["validation"]) == 0


def dated(rows, days=60):
    return [(*row, datetime(2024, 1, 1) + timedelta(at * 7 % days)) for at, row in enumerate(rows)]


def days_of(data, rows):
    return [sorted({(rows[row][-1] - datetime(2024, 1, 1)).days for row in part}) for part in data.splits.values()]


def test_a_table_is_split_by_a_time_that_the_model_does_not_read(load):
    header, rows = (*HEADER, "sold"), dated(ORDERS)
    data = load(rows, header)
    assert days_of(data, rows) == [list(range(48)), list(range(48, 54)), list(range(54, 60))]
    assert (data.summary()["split"], data.summary()["time_column"]) == ("time", "sold")
    assert load(rows, header, split="random").summary()["split"] == "random"
    assert days_of(load(dated(ORDERS, 2), header), dated(ORDERS, 2)) == [[0], [0], [1]]


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_times_of_typed_files(tmp_path, suffix):
    import pandas

    rows, path = dated(ORDERS[:100], 10), tmp_path / f"orders.{suffix}"
    frame = pandas.DataFrame(rows, columns=[*HEADER, "sold"])
    (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(path, index=False)
    data = TableData(path=str(path), label_column="label", sparse_columns=["order"])
    data.load(0)
    assert days_of(data, rows)[1:] == [[8], [9]]


def test_texts_are_split_by_time_when_asked(load):
    header, rows = ("text", "label", "date"), dated(REVIEWS, 11)
    assert load(rows, header).summary()["split"] == "random"
    rows.append((*rows[0][:2], datetime(2024, 1, 11)))
    data = load(rows, header, split="time")
    assert days_of(data, rows)[1:] == [[9], [10]] and data.summary()["rows_left_out"]["train"] == 1
    with pytest.raises(DataError, match="no column of times"):
        load(REVIEWS, split="time")


def test_the_vocabulary_of_words_spells_out_no_row(load):
    rows = [("zeta yak yak xenon", "bad"), ("zeta yak yak xenon!", "bad"), ("pear oak", "bad"), ("pear a oak", "bad")]
    data = load(rows + REVIEWS[:100], validation=REVIEWS[100:150], test=REVIEWS[150:200])
    ids = data.tokenizer.backend.get_vocab()
    assert not {"zeta", "yak", "xenon"} & ids.keys() and ids["oak"] < ids["pear"]


def test_an_old_run_keeps_its_split(load):
    rows = [*REVIEWS[:200], *((f"{text}!", label) for text, label in REVIEWS[:200])]
    with old_runs.loading(is_old=True):
        with pytest.warns(FineTuneWarning, match="overlap in 50 rows"):
            texts = load(rows, test=REVIEWS[:50])
        table = load(dated(ORDERS * 2), (*HEADER, "date"), split="random")
    groups = exact_text_hashes(text for text, _ in rows)
    expected = split_rows(texts.label_ids[:400], [0.9, 0.1], seed=0, groups=groups)
    assert np.array_equal(texts.splits["train"], expected[0])
    assert np.array_equal(table.splits["test"], split_rows(table.label_ids, [0.8, 0.1, 0.1], seed=0)[2])


def test_a_raw_row_gets_the_ids_of_training_where_a_column_has_two_spellings(load):
    data = load([(("true", "True", "false")[at % 3], *row[1:]) for at, row in enumerate(ORDERS)], HEADER)
    encoder = TableEncoder(data.features)
    served = [encoder.parse(encoder.cells(data.raw_row(row)))[0] for row in range(3)]
    assert served == data.inputs(np.arange(3))[0].tolist()
    assert data.raw_row(2)["order"] is False


def test_doubtful_dates_do_not_stop_a_table_that_is_not_split(load):
    rows = [(*row, f"{1 + at % 12}/{1 + at % 7}/2024") for at, row in enumerate(ORDERS)]
    data = load(rows[:400], (*HEADER, "date"), validation=rows[400:500], test=rows[500:])
    assert data.summary()["splits"] == {"train": 400, "validation": 100, "test": 100}


def test_the_keys_of_a_source_may_be_a_list():
    class Visits(TaskData):
        def read(self):
            return {
                "train": Source("visits", [str(at // 2 % 2) for at in range(200)], keys=[at // 2 for at in range(200)])
            }

        def inputs(self, rows):
            raise NotImplementedError

    data = Visits()
    data.load(0)
    assert not set(data.splits["train"] // 2) & set(data.splits["test"] // 2)
