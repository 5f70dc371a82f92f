"""What the training file settles about its labels, and that given files and evaluation are read by it."""

import json
import random
from itertools import cycle, islice
from types import SimpleNamespace

import pytest

from lightning_finetune import DataError, old_runs
from lightning_finetune.data.kinds import KINDS
from lightning_finetune.data.labelled_rows import FileToScore
from lightning_finetune.data.table import TableData
from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.encoder import TextEncoder
from lightning_finetune.prediction.scored_file import read_to_score
from lightning_finetune.tasks.labels import LabelColumn
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
FLAGS = ("price", "size", "smell")
_rng = random.Random(0)
TRUTH = [[_rng.randrange(2) for _ in FLAGS] for _ in range(120)]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file_of(labels, name="rows.csv", header=("label",), count=120):
    """The labels repeat to fill the rows."""
    cells = [label if isinstance(label, list) else [label] for label in islice(cycle(labels), count)]
    rows = [(" ".join(_rng.choices(tiny.FILLER, k=3)), *row) for row in cells]
    return tiny.write_csv(name, rows, header=("text", *header))


def read(path, **options):
    """The task and the sources, without the work of splitting and encoding."""
    data = TextData(path=str(path), **options)
    data.sources = data.read()
    data.task = data._task_class.from_labels(LabelColumn(data.sources["train"].labels.counts(), "label", str(path)))
    return data


def targets_of(data, split="train"):
    return data.task.targets(list(data.sources[split].labels)).tolist()


def evaluated(data, path, config=None):
    """The file as evaluation reads it for a model that was trained on `data`."""
    config = json.loads(json.dumps(data.label_config if config is None else config))
    model = SimpleNamespace(task=data.task, config=config, kind=KINDS[0], encoder=TextEncoder(None, 8, ["text"]))
    return read_to_score(model, FileToScore(path, None, None, None))


def later(training, labels, header=("label",), **options):
    """The targets of a later file, which are the same whether it is given to the run or evaluated."""
    path = file_of(labels, "later.csv", header, len(labels))
    given = targets_of(read(training, test_path=str(path), **options), "test")
    assert evaluated(read(training, **options), path).targets.tolist() == given
    return given


@pytest.mark.parametrize(
    "scores",
    [
        [step / 10 for step in range(11)],
        [0, 0.25, 0.5, 0.75, 1],
        [1, 1.33, 1.67, 2, 2.33],
        range(0, 101, 5),
        range(0, 101, 25),
        [*range(0, 96, 5), 33],
        range(0, 41, 2),
        [f"{step}%" for step in range(10, 91, 10)],
    ],
)
def test_scores_are_not_taken_for_classes(scores):
    with pytest.raises(DataError, match=r"data\.task=regression"):
        read(file_of(scores))


@pytest.mark.parametrize(
    "labels",
    [
        [0, 2, 4],
        [-1, 1],
        [-1, 0, 1],
        [-1, 0, 0, 0, 1, 1, 1, 1],
        [*[-2, 0, 1, 2] * 8, -1],
        [200, 301, 404, 500, 503],
        ["-", "+", "0"],
        ["?", "!", "."],
        ["1.1", "1.2", "1.10", "2.1", "2.2"],
        [f"3.{entry}" for entry in range(1, 15)],
        ["kır", "kir"],
    ],
)
def test_sound_classes_stay_as_they_are(labels):
    data = read(file_of(labels))
    assert sorted(data.task.labels) == sorted(set(map(str, labels))) and not data.sources["train"].dropped


@pytest.mark.parametrize(
    ("spellings", "labels"),
    [
        (["iade", "iade", "İade", "IADE", "fiyat", "fiyat", "FİYAT"], ["fiyat", "iade"]),
        (["kır", "kır", "KIR", "kir", "kir", "KİR"], ["kir", "kır"]),
        (["4.5", "4.50", "4", "4.00", "3.5"], ["3.5", "4", "4.5"]),
    ],
)
def test_spellings_of_one_label(spellings, labels):
    assert read(file_of(spellings)).task.labels == labels


def test_labels_that_are_all_in_two_forms_leave_doubt():
    with pytest.raises(DataError, match=r"'1\.1' and '1\.10'"):
        read(file_of(["1.1", "1.10", "1.2", "1.20"]))


@pytest.mark.parametrize(
    ("labels", "mark", "task"),
    [
        ([0, 1, 2], "-1", None),
        ([1, 2, 3], "-1.0", "regression"),
        ([-3.5, 20, 41], "9999", "regression"),
        ([-1, 0, 1], "-99", None),
        *((["good", "bad", "fair"], mark, None) for mark in ("-1", "-", "?", "\N{EM DASH}")),
        (["a|b", "b|a", "-"], "?", None),
        (["[0, 2]", "[1]", "[]"], "[-1]", None),
        (["[O, B-a, O]", "[B-a, I-a, O]", "[O, O, B-b]"], "[O, ?, B-a]", None),
    ],
)
def test_a_mark_costs_its_row(labels, mark, task):
    data = read(file_of([*labels * 13, mark]), task=task)
    assert [row.line for row in data.sources["train"].dropped] == [41, 81, 121] and len(data.texts) == 117
    assert "marks a missing value" in data.sources["train"].dropped[0].reason


@pytest.mark.parametrize("labels", [[*[0, 1] * 10, -1], [0, 1, 2, -1], ["price", "size", "-"]])
def test_a_mark_that_could_be_a_label_is_asked_about(labels):
    mark = labels[-1]
    with pytest.raises(DataError, match=rf'data\.unlabelled=\["{mark}"\]'):
        read(file_of(labels))
    assert str(mark) in read(file_of(labels), unlabelled=[]).task.labels
    assert str(mark) not in read(file_of(labels), unlabelled=[mark]).task.labels


def test_a_table_drops_a_mark_before_its_threshold():
    path = file_of([*[1, 5, 4] * 13, -1])
    (source,) = TableData(path=str(path), sparse_columns=["text"], positive_from=4).read().values()
    assert list(source.labels) == ["0", "1", "1"] * 39


def sheet(yes, no, gap=None):
    """Every other row has a `gap`, if that is given."""
    rows = [[yes if cell else no for cell in row] for row in TRUTH]
    return [
        [gap if gap is not None and at % 6 == 2 * n else cell for n, cell in enumerate(row)]
        for at, row in enumerate(rows)
    ]


@pytest.mark.parametrize("gap", ["", "NaN", "-1", "?", "n/a"])
def test_a_gap_among_0_and_1_is_unjudged(gap):
    assert targets_of(read(file_of(sheet(1, 0, gap), header=FLAGS))) == sheet(1, 0, -1)


def test_a_gap_in_a_list_of_0_and_1_is_unjudged():
    cells = [json.dumps(row).replace('"-"', "null") for row in sheet(1, 0, "-")]
    assert targets_of(read(file_of(cells), task="multi_label")) == sheet(1, 0, -1)


@pytest.mark.parametrize(("yes", "no"), [("x", ""), ("1.0", "NaN"), (1, -1), ("x", "-")])
def test_a_sheet_with_no_zeros_has_another_no(yes, no):
    assert targets_of(read(file_of(sheet(yes, no), header=FLAGS))) == TRUTH
    assert targets_of(read(file_of(sheet(yes, no, "?"), header=FLAGS))) == sheet(1, 0, -1)


def test_a_stray_zero_among_blanks_is_asked_about():
    rows = sheet(1, "")
    rows[5][rows[5].index("")] = 0
    path = file_of(rows, header=FLAGS)
    with pytest.raises(DataError, match=r"data\.blank_is_no=true"):
        read(path)
    assert targets_of(read(path, blank_is_no=True)) == TRUTH
    assert later(file_of(sheet(1, ""), header=FLAGS), rows, FLAGS) == TRUTH


def test_later_sheets_keep_the_meaning_of_a_blank():
    partly = file_of(sheet(1, 0, ""), header=FLAGS)
    assert later(partly, [[1, "", 0], ["", "", ""], ["", 1, ""]], FLAGS) == [[1, -1, 0], [-1, 1, -1]]
    with pytest.raises(DataError, match="writes no 0"):
        later(partly, sheet("x", ""), FLAGS)
    assert later(file_of(TRUTH, header=FLAGS), sheet("x", ""), FLAGS) == TRUTH
    assert later(file_of(sheet("x", ""), header=FLAGS), sheet(1, 0, ""), FLAGS) == sheet(1, 0, -1)


def test_later_numbers_keep_their_decimal_mark_and_unit():
    training = file_of(["512,50 €", "1.520 €", "700 €"])
    assert later(training, ["1.520 €", "2.000 €"], task="regression") == [1520, 2000]
    with pytest.raises(DataError, match=r"can be 1\.52 or 1520"):
        later(training, ["1.520 €", "12.5 €"], task="regression")
    with pytest.raises(DataError, match="several units"):
        later(training, ["$15"], task="regression")


def test_later_lists_keep_their_separator():
    training = file_of(["price|Food, drink", "Food, drink|price", "price", "size|price", ""])
    assert later(training, ["Food, drink", "PRICE"]) == [[1, 0, 0], [0, 1, 0]]
    assert later(training, ["Food, drink", "size, price"]) == [[1, 0, 0], [0, 1, 1]]
    old_folder = evaluated(read(training), file_of(["Food, drink", "size"], "new.csv"), {"label_column": "label"})
    assert old_folder.targets[:2].tolist() == [[1, 0, 0], [0, 0, 1]]


def test_later_classes_are_those_of_training_however_rare():
    assert later(file_of([1, 2, 3, "unrated"]), [*[1] * 9, "unrated", -1]) == [*[0] * 9, 3]
    assert later(file_of([-1, 0, 1]), [*[0, 1] * 20, -1])[-1] == 0
    assert later(file_of(["1.1", "1.2", "1.10"]), ["1.10", "1.10"]) == [1, 1]


def test_later_tags_keep_their_scheme():
    data = read(file_of(["O PER PER", "LOC O O"]), task="tagging", text_column="text", label_column="label")
    path = tiny.write_csv("later.csv", [('["a", "b"]', '["PER", "PER"]')] * 3, header=("text", "label"))
    assert evaluated(data, path).targets[0].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("labels", "blank", "header"), [(["a|b", "b|a", "a"], "", ("label",)), (TRUTH, ["", "", ""], FLAGS)]
)
def test_a_file_that_nobody_has_labelled_is_refused(labels, blank, header):
    training, path = file_of(labels, header=header), file_of([blank], "later.csv", header)
    for action in (lambda: read(training, test_path=str(path)), lambda: evaluated(read(training), path)):
        with pytest.raises(DataError, match=r"gives no row a label|has no rows with"):
            action()


def test_an_old_run_resumes_on_the_labels_that_it_had():
    with old_runs.loading(is_old=True):
        labels = read(file_of(["iade", "İade", "1.1", "1.10", "-1", "?"]), task="classification").task.labels
        assert labels == ["-1", "1.1", "?", "iade", "İade"]
        assert read(file_of(["O b-a e-a"]), task="tagging", label_column="label").task.kinds == ["a", "e-a"]
        data = read(file_of([[1, "", 0], [0, 1, 1], [1, "NaN", 0], ["", "", ""]] + [[0, 0, 1]] * 36, header=FLAGS))
        assert targets_of(data)[:3] == [[1, 0, 0], [0, 1, 1], [0, 0, 1]] and len(data.texts) == 114


@pytest.mark.parametrize(("other", "kinds", "rows"), [(".", [".", "?"], 120), ("PER", ["PER"], 90)])
def test_a_question_mark_is_a_tag_beside_other_punctuation(other, kinds, rows):
    data = read(file_of(["O O ?", *[f"O O {other}"] * 3]), task="tagging", text_column="text", label_column="label")
    assert (data.task.kinds, len(data.texts)) == (kinds, rows)
