"""The frozen encoder as the start and as a baseline, and a tokenizer that does not fit the texts."""

import random
import warnings

import numpy as np
import pytest
import tokenizers
import torch

from lightning_finetune import FineTuneWarning
from lightning_finetune.data.baselines import Estimates
from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.encoder import TextTokenizer
from lightning_finetune.data.text.tokenizers import warn_of_foreign_texts
from lightning_finetune.models import frozen
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.run.starting import prepare_start
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.linear_heads import LinearHead
from lightning_finetune.tasks.scores import softmax
from tests import tiny

ENGLISH = "the parcel arrived early and everything inside works exactly as described"
TURKISH = "kargo erken geldi ve kutudan her sey anlatildigi gibi sorunsuz calisiyor"
RUSSIAN = "посылка пришла раньше срока и всё внутри работает точно по описанию"


def loaded(path, bert, **options):
    data = TextData(path=str(path), tokenizer=str(bert), validation_fraction=0, test_fraction=0.4)
    data.load(seed=0)
    return data, pretrained_classifier(data, name=str(bert), **options)


def started(data, model):
    start = prepare_start(model, data, torch.device("cpu"), "32-true", may_cache=True, with_baseline=True)
    start.apply(model, data)
    return start


@pytest.mark.parametrize("head", ["mean", "native"])
def test_the_model_starts_as_the_frozen_baseline(bert, tmp_path, head, monkeypatch):
    monkeypatch.setattr(Task, "largest_reach", np.inf)
    monkeypatch.setattr(frozen, "_LEAST_SPREAD", 0)
    data, model = loaded(tiny.write_reviews(tmp_path / "rows.csv", count=200), bert, head=head)
    baseline = started(data, model).baseline(data.rows_for_baselines())
    with torch.no_grad():
        logits = model(*data.inputs(data.scored_rows)).double().numpy()
    # The model has the class weights in it, and the baseline a threshold in their place.
    np.testing.assert_allclose(softmax(logits - np.log(data.label_weights())), baseline.estimates, atol=1e-3)
    assert baseline.task.decisions(baseline.estimates).tolist() == logits.argmax(1).tolist()


def test_vectors_that_all_point_one_way_get_a_small_head_with_the_same_answers(bert, tmp_path):
    data, model = loaded(tiny.write_reviews(tmp_path / "rows.csv", count=200), bert)
    vectors = 1 + 1e-3 * (np.eye(16)[data.label_ids] + np.random.default_rng(0).normal(size=(200, 16)) / 2)
    heads = frozen.FrozenHeads(model, data, Estimates(np.arange(200), vectors))
    assert not heads.can_be_trained_on
    head, baseline = heads.starting_head(data.splits["train"]), heads.baseline(data.rows_for_baselines())
    assert (
        abs(head.weight).max() < 3
        and baseline.task.score(data.label_ids[data.scored_rows], baseline.estimates)["accuracy"] > 0.8
    )
    assert (
        head.outputs(vectors[data.scored_rows]).argmax(1).tolist()
        == baseline.task.decisions(baseline.estimates).tolist()
    )


def test_out_of_fold_estimates_have_not_seen_their_row(bert, tmp_path):
    rng = random.Random(0)
    rows = [(text, rng.choice("ab")) for text, _ in tiny.review_rows(60)]
    data, model = loaded(tiny.write_csv(tmp_path / "rows.csv", rows), bert)
    vectors = Estimates(np.arange(60), np.eye(60) * 100)
    rows, estimates = frozen.FrozenHeads(model, data, vectors).out_of_fold()
    assert rows.tolist() == data.splits["train"].tolist() and abs(estimates - 0.5).max() < 0.25


def test_a_large_file_gives_a_sample_for_the_start_and_no_baseline(bert, tmp_path, monkeypatch):
    data, model = loaded(tiny.write_reviews(tmp_path / "rows.csv", count=400), bert)
    work = sum(weight.numel() for weight in model.parameters()) * data.lengths.sum()
    monkeypatch.setattr(frozen, "_MOST_WORK", work / 2)
    rows = frozen.rows_to_freeze(model, data, at_any_cost=False)
    assert 60 < len(rows) < 100 and set(rows) < set(data.splits["train"])
    start = started(data, model)
    assert start.competes and start.baseline is None and start.out_of_fold() is None


@pytest.mark.parametrize(
    ("labels", "most_rows", "expected"), [(2, 200, 40), (8, 200, 160), (12, 200, 200), (2, 300, 240)]
)
def test_a_sample_follows_the_number_of_labels_but_few_rows_all_count(
    bert, tmp_path, monkeypatch, labels, most_rows, expected
):
    rows = [(text, f"kind {at % labels}") for at, (text, _) in enumerate(tiny.review_rows(400))]
    data, model = loaded(tiny.write_csv(tmp_path / "rows.csv", rows), bert)
    limits = {"_MOST_WORK": 1, "_SHARE_OF_WORK_FOR_A_SAMPLE": 1e30, "_ROWS_OF_A_SAMPLE": most_rows}
    for name, value in {**limits, "_ROWS_FOR_EACH_LABEL": 20, "_FEWEST_ROWS_OF_A_SAMPLE": 30}.items():
        monkeypatch.setattr(frozen, name, value)
    assert len(frozen.rows_to_freeze(model, data, at_any_cost=False)) == pytest.approx(expected, abs=3)


def test_new_labels_join_a_kept_head_at_their_own_probability(bert, tmp_path):
    rows = [(text, "abc"[at % 3]) for at, (text, _) in enumerate(tiny.review_rows(300))]
    data, model = loaded(tiny.write_csv(tmp_path / "rows.csv", rows), bert)
    rng, train = np.random.default_rng(0), data.splits["train"]
    vectors = 3 * np.eye(16)[data.label_ids] + rng.normal(size=(300, 16))
    heads = frozen.FrozenHeads(model, data, Estimates(np.arange(300), vectors))
    fitted = heads.head(train)
    # The same known classes, with something added to all of a row's logits.
    kept = LinearHead((fitted.weight + rng.normal(size=16)) * [[1], [1], [0]], fitted.bias + 7)
    joined = heads.beside(kept, [2], train)
    assert np.array_equal(joined.weight[:2], kept.weight[:2])
    assert abs(softmax(joined.outputs(vectors)) - softmax(fitted.outputs(vectors))).mean() < 0.02


@pytest.mark.parametrize(
    ("sentence", "finding"), [(ENGLISH, None), (TURKISH, "cuts a word into"), (RUSSIAN, "does not know 100%")]
)
def test_a_tokenizer_of_another_language_is_named(sentence, finding):
    trained = tokenizers.BertWordPieceTokenizer()
    trained.train_from_iterator([ENGLISH] * 5 + ["qabcdefghijklmnopqrstuvwxyz"], show_progress=False)
    rng = random.Random(0)
    texts = [" ".join(rng.choices(sentence.split(), k=8)) for _ in range(30)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FineTuneWarning)
        warn_of_foreign_texts(TextTokenizer(tokenizers.Tokenizer.from_str(trained.to_str()), 0), "english", texts)
    assert [finding in str(each.message) for each in caught] == ([True] if finding else [])


def is_called_foreign(text, vocabulary):
    ids = {piece: at for at, piece in enumerate(["[UNK]", *sorted(vocabulary)])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    with warnings.catch_warnings(record=True):
        return bool(warn_of_foreign_texts(TextTokenizer(backend, 0), "any", [text] * 30))


def pieces_of(text, size):
    return {"##" * bool(at) + word[at : at + size] for word in text.split() for at in range(0, len(word), size)}


@pytest.mark.parametrize(
    ("size", "others", "is_foreign"), [(2, "ч π ש ب", True), (2, "чай πολύ שלום", False), (1, "чай πολύ שלום", True)]
)
def test_a_vocabulary_of_many_languages_may_cut_each_of_them_finer(size, others, is_foreign):
    assert is_called_foreign(TURKISH, {*pieces_of(TURKISH, size), *ENGLISH.split(), *others.split()}) == is_foreign


def test_capitals_are_no_other_language():
    assert not is_called_foreign(ENGLISH.upper(), {*ENGLISH.split(), *pieces_of(ENGLISH.upper(), 1)})


@pytest.mark.parametrize("sentence", ["وصل الطرد متأخرا وكانت العلبة تالفة", "पार्सल देर आया और डिब्बा टूटा लेकिन विक्रेता"])
@pytest.mark.parametrize(("size", "is_foreign"), [(1, True), (3, False)])
def test_a_script_that_spares_vowels_has_short_pieces_but_not_single_letters(sentence, size, is_foreign):
    assert is_called_foreign(sentence, pieces_of(sentence, size)) == is_foreign
