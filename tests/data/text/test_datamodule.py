import numpy as np
import pytest
import transformers

from lightning_finetune import ConfigError, DataError, FineTuneWarning
from lightning_finetune.data.text import TextData
from lightning_finetune.tasks.classes import class_weights
from lightning_finetune.tasks.labels import in_order
from tests import tiny


def loaded(**options):
    data = TextData(
        **{key: str(value) if key.endswith(("path", "tokenizer")) else value for key, value in options.items()}
    )
    data.load(seed=0)
    return data


def test_batches_are_those_of_the_stock_tokenizer(tmp_path):
    bert, rows = tiny.write_bert(tmp_path / "bert"), np.array([7, 0, 31, 7])
    with pytest.warns(FineTuneWarning, match="truncated to 12 tokens"):
        data = loaded(path=tiny.write_reviews(tmp_path / "r.csv", 300), tokenizer=bert, max_length=12)
    texts = [data.texts[row] for row in rows]
    stock = transformers.AutoTokenizer.from_pretrained(bert)(texts, padding=True, truncation=True, max_length=12)
    assert [tensor.tolist() for tensor in data.inputs(rows)] == [stock["input_ids"], stock["attention_mask"]]


def test_copies_of_a_text_stay_on_one_side(tmp_path):
    rows = tiny.review_rows(150)
    data = loaded(path=tiny.write_csv(tmp_path / "r.csv", rows + [(text.upper(), label) for text, label in rows]))
    train, validation, test = ({data.texts[row].lower() for row in part} for part in data.splits.values())
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 150


def test_a_test_split_of_mostly_copies_is_warned_of(tmp_path):
    with pytest.warns(FineTuneWarning, match="test rows hold only 10 distinct ones"):
        loaded(path=tiny.write_csv(tmp_path / "r.csv", tiny.review_rows(100) * 3))


def test_the_word_tokenizer_learns_from_training_rows_alone(tmp_path):
    test_rows = [(f"{text} zebra zebra", label) for text, label in tiny.review_rows(40, seed=1)]
    data = loaded(path=tiny.write_reviews(tmp_path / "a.csv"), test_path=tiny.write_csv(tmp_path / "b.csv", test_rows))
    assert data.tokenizer.backend.encode("Tea zebra").tokens == ["[CLS]", "tea", "[UNK]"]


def test_given_files_must_spell_the_labels_alike(tmp_path):
    test_rows = [(text, str(int(label == "good"))) for text, label in tiny.review_rows(40, seed=1)]
    with pytest.raises(DataError, match=r"Most test rows have labels that no training row has: '0', '1'"):
        loaded(path=tiny.write_reviews(tmp_path / "a.csv"), test_path=tiny.write_csv(tmp_path / "b.csv", test_rows))


def test_a_rare_class_is_warned_of(tmp_path):
    rows = [*tiny.review_rows(300), ("so so", "middling"), ("neither", "middling")]
    with pytest.warns(FineTuneWarning, match=r"Too rare to score.*'middling'"):
        loaded(path=tiny.write_csv(tmp_path / "r.csv", rows))


def test_too_few_rows_and_a_lone_test_file_are_named(tmp_path):
    two = tiny.write_csv(tmp_path / "r.csv", [("great tea", "good"), ("stale tea", "bad")])
    with pytest.raises(DataError, match="too few distinct rows"):
        loaded(path=two)
    with pytest.raises(ConfigError, match=r"Add data\.path"):
        loaded(test_path=two)


def test_a_model_folder_with_no_tokenizer_is_refused(tmp_path):
    bert = tiny.write_bert(tmp_path / "bert")
    for file in bert.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match="tokenizer"):
        loaded(path=tiny.write_reviews(tmp_path / "r.csv", 300), tokenizer=bert)


def test_labels_sort_by_value_then_by_alphabet():
    assert in_order(["10", "b", "2", "nan", "-1", "a", "2"]) == ["-1", "2", "10", "a", "b", "nan"]


@pytest.mark.parametrize(
    ("counts", "weighting", "expected"),
    [
        ([90, 10], "auto", [1, 3]),
        ([60, 40], "auto", [1, 1]),
        ([90, 10], "balanced", [1, 9]),
        ([90, 10], "none", [1, 1]),
    ],
)
def test_class_weights(counts, weighting, expected):
    assert class_weights(np.array(counts), weighting) == pytest.approx(expected)
