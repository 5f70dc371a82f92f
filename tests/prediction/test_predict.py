import codecs
import csv
import errno
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_finetune import DataError, Predictor
from lightning_finetune.commands import predict as predict_command
from lightning_finetune.data.text import TextData
from lightning_finetune.export.exporter import export_model
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.prediction import predictor
from lightning_finetune.prediction.spreadsheet import as_text
from tests import tiny

TEXTS = [text for text, _ in tiny.review_rows(25, seed=5)] + ["great tea " * 99]


@pytest.fixture(scope="module")
def served(tmp_path_factory, bert, reviews):
    """A model folder, and the stock model's answers to TEXTS."""
    import transformers

    folder = tmp_path_factory.mktemp("model")
    data = TextData(path=str(reviews), tokenizer=str(bert), max_length=64)
    data.load(seed=0)
    torch.manual_seed(0)
    model = pretrained_classifier(data, name=str(bert), unpad=False).eval()
    export_model(model, folder / "model.pt", data.inputs(data.splits["test"][:2]))
    data.write_model_files(folder)
    batch = transformers.AutoTokenizer.from_pretrained(bert)(
        TEXTS, padding=True, truncation=True, max_length=64, return_tensors="pt"
    )
    confidence, best = model(batch["input_ids"], batch["attention_mask"]).softmax(1).max(1)
    return folder, [
        (data.labels[label], pytest.approx(each, abs=1e-5))
        for label, each in zip(best, confidence.tolist(), strict=True)
    ]


@pytest.fixture
def predict(served, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, folder=served[0]):
        monkeypatch.setattr(sys, "argv", ["lightning-finetune-predict", str(folder), *map(str, arguments)])
        try:
            predict_command.main()
        except SystemExit as ended:
            return ended.code, capsys.readouterr().err
        return 0, capsys.readouterr().err

    return call


def answers(path="answers.csv"):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def test_the_python_call_gives_the_stock_models_answers(served, monkeypatch):
    folder, expected = served
    monkeypatch.setattr("lightning_finetune.prediction.served.ROWS_PER_WINDOW", 7)
    model = Predictor(folder)
    assert model.predict(iter(TEXTS)) == expected and model.predict([]) == []
    for rows, cause in (("one text", "in a list"), (["tea", " "], "Row 1 .* blank"), ([None], "takes texts")):
        with pytest.raises(DataError, match=cause):
            model.predict(rows)


def test_every_row_stays_in_order(served, predict, monkeypatch):
    monkeypatch.setattr(predictor, "ROWS_PER_WINDOW", 7)
    rows = [[f"00{at}", text, "old"] for at, text in enumerate([*TEXTS[:9], "", *TEXTS[9:]])]
    status, said = predict(
        tiny.write_csv("in.csv", rows, header=("id", "review", "prediction")), "--output", "answers.csv"
    )

    header, *written = answers()
    assert status == 0 and "1 of 27 rows are kept with no prediction. The first is at line 11" in said
    assert header == ["id", "review", "input_prediction", "prediction", "confidence"]
    assert [row[:3] for row in written] == rows and written.pop(9)[3:] == ["", ""]
    assert [(row[3], float(row[4])) for row in written] == served[1]


@pytest.mark.slow
def test_a_text_per_line_goes_to_the_standard_output(served, tmp_path, fresh_processes):
    (tmp_path / "new.txt").write_text("\n".join(TEXTS))
    command = [sys.executable, "-m", "lightning_finetune.commands.predict", served[0], tmp_path / "new.txt"]
    done = subprocess.run(command, capture_output=True, text=True)
    header, *rows = csv.reader(done.stdout.splitlines())
    assert header == ["text", "prediction", "confidence"] and done.stderr.lower().count("warn") == 1
    assert "1 of 26 texts are truncated to 64 tokens" in done.stderr
    assert [(label, float(confidence)) for _, label, confidence in rows] == served[1]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\ngreat tea\n\n\nawful tea\n\n", [["great tea"], [""], [""], ["awful tea"]]),
        (
            "id,text\n1,great tea\n,\n3,awful, stale tea\n4,fresh tea\n,\n",
            [["1", "great tea"], ["", ""], ["3", "awful, stale tea"], ["4", "fresh tea"]],
        ),
    ],
)
def test_blank_and_malformed_rows_keep_their_place_and_their_text(predict, content, expected):
    Path("in.csv").write_text(content)
    predict("in.csv", "--output", "answers.csv")
    rows = answers()[1:]
    assert [row[:-2] for row in rows] == expected and [bool(row[-1]) for row in rows] == [True, False, False, True]


def test_a_first_row_that_may_be_a_text_is_not_left_out_in_silence(predict):
    rows = "".join(f"{text},{label}\n" for text, label in tiny.review_rows(30))
    Path("in.csv").write_text(f"Meh,so-so\n{rows}")
    assert "line 1: 'Meh' is taken for the name" in predict("in.csv", "--output", "answers.csv")[1]
    assert predict("in.csv", "--output", "answers.csv", "--text-column", "Meh")[1].startswith("Wrote 30 rows")


def test_text_stays_text_in_a_spreadsheet(predict):
    records = [{"text": "=1+1 great tea", "@note": -5}, {"text": "çay, çok güzel", "@note": "+cmd"}]
    Path("in.json").write_text(json.dumps(records))
    predict("in.json", "--output", "answers.csv")
    assert [row[:2] for row in answers()] == [
        ["text", "'@note"],
        ["'=1+1 great tea", "-5"],
        ["çay, çok güzel", "'+cmd"],
    ]
    assert Path("answers.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert [as_text(cell) for cell in (" =A1", "\tx", "-1+1", "-1.5e3", "a=b")] == [
        "' =A1",
        "'\tx",
        "'-1+1",
        "-1.5e3",
        "a=b",
    ]


def test_mistakes_end_with_status_2_and_touch_nothing(served, predict):
    before = tiny.write_reviews("in.csv").read_bytes()
    Path("answers.csv").write_text(earlier := "text,prediction,confidence\n")
    broken = Path(shutil.copytree(served[0], "broken"))
    (broken / "model.pt").write_bytes(b"half a file")
    for expected, (status, said) in {
        "in.csv already exists": predict("in.csv", "--output", "./in.csv"),
        "written as CSV": predict("in.csv", "--output", "answers.xlsx"),
        "nothing.csv": predict("nothing.csv", "--output", "answers.csv"),
        "has no column 'body'": predict("in.csv", "--text-column", "body", "--output", "answers.csv"),
        "does not exist": predict("in.csv", folder="nowhere"),
        "model.pt cannot be loaded": predict("in.csv", folder=broken),
    }.items():
        assert status == 2 and expected in said
    assert Path("in.csv").read_bytes() == before and Path("answers.csv").read_text() == earlier


@pytest.mark.parametrize(
    "edit",
    [
        lambda config: config.pop("max_length"),
        lambda config: config.update(max_length="long"),
        lambda config: config.update(window_length=2),
        lambda config: config.pop("id2label"),
        lambda config: config["id2label"].update({"2": "third"}),
        lambda config: config["id2label"].pop("1"),
    ],
    ids=["no length", "a word for a length", "no room in a window", "no labels", "more labels", "fewer labels"],
)
def test_a_config_that_does_not_fit_the_model_is_named(served, predict, edit):
    path = Path(shutil.copytree(served[0], "edited")) / "config.json"
    edit(config := json.loads(path.read_text()))
    path.write_text(json.dumps(config))
    status, said = predict(tiny.write_reviews("in.csv"), "--output", "answers.csv", folder=path.parent)
    assert status == 2 and "config.json" in said and not Path("answers.csv").exists()


def test_a_full_standard_output_gets_a_message(predict, monkeypatch):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stdout", Full())
    status, said = predict(tiny.write_reviews("in.csv"))
    assert status == 1 and "Cannot write to the standard output: No space left" in said
