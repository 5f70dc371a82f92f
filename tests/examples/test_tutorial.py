"""docs/tutorial.md from top to bottom. tests/clients/check_tutorial.py runs its last block, which needs Java."""

import csv
import re
from pathlib import Path

import pytest

from tests import tiny
from tests.examples.pages import code_blocks, run_lines, write_default_encoder
from tests.run.runs import Run, read_rows

OTHER = {"good": "bad", "bad": "good"}


@pytest.mark.slow
def test_the_tutorial_leads_from_wrong_labels_to_right_answers(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    sample, dry_run, train, doubts, train_again, evaluate, predict, python, java = code_blocks("docs/tutorial.md")
    assert "java -cp" in java
    write_default_encoder()
    header, *shown = csv.reader(sample.splitlines())
    # With fewer rows, each run would train again for its folds.
    generated = tiny.review_rows(2100)
    truth = dict(enumerate([*shown, *generated[:2000]], start=2))
    wrong = {line for line in truth if line % 23 == 0}
    tiny.write_csv("next_month.csv", generated[2000:], header)

    def save_reviews():
        rows = [(text, OTHER[label] if line in wrong else label) for line, (text, label) in truth.items()]
        tiny.write_csv("reviews.csv", rows, header)

    save_reviews()
    said = run_lines(dry_run, capfd)
    assert "Read 2,002 rows" in said and "text 'text', label 'label'" in said and not list(Path().rglob("*.ckpt"))

    said = run_lines(train, capfd)
    verdict = re.search(r"The model (beats|ties with|loses to) the", said)
    assert verdict[0] in Path("first/report.html").read_text(encoding="utf-8")
    assert "Checking labels" in said

    first_listed = list(csv.DictReader(run_lines(doubts, capfd).splitlines()))
    assert len(first_listed) == 9 and {int(row["line"]) for row in first_listed} <= wrong
    planted = len(wrong)
    wrong -= {int(row["line"]) for row in read_rows(Path("first/doubtful_labels.csv"))}
    assert len(wrong) < planted / 10
    save_reviews()

    assert "Checking labels" not in run_lines(train_again, capfd)
    assert Run(Path("second")).result["test"]["loss"] < Run(Path("first")).result["test"]["loss"]
    scores = re.findall(r"^this model +\S+ +(\S+) +(\S+)", run_lines(evaluate, capfd), re.MULTILINE)
    (_, loss_before), (accuracy, loss) = (map(float, each) for each in scores)
    assert loss < loss_before and accuracy > 0.9

    run_lines(predict, capfd)
    answers = read_rows(Path("answers.csv"))
    assert [row["text"] for row in answers] == [text for text, _ in generated[2000:]]
    assert sum(row["prediction"] == row["label"] for row in answers) / 100 == accuracy

    exec(python, names := {})
    assert capfd.readouterr().out.split()[::2] == ["good", "bad"] and names["predictor"].format == "onnx"
