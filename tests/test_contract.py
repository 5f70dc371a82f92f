"""What holds for every task with every kind of input, from the file to the served answer.

The cases come from the package's own lists. A new task or kind needs its rows in tests/finished_runs.py.
"""

import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from lightning_finetune import ConfigError, Predictor, load_model
from lightning_finetune.commands import evaluate, predict
from lightning_finetune.data.kinds import KIND_AND_ENCODER
from lightning_finetune.model_folder import read_model_config
from lightning_finetune.tasks.base import tasks_by_name
from tests.finished_runs import experiment_for, write_rows
from tests.run.runs import assert_same_bits, read_rows

TASKS = {name: task for name, task in tasks_by_name().items() if task.__module__.startswith("lightning_finetune.")}
TASKS_OF_INPUTS = {
    inputs: [name for name, task in TASKS.items() if task.unit == encoder.unit]
    for inputs, (_, encoder) in KIND_AND_ENCODER.items()
}
CASES = [(inputs, task) for inputs, tasks in TASKS_OF_INPUTS.items() for task in tasks]
# A second run is dear, so the encoders take the tasks in turn.
RESUMED = [(inputs, tasks[at % len(tasks)]) for at, (inputs, tasks) in enumerate(TASKS_OF_INPUTS.items(), 1)]
# Each task, and each kind of input.
QUICK = [(inputs, task) for inputs, task in CASES if inputs in ("text", "words") or task == "classification"]
HEADING = {
    "classification": "Confusion matrix",
    "multi_label": "Labels, the worst first",
    "regression": "Predicted against true",
    "tagging": "Kinds of span, the worst first",
}


def test_every_task_is_run_and_resumed():
    assert {task for _, task in CASES} == set(TASKS) and {task for _, task in RESUMED} >= set(TASKS) - {
        "classification"
    }


@pytest.mark.parametrize(
    ("inputs", "task"), [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_from_the_file_to_the_served_answer(finished, serve, command, monkeypatch, inputs, task):
    """One test, so that the run is made once however the tests are shared out."""
    run = finished(inputs, task)
    model = Predictor(run.folder / "model")
    the_task_is_found_and_learned(run, inputs, task)
    the_scores_are_those_of_the_written_answers(run, model, serve, task)
    the_files_of_rows_have_the_served_answers(run, serve, task)
    evaluation_gives_the_runs_scores(run, serve)
    the_command_writes_every_probability(run, model, serve, task)
    if model.format == "huggingface":
        transformers_gives_the_same_answers(run, model, inputs, task)
    if (inputs, task) in RESUMED:
        a_stopped_run_resumes_to_the_same_model(run, model, command, monkeypatch, task)


@pytest.mark.parametrize("inputs", ["table", "image"])
@pytest.mark.parametrize("task", [name for name in TASKS if name not in TASKS_OF_INPUTS["table"]])
def test_a_kind_with_no_encoder_for_the_task_says_so(command, bert, inputs, task):
    write_rows("rows.csv", "table", "classification")
    settings = *experiment_for(inputs, bert), "data.path=rows.csv", f"data.task={task}"
    assert f"data.task={task} is for texts" in command(*settings, status=2).output


def written_answers(run, serve, *options):
    serve(predict, run.folder / "model", run.file, "--output", "answers.csv", *options)
    with Path("answers.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def the_task_is_found_and_learned(run, inputs, task):
    result, config = run.result, read_model_config(run.folder / "model")
    assert (result["data"]["task"], config["task"], config["inputs"]) == (task, task, inputs)
    assert result["data"]["rows_dropped"] == result["data"].get("rows_truncated", 0) == 0
    linear = {"table": TASKS[task].linear_baseline, "words": "word_features", "image": "pixels"}.get(inputs, "tfidf")
    frozen = [] if inputs == "table" else ["frozen_encoder"]
    assert list(result["baselines"]) == [TASKS[task].constant_baseline, linear, *frozen]
    score = "pearson" if "pearson" in result["test"] else next(iter(result["test"]))
    constant, linear, *_ = (scores[score] or 0 for scores in result["baselines"].values())
    assert min(result["test"][score], linear) > 0.9 and constant < 0.7
    assert f"<h2>{HEADING[task]}</h2>" in (run.folder / "report.html").read_text(encoding="utf-8")
    headline, kept = next(iter(result["test"])), run.checkpoint()["callbacks"]
    scores = [each[headline] for each in kept["History"]["validations"]]
    if result["training"]["weights"] == "start":
        scores.append(result["validation"][headline])
    assert result["validation"][headline] == (min if headline == "rmse" else max)(scores)
    # Classes have them where the run weighs classes, which that of a table does not.
    assert bool(config.get("thresholds")) == (task == "multi_label" or (task == "classification" and inputs != "table"))


def the_scores_are_those_of_the_written_answers(run, model, serve, task):
    rows = written_answers(run, serve)
    given = [row["prediction"] for row in rows]
    if task == "classification":
        of_truth = [abs((row["prediction"] != row["label"]) - float(row["confidence"])) for row in rows]
        expected = {"loss": -np.log(of_truth).mean()}
        assert [answer.label for answer in model.predict(run.rows)] == given
    elif task == "multi_label":
        binarizer = MultiLabelBinarizer(classes=model.labels)
        pair = [binarizer.fit_transform(list(map(json.loads, each))) for each in (run.labels, given)]
        expected = {f"{average}_f1": metrics.f1_score(*pair, average=average) for average in ("micro", "macro")}
        assert run.result["data"]["rows_with_no_label"] > 50
    elif task == "regression":
        pair = run.labels, list(map(float, given))
        expected = {
            "rmse": metrics.root_mean_squared_error(*pair),
            "mae": metrics.mean_absolute_error(*pair),
            "pearson": stats.pearsonr(*pair).statistic,
            "spearman": stats.spearmanr(*pair).statistic,
        }
    else:
        return a_long_text_gets_its_spans(run, model, rows)
    assert {name: run.result["test"][name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)


def the_files_of_rows_have_the_served_answers(run, serve, task):
    tested, doubtful = (read_rows(run.folder / name) for name in ("test_predictions.csv", "doubtful_labels.csv"))
    served = written_answers(run, serve)
    assert [(row["file"], row["line"]) for row in tested] == [(str(run.file), str(at + 2)) for at in range(40)]
    if task == "regression":
        assert [float(row["label"]) for row in tested] == list(run.labels)
        ours, theirs = ([float(row["prediction"]) for row in rows] for rows in (tested, served))
        assert ours == pytest.approx(theirs, rel=1e-4)
    else:
        assert [row["prediction"] for row in tested] == [row["prediction"] for row in served]
        assert np.mean([row["prediction"] == row["label"] for row in tested]) > 0.8
        assert "<h2>Abstaining</h2>" in (run.folder / "report.html").read_text(encoding="utf-8")
    assert len(doubtful) < 50 and all(row["label"] != row["suggested"] for row in doubtful)
    assert run.result["verdict"]["baseline"] != TASKS[task].constant_baseline


def a_long_text_gets_its_spans(run, model, rows):
    text = "  the tea\N{NO-BREAK SPACE}was " + "this box is Great-Tasty lovely and my dog food is awful and " * 8
    ((spans, _),) = model.predict([text])
    expected = [("praise", "Great-Tasty lovely"), ("blame", "awful")] * 8
    assert len(rows) == len(run.rows) and [(span["label"], span["text"]) for span in spans] == expected
    assert all(text[span["start"] : span["end"]] == span["text"] for span in spans)


def evaluation_gives_the_runs_scores(run, serve):
    said = serve(evaluate, run.folder / "model", run.file, "--output", "scores")
    result = json.loads(Path("scores/result.json").read_text())
    assert result["test"] == pytest.approx(run.result["test"], rel=1e-4, abs=1e-5)
    name, constant = next(iter(run.result["baselines"].items()))
    assert result["baselines"] == {name: pytest.approx(constant)}
    ((name, (least, most)),) = result["intervals"].items()
    assert least <= result["test"][name] <= most and "95% interval" in said
    assert "Scores beside the baselines" in Path("scores/report.html").read_text()


def the_command_writes_every_probability(run, model, serve, task):
    if task == "regression":
        assert "has no probabilities" in serve(predict, run.folder / "model", run.file, "--probabilities", status=2)
        with pytest.raises(ConfigError, match="has no probabilities"):
            model.probabilities(run.rows)
        return
    rows = written_answers(run, serve, "--probabilities")
    given = [json.loads(row["tokens"]) for row in rows] if task == "tagging" else run.rows
    for row, expected in zip(rows, model.probabilities(given), strict=True):
        written = [json.loads(row[f"probability_{label}"]) for label in model.labels]
        np.testing.assert_allclose(np.transpose(written), expected, atol=1e-5)


def transformers_gives_the_same_answers(run, model, inputs, task):
    """Through the code in the card, through its pipeline alone, and through the network beside `load_model`."""
    folder, card, rows = run.folder / "model/hf", {}, run.rows[:8]
    code = (folder / "README.md").read_text().split("```")[1].removeprefix("python")
    exec(code.replace("THIS_FOLDER", str(folder)), card)
    pipeline, theirs = card["model"], rows
    assert isinstance(pipeline, transformers.Pipeline)
    if inputs == "pair":
        rows = [tuple(row.values()) for row in rows]
        theirs = [{"text": first, "text_pair": second} for first, second in rows]
    if inputs == "words":
        theirs = rows = [*rows, *(f" ({row.replace(' ', ',', 2)}) great-awful. " * 9 for row in rows[1:4])]
    for row, (label, _) in zip(theirs, model.predict(rows), strict=True):
        answer = card["answer"](row)
        assert answer == pytest.approx(label, rel=1e-5) if task == "regression" else same_items(answer, label)

    if inputs == "words":
        texts = [row.replace("great-tasty", "great") for row in rows[1:7]]
        for words, lines in zip(pipeline(texts, ignore_labels=[]), model.probabilities(texts), strict=True):
            assert [word["entity"] for word in words] == [model.labels[at] for at in lines.argmax(1)]
            assert [word["score"] for word in words] == pytest.approx(lines.max(1), abs=1e-5)
    elif task != "regression":
        scores = [{item["label"]: item["score"] for item in row} for row in pipeline(theirs, top_k=None)]
        lines = [[each[label] for label in model.labels] for each in scores]
        np.testing.assert_allclose(lines, model.probabilities(rows), atol=1e-5)
    activation = getattr(pipeline.model.config, "sentence_transformers", {}).get("activation_fn", "")
    assert activation.rpartition(".")[2] == {"tagging": "", "multi_label": "Sigmoid"}.get(task, "Identity")

    texts = map(list, zip(*rows, strict=True)) if inputs == "pair" else [rows[1:7]]
    batch, loaded = pipeline.tokenizer(*texts, padding=True, return_tensors="pt"), load_model(run.folder)
    real = batch["attention_mask"].bool() if inputs == "words" else slice(None)
    torch.testing.assert_close(loaded(**batch)[real], pipeline.model(**batch).logits[real], rtol=1e-5, atol=1e-5)
    assert not any(part.training for part in loaded.modules())


def same_items(answer, label):
    return sorted(answer, key=str) == sorted(label, key=str) if isinstance(label, list) else answer == label


def a_stopped_run_resumes_to_the_same_model(run, model, command, monkeypatch, task):
    arguments = *run.arguments, "resume=true", "baselines=false"
    monkeypatch.setenv("DISTURB", f"SIGTERM {run.result['training']['steps'] - 4}")
    command(*arguments, "export.formats=[]", status=128 + signal.SIGTERM)
    monkeypatch.delenv("DISTURB")
    resumed = command(*arguments, "export.formats=[torchscript]")
    assert_same_bits(resumed, run)
    assert f"Task: {task}." in resumed.output
    for ours, theirs in zip(
        *(each.predict(run.rows) for each in (Predictor(resumed.folder / "model"), model)), strict=True
    ):
        assert ours.label == (pytest.approx(theirs.label, rel=1e-5) if task == "regression" else theirs.label)
