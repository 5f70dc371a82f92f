"""Each advice is given where the data calls for it, and not elsewhere. A baseline stands in for the trained model."""

import random
import warnings

import numpy as np
import pytest

from lightning_finetune.data.baselines import Estimates
from lightning_finetune.data.text import TextData
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.run.advice import Evidence, against_the_best_baseline, what_would_help
from lightning_finetune.run.quality import fitted_baselines
from lightning_finetune.tasks.scores import softmax
from tests import tiny


def judged(path, rows, header=("text", "label"), model="tfidf", sharpen=False, **options):
    tiny.write_csv(path / "rows.csv", rows, header)
    data = TextData(path=path / "rows.csv", text_column="text", label_column="label", test_fraction=0.4, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FineTuneWarning)
        data.load(seed=0)
    baselines = fitted_baselines(data, [])
    scored = Estimates(data.scored_rows, baselines[model].estimates)
    sure = Estimates(scored.rows, softmax(4 * np.log(scored.values))) if sharpen else scored
    evidence = Evidence(data, scored, sure, baselines, dict([data.linear_baseline_maker()]))
    verdict = against_the_best_baseline(evidence)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FineTuneWarning)
        advice = what_would_help(evidence, verdict, has_diverged=False)
    return verdict, dict(each.split(": ", 1) for each in advice)


def noise(rng):
    return " ".join(rng.choices(tiny.FILLER, k=9))


def test_a_good_model_on_clean_rows_gets_no_advice_and_a_guess_loses(tmp_path):
    verdict, advice = judged(tmp_path, tiny.review_rows(600))
    assert (verdict.outcome, verdict.baseline, verdict.lead, advice) == ("ties", "tfidf", 0, {})
    verdict, advice = judged(tmp_path, tiny.review_rows(600), model="majority")
    assert verdict.outcome == "loses" and list(advice) == ["Other training"]


@pytest.mark.slow
@pytest.mark.parametrize("label", ["class", "number"])
def test_a_column_that_tells_the_label_is_named_and_no_other(tmp_path, label):
    """The file is sorted by its label and longer than the sample, so the first column would tell the label too."""
    rng, rows = random.Random(0), []
    for at in range(3300):
        kind = at >= 1650
        price, value = rng.gauss(3 * kind, 1), "ab"[kind] if label == "class" else kind + rng.gauss(0, 0.1)
        rows.append((at, f"u{rng.random()}", rng.choice("xyz"), f"{price:.3f}", noise(rng), value))
    _, advice = judged(tmp_path, rows, ("n", "user", "shop", "price", "text", "label"))
    assert "on 'price' alone" in advice["A column that is not used"]
    assert advice["A column that is not used"].endswith("'data.text_column=[price,text]'.")


def test_columns_and_texts_of_noise_are_no_help(tmp_path):
    rng = random.Random(0)
    rows = [(rng.random(), rng.choice("xyz"), noise(rng), rng.choice("ab")) for _ in range(300)]
    advice = judged(tmp_path, rows, ("price", "shop", "text", "label"))[1]
    assert next(iter(advice)) == "Other inputs, or far more rows" and "A column that is not used" not in advice


def test_a_score_that_still_rises_with_the_rows_asks_for_more(tmp_path):
    """Each of 500 words decides the label, and few of them have been seen."""
    rng = random.Random(0)
    rows = [(f"w{word} n{at}", "ab"[word % 2]) for at, word in enumerate(rng.choices(range(500), k=1500))]
    assert "from half of the training rows to all" in judged(tmp_path, rows)[1]["More labels"]


def test_wrong_labels_are_counted(tmp_path):
    rows = [(text, "bad" if at % 25 == 1 else label) for at, (text, label) in enumerate(tiny.review_rows(2000))]
    assert "doubtful_labels.csv" in judged(tmp_path, rows, sharpen=True)[1]["Checking labels"]


def test_an_unknown_language_comes_first(tmp_path, bert):
    rows = [(f"очень вкусный чай {text}", label) for text, label in tiny.review_rows(200)]
    (heading, advice), *_ = judged(tmp_path, rows, tokenizer=str(bert))[1].items()
    assert heading == "Another language's encoder" and "multilingual" in advice
