import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from lightning_finetune import ConfigError, DataError, FineTuneWarning, Predictor
from lightning_finetune.commands import evaluate
from lightning_finetune.reading.spans import scheme_of, spans_of
from lightning_finetune.run.formats import huggingface, pipeline_worker
from lightning_finetune.tasks import Classification
from lightning_finetune.tasks.resampling import intervals, is_surely_worse
from lightning_finetune.tasks.sections import Tested as Rows
from tests import tiny

RELEASE = Path(__file__).parents[1] / "releases" / "004faee"
TWO_CLASSES = Classification(["no", "<b>yes"], ("accuracy", "macro_f1"))


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def guesses(random, targets, share_right):
    return np.eye(2)[np.where(random.random(len(targets)) < share_right, targets, 1 - targets)] * 0.8 + 0.1


@pytest.mark.parametrize(("name", "file"), [("text", "reviews.csv"), ("table", "orders.csv")])
def test_a_folder_of_the_first_release_is_scored(name, file):
    model, answers = Predictor(RELEASE / name / "finished/model"), read_rows(RELEASE / name / "answers.csv")
    run = json.loads((RELEASE / name / "finished/result.json").read_text())
    result, truth = model.evaluate(RELEASE / file), [row[run["data"]["label_column"]] for row in answers]
    assert list(result["test"]) == list(run["test"]) and not result["warnings"]
    if name == "text":
        assert result["test"]["accuracy"] == metrics.accuracy_score(truth, [row["prediction"] for row in answers])
    else:
        chances = [abs((row["prediction"] == "0") - float(row["confidence"])) for row in answers]
        assert result["test"]["auc"] == pytest.approx(metrics.roc_auc_score(truth, chances), abs=0.005)


@pytest.mark.parametrize("file", ["label_lists.csv", "prices.csv", "tags.conll"])
def test_a_folder_with_no_label_style_is_scored(file):
    release = RELEASE.with_name("c256e4d")
    finished = release / Path(file).stem / "finished"
    result, run = (
        Predictor(finished / "model").evaluate(release / file),
        json.loads((finished / "result.json").read_text()),
    )
    assert list(result["test"]) == list(run["test"]) and not result["warnings"]
    facts = [key for key in ("rows_read", "classes", "numbers") if key in run["data"]]
    assert [result["data"][key] for key in facts] == [run["data"][key] for key in facts]


def test_a_first_release_folder_reads_ratings_as_its_run_did(tmp_path):
    run = Path(shutil.copytree(RELEASE / "table/finished", tmp_path / "run"))
    expected = Predictor(run / "model").evaluate(RELEASE / "orders.csv")["test"]
    result = json.loads((run / "result.json").read_text())
    result["config"]["data"]["positive_from"] = 4
    (run / "result.json").write_text(json.dumps(result))
    rows = [(row["customer"], row["price"], 3 + int(row["returned"])) for row in read_rows(RELEASE / "orders.csv")]
    ratings = tiny.write_csv(tmp_path / "ratings.csv", rows, header=("customer", "price", "returned"))
    assert Predictor(run / "model").evaluate(ratings)["test"] == expected
    (run / "result.json").write_text("[]")
    assert "accuracy" in Predictor(run / "model").evaluate(RELEASE / "orders.csv", label_column="returned")["test"]


def test_another_label_column_than_the_trained_one_is_named(classifier, tmp_path):
    model = Predictor(classifier.folder / "model")
    path = tiny.write_csv(tmp_path / "rows.csv", tiny.review_rows(40, seed=2), header=("text", "sentiment"))
    with pytest.warns(FineTuneWarning, match=r"trained on 'label', but .* taken from 'sentiment'"):
        model.evaluate(path)
    assert not model.evaluate(path, label_column="sentiment")["warnings"]


def test_a_new_flag_column_is_named_and_a_missing_one_refused(command, quick, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "_in_another_process", pipeline_worker.answers)
    marks = np.random.default_rng(0).integers(2, size=(120, 4))
    rows = [(text, *line) for (text, _), line in zip(tiny.review_rows(120), marks.tolist(), strict=True)]

    def file(width):
        header = ("text", "taste", "price", "box", "smell")[: width + 1]
        return tiny.write_csv(tmp_path / f"{width}.csv", [row[: width + 1] for row in rows], header=header)

    settings = f"data.path={file(3)}", "trainer.max_steps=1", "baselines=false", "export.formats=[huggingface]"
    model = Predictor(command(*quick, *settings).folder / "model")
    with pytest.warns(FineTuneWarning, match="does not know: 'smell'"):
        wider = model.evaluate(file(4))
    assert wider["test"] == model.evaluate(file(3))["test"]
    with pytest.warns(FineTuneWarning, match="each counts as a mistake"):
        named = model.evaluate(file(4), label_column=["taste", "price", "box", "smell"])
    assert named["data"]["unknown_labels"] == {"smell": marks[:, 3].sum()}
    assert named["test"]["macro_f1"] == pytest.approx(wider["test"]["macro_f1"] * 3 / 4)
    with pytest.raises(DataError, match="lacks the label columns 'box'"):
        model.evaluate(file(2))


def test_a_missing_huggingface_folder_is_said_to_need_the_native_head():
    with pytest.raises(ConfigError, match=r"needs the native head\. Start a new run"):
        Predictor(RELEASE / "text/finished/model", format="huggingface")


def test_unknown_labels_count_as_mistakes_and_other_spellings_do_not(classifier, tmp_path):
    rows, model = tiny.review_rows(40, seed=2), Predictor(classifier.folder / "model")
    plain = model.evaluate(tiny.write_csv(tmp_path / "plain.csv", rows))
    changed = [*((text, label.upper()) for text, label in rows), ("the tea", "so-so"), ("the box", "so-so")]
    with pytest.warns(FineTuneWarning, match=r"'so-so' \(2\).*counts as a mistake"):
        result = model.evaluate(tiny.write_csv(tmp_path / "changed.csv", changed), tmp_path / "scores")
    assert result["test"]["accuracy"] == pytest.approx(plain["test"]["accuracy"] * 40 / 42)
    assert result["data"]["unknown_labels"] == {"so-so": 2} and "so-so" not in str(result["warnings"])
    with pytest.raises(DataError, match="mostly has labels that the model does not know"):
        model.evaluate(tiny.write_csv(tmp_path / "other.csv", [(text, f"{label}ish") for text, label in rows]))


def test_spans_of_an_unknown_kind_are_missed(finished, tmp_path):
    tagger = finished("words", "tagging")
    model, rows = Predictor(tagger.folder / "model"), [tuple(row.values()) for row in read_rows(tagger.file)]
    rows = [
        (words, tags.replace("B-blame", "B-doubt") if at % 4 == 0 else tags) for at, (words, tags) in enumerate(rows)
    ]
    found = [
        [model.labels[at] for at in each.argmax(1)] for each in model.probabilities(json.loads(w) for w, _ in rows)
    ]
    scheme = scheme_of({*model.labels, "B-doubt"})
    true = {(at, span) for at, (_, tags) in enumerate(rows) for span in spans_of(json.loads(tags), scheme)}
    found = {(at, span) for at, tags in enumerate(found) for span in spans_of(tags, scheme)}
    with pytest.warns(FineTuneWarning, match="does not know: 'doubt'"):
        result = model.evaluate(tiny.write_csv(tmp_path / "rows.csv", rows, ("tokens", "tags")), tmp_path / "scores")
    assert result["test"]["span_f1"] == pytest.approx(2 * len(true & found) / (len(true) + len(found)))


def test_mistakes_end_with_status_2_and_spare_the_run(classifier, serve):
    before, arguments = classifier.files(), (classifier.folder / "model", classifier.file)
    for more, expected in {
        ("--output", classifier.folder): "result.json already exists",
        ("--format", "onnx"): "has no model.onnx",
        ("--format", "gguf"): "There is no format",
        ("--label-column", "stars"): "has no column 'stars'",
    }.items():
        assert expected in serve(evaluate, *arguments, *more, status=2)
    assert classifier.files() == before


def test_the_report_names_the_model(classifier, bert):
    page = (classifier.folder / "report.html").read_text()
    assert f"<h1>{bert.name}, fine-tuned on rows.csv</h1>" in page
    assert "Reliability diagram" in page


def test_the_figures_of_thresholds_are_those_of_scikit_learn():
    random = np.random.default_rng(0)
    chances = random.random(500)
    targets = (random.random(500) < chances).astype(int)
    tested = Rows(targets, np.stack([1 - chances, chances], 1), str, str)
    section = "".join(TWO_CLASSES.sections(tested)["Choosing a threshold"])
    assert f"AUC: {metrics.roc_auc_score(targets, chances):.3f}" in section and "<b>" not in section
    figures = metrics.precision_recall_fscore_support(targets, chances >= 0.3, average="binary")[:3]
    assert "".join(f'<td class="figure">{each:.3f}</td>' for each in figures) in section


@pytest.mark.parametrize("rows", [400, 8000])
def test_the_interval_of_a_share_is_the_binomial_one(rows):
    random = np.random.default_rng(rows)
    targets = random.integers(2, size=rows)
    estimates = guesses(random, targets, 0.8)
    share = np.mean(estimates.argmax(1) == targets)
    margin = 1.96 * np.sqrt(share * (1 - share) / rows)
    expected = [share - margin, share + margin]
    assert intervals(TWO_CLASSES, targets, estimates)["accuracy"] == pytest.approx(expected, abs=0.15 * margin)


def test_a_fall_counts_only_where_chance_does_not_explain_it():
    targets = np.arange(200) % 2
    right = np.eye(2)[targets] * 0.8 + 0.1
    for mistakes, expected in ((0, False), (3, False), (7, True)):
        worse = np.concatenate([1 - right[:mistakes], right[mistakes:]])
        assert is_surely_worse(TWO_CLASSES, targets, worse, than=right) is expected
        assert not is_surely_worse(TWO_CLASSES, targets, right, than=worse)
