"""Long texts: their windows, the batches of those, and a whole run against the stock model."""

import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_finetune import Predictor, load_model
from lightning_finetune.data.batches import PassagePlan, TrainingPlan
from lightning_finetune.data.task import Target
from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.encoder import PairEncoder, TextEncoder, TextTokenizer, in_chunks
from lightning_finetune.data.windows import Windows
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.old_runs import loading
from lightning_finetune.run.task_module import weighted_loss
from tests import tiny
from tests.data.test_encoders import PROCESSORS, backend

small = st.integers(1, 5)


@pytest.mark.parametrize("kind", PROCESSORS)
def test_windows_are_the_tokenizers_own_rows_for_parts_that_make_up_the_texts(kind):
    rng, stock = random.Random(0), backend(PROCESSORS[kind])
    tokenizer = TextTokenizer(backend(PROCESSORS[kind]), 0)
    encoder = PairEncoder(tokenizer, 16, ["a", "b"], with_segments=True, window_length=12)
    for _ in range(100):
        first, second = (rng.choices(letters, k=rng.choice([1, 3, 5, 7, 40])) for letters in ("abcd", "efgh"))
        rows = encoder.encode([encoder.parse([" ".join(first), " ".join(second)])])
        firsts, seconds = [], []
        for window in rows.examples_of(np.arange(1)):
            ids, _, segments = (each[0].tolist() for each in rows.inputs(np.array([window])))
            words = list(map(stock.id_to_token, ids))
            firsts.append([word for word in words if word in "abcd"])
            seconds.append([word for word in words if word in "efgh"])
            (theirs,) = stock.encode_batch_fast([(" ".join(firsts[-1]), " ".join(seconds[-1]))])
            assert (ids, segments) == (theirs.ids, theirs.type_ids)
        for text, parts in ((first, firsts), (second, seconds)):
            assert all(part == text for part in parts) or [word for part in parts for word in part] == text
        fits = len(stock.encode(" ".join(first), " ".join(second))) <= 16
        assert len(firsts) == 1 if fits else rows.lengths.max() <= 12 and np.ptp(rows.lengths) <= 2


def test_few_long_texts_are_tokenized_at_a_time():
    assert [len(chunk) for chunk in in_chunks(["long " * 120_000] * 5)] == [2, 2, 1]


def plan_of(counts, batch_size, accumulation, grouped, kind=PassagePlan):
    random = np.random.default_rng(0)
    counts = np.repeat(counts, 2)
    windows = Windows(counts, random.integers(100, 257, counts.sum()), 256)
    rows, weights = np.arange(0, len(counts), 2), random.uniform(1, 5, len(counts))
    rest = rows, weights, batch_size, accumulation, 0, windows.lengths if grouped else None
    return windows, PassagePlan(windows, *rest) if kind is PassagePlan else kind(*rest)


def gradient_of(plan, step, world_size, outputs):
    """Of a loss that is not linear, for the outputs of all windows."""
    outputs = outputs.clone().requires_grad_()
    for index in range(step * plan.accumulation, min((step + 1) * plan.accumulation, len(plan))):
        for rank in range(world_size):
            share = plan.share(3, index, rank, world_size)
            assert 0 < len(share.rows) < plan.batch_size + 16
            pooling = None if share.pooling is None else torch.tensor(share.pooling)
            losses = Target(None, None, None, pooling).pooled(outputs[share.rows]).exp()
            (losses @ torch.tensor(share.weights) / world_size / plan.accumulation).backward()
    return outputs.grad


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.sampled_from([1, 1, 2, 5, 40]), min_size=1, max_size=8), small, small, small, st.booleans())
def test_a_step_is_bounded_and_the_same_on_any_devices(counts, batch_size, accumulation, world_size, grouped):
    windows, plan = plan_of(counts, batch_size, accumulation, grouped)
    whole = plan_of(counts, batch_size * accumulation, 1, grouped)[1]
    outputs = torch.randn(len(windows.lengths))
    assert -(-len(plan) // accumulation) == len(whole)
    for step in range(len(whole)):
        torch.testing.assert_close(gradient_of(plan, step, world_size, outputs), gradient_of(whole, step, 1, outputs))
    seen = np.concatenate([whole.share(3, step, 0, 1).rows for step in range(len(whole))])
    assert sorted(seen) == list(windows.of(plan.rows))
    assert sorted(row for index in range(len(plan)) for row in plan.batch(3, index)) == list(plan.rows)


@pytest.mark.parametrize("grouped", [False, True])
def test_short_texts_are_batched_as_if_there_were_no_windows(grouped):
    ours, plain = (plan_of([1] * 433, 2, 2, grouped, kind)[1] for kind in (PassagePlan, TrainingPlan))
    assert len(ours) == len(plain)
    for index in range(len(plain)):
        share, expected = ours.share(1, index, 0, 1), plain.share(1, index, 0, 1)
        assert share.pooling is None and list(share.rows) == list(expected.rows)
        np.testing.assert_allclose(share.weights, expected.weights, rtol=1e-6)


def test_a_long_row_counts_as_much_as_a_short_one():
    windows, plan = plan_of([1] * 400 + [8] * 400, 32, 1, grouped=False)
    plan = PassagePlan(windows, plan.rows, np.ones(1600), 32, 1, 0, None)
    weights = np.zeros(1600)
    for share in (plan.share(0, index, 0, 1) for index in range(len(plan))):
        np.add.at(weights, windows.rows[share.rows], share.weights)
    assert weights[:800].sum() == pytest.approx(weights[800:].sum(), rel=0.03)


def long_rows(count, seed=0):
    """Only the last words tell the label. The model has room for 64 tokens."""
    rng = random.Random(seed)
    labels = [("good", "bad")[at % 2] for at in range(count)]
    ends = {"good": ["great"] * 40, "bad": ["awful"] * 40}
    return [(" ".join(rng.choices(tiny.FILLER, k=rng.randint(62, 110)) + ends[label]), label) for label in labels]


def by_hand(model, tokenizer, text):
    """The head on the mean over all tokens of even windows."""
    start, *ids, end = tokenizer.backend.encode(text).ids
    count = -(-len(ids) // 62)
    parts = [ids[len(ids) * at // count : len(ids) * (at + 1) // count] for at in range(count)]
    windows = [torch.tensor([[start, *part, end]]) for part in parts]
    total = sum(model(each, torch.ones_like(each))[0] * each.numel() for each in windows)
    return total / sum(each.numel() for each in windows)


def loaded(path, tokenizer, **options):
    data = TextData(path=str(path), tokenizer=str(tokenizer), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data.load(seed=0)
    return data


def test_a_run_learns_from_the_ends_of_long_texts_and_serves_them_as_it_trained(command, bare, bert, tmp_path):
    path, new = tiny.write_csv(tmp_path / "long.csv", long_rows(120)), long_rows(10, seed=1)
    run = command(*bare, f"data.path={path}", "trainer.max_epochs=4", "export.formats=[torchscript]")
    assert (run.result["data"]["rows_truncated"], run.result["data"]["rows_in_windows"]) == (0, 120)

    model, served, data = load_model(run.folder), Predictor(run.folder / "model"), loaded(path, bert, batch_size=999)
    assert [answer.label for answer in served.predict([text for text, _ in new])] == [label for _, label in new]
    texts = [new[0][0], "great tea", "the tea was " * 999 + "awful"]
    with torch.no_grad():
        expected = torch.stack([by_hand(model, data.tokenizer, text) for text in texts]).softmax(1)
        np.testing.assert_allclose(served.probabilities(texts), expected, atol=1e-4)

        share, rows = data.plan_training(1, False).share(0, 0, 0, 1), data.splits["train"]
        wrong = torch.tensor(1 - data.row_targets)
        target = Target(
            wrong[data.row_layout.rows_of(share.rows)], torch.tensor(share.weights), None, torch.tensor(share.pooling)
        )
        outputs = torch.stack([by_hand(model, data.tokenizer, data.texts[row]) for row in rows])
        torch.testing.assert_close(
            weighted_loss(data.learning_task, model(*data.inputs(share.rows)), target),
            torch.nn.functional.cross_entropy(outputs, wrong[rows]),
        )


@pytest.mark.slow
def test_a_file_that_is_served_without_its_windows_is_removed(command, bare, tmp_path, monkeypatch):
    """Of 300 test rows, only one is long."""
    path, stock = tiny.write_csv(tmp_path / "test.csv", tiny.review_rows(299, seed=7) + long_rows(1)), TextEncoder.open
    monkeypatch.setattr(TextEncoder, "open", lambda *arguments: replace(stock(*arguments), window_length=None))
    run = command(*bare, f"data.test_path={path}", "trainer.max_steps=2", "export.formats=[torchscript]", status=1)
    assert "given row 300 of" in run.output and not (run.folder / "model" / "model.pt").exists()


def test_a_text_is_whole_up_to_the_models_limit_and_an_old_run_still_cuts(tmp_path):
    rows = [*tiny.review_rows(40), ("tea " * 510, "good"), ("box " * 511, "bad")]
    path, bert = tiny.write_csv(tmp_path / "rows.csv", rows), tiny.write_bert(tmp_path / "bert", positions=512)
    assert list(loaded(path, bert).lengths[40:]) == [512, 172, 172, 173]
    with loading(is_old=True):
        old = loaded(path, bert)
    assert list(old.lengths[40:]) == [256, 256] and old.facts()["rows_truncated"] == 2


def test_prediction_counts_the_rows_that_a_set_length_cuts(classifier, tmp_path):
    model, rows = Predictor(classifier.folder / "model"), [("great tea", "good"), ("awful " * 30, "bad")]
    path = tiny.write_csv(tmp_path / "rows.csv", rows)
    with pytest.warns(FineTuneWarning, match="1 of 2 texts are truncated to 24 tokens") as caught:
        model.predict([text for text, _ in rows])
        model.predict_file(path, tmp_path / "answers.csv")
        assert model.evaluate(path)["data"]["rows_truncated"] == 1
    assert sum("truncated" in str(each.message) for each in caught) == 3
