import gzip
import json

import numpy as np
import pytest

from lightning_finetune import ConfigError, DataError
from lightning_finetune.data.table import TableData
from lightning_finetune.data.table.encoder import Features, category
from tests import tiny

COLUMNS = {"label_column": "Stars", "sparse_columns": ["user"], "dense_columns": ["price"], "positive_from": 4}


def loaded(path, **options):
    data = TableData(path=str(path), **options)
    data.load(seed=0)
    return data


@pytest.fixture
def shop(tmp_path):
    rows = [(f"u{row % 7}", row, 1 + row % 5) for row in range(200)]
    rows[3], rows[4], rows[5], rows[6] = ("u1", "cheap", 2), ("u1", 3, "NA"), ("once", "", 5), ("u1", "inf", 5)
    return tiny.write_csv(tmp_path / "shop.csv", rows, header=("user", "price", "stars"))


def test_a_gzipped_criteo_log_with_missing_values(tmp_path):
    path = tmp_path / "day_0.gz"
    path.write_bytes(gzip.compress(tiny.write_criteo(tmp_path / "train.txt").read_bytes()))
    data = loaded(path)
    ids, dense = data.inputs(np.arange(600))
    assert data.summary()["rows_dropped"] == 0 and ids.shape == (600, 26) and dense.shape == (600, 13)
    assert data.features.vocabulary_sizes == [7] + [10] * 25
    assert dense.isfinite().all() and 0.15 < (dense == 0).float().mean() < 0.25


def test_any_table_given_its_columns(shop, tmp_path):
    data = loaded(shop, **COLUMNS)
    assert [(row.line, row.reason) for row in data.sources["train"].dropped] == [
        (5, "price is 'cheap', which is not a number"),
        (6, "the label 'NA' marks a missing value"),
        (8, "price is infinite"),
    ]
    assert data.label_ids[:5].tolist() == [0, 0, 0, 1, 0] and data.describe(3) == "user=once, price="
    assert [tensor.tolist() for tensor in data.inputs(np.array([3]))] == [[[0]], [[0.0]]]
    data.write_model_files(tmp_path)
    assert Features.open(tmp_path) == data.features


@pytest.mark.parametrize(
    ("change", "error", "expected"),
    [
        ({"positive_from": None}, DataError, "data.positive_from=4"),
        ({"sparse_columns": None, "dense_columns": None}, DataError, "a Criteo log has 40"),
        ({"sparse_columns": ["usr"]}, DataError, "user"),
        ({"sparse_columns": ["price"], "dense_columns": ["user"]}, DataError, "move columns that hold words"),
        ({"sparse_columns": ["user", "stars"]}, ConfigError, "'stars' is named twice"),
    ],
)
@pytest.mark.filterwarnings("ignore:Too rare")
def test_mistakes_are_named(shop, change, error, expected):
    with pytest.raises(error, match=expected):
        loaded(shop, **COLUMNS | change)


def test_an_id_may_be_spelt_as_a_float_but_a_hash_is_no_number():
    assert [category(cell) for cell in ("7.0", " 7", "007", "12e45670", "v1.0")] == [
        "7",
        "7",
        "007",
        "12e45670",
        "v1.0",
    ]


def test_columns_of_0_and_1_are_several_labels(tmp_path):
    rows = [(f"k{at % 6}", at % 2, int(at % 6 > 2)) for at in range(60)]
    path = tiny.write_csv(tmp_path / "orders.csv", rows, header=("kind", "a", "b"))
    data = TableData(path=str(path), sparse_columns=["kind"], label_column=["a", "b"])
    data.load(seed=0)
    assert data.learning_task.name == "multi_label" and data.row_targets.tolist() == [list(row[1:]) for row in rows]


@pytest.mark.parametrize("any_spelling", [False, True])
def test_features_are_written_in_the_newest_format_and_keep_their_rule(tmp_path, any_spelling):
    (features := Features({"sold": ["True"]}, {}, any_spelling)).save(tmp_path)
    assert json.loads((tmp_path / "features.json").read_text())["format_version"] == 2
    assert Features.open(tmp_path) == features
