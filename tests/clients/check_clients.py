"""The clients of examples/clients against Python. run.sh builds them, and then runs this file."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from lightning_finetune.model_folder import read_model_config
from lightning_finetune.torchscript import access
from tests import tiny
from tests.finished_runs import trained_here, without_export_trials

ROOT = Path(__file__).parents[2]
CLIENTS = ROOT / "examples" / "clients"
CACHE = ROOT / ".cache" / "clients"
TOLERANCE = 1e-4
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]

EXPERIMENTS = {
    "bert_reviews": ["model.name={bert}"],
    "lstm_reviews": [],
    "torchscript_reviews": ["model.default_encoder={bert}"],
}
PRAISE = ["great", "this tea is very fresh and it was tasty", "my dog food is lovely", "very tasty coffee"]
BLAME = ["awful", "this tea is very stale and it was bland", "my dog food is broken", "very bland coffee"]


def run(command, stdin=None, status=0):
    # DJL reports its use over the network unless it is told not to.
    environment = {"DJL_OFFLINE": "true", "OPT_OUT_TRACKING": "true", "DJL_CACHE_DIR": str(CACHE / "djl")}
    environment["ORT_DISABLE_TELEMETRY"] = "1"
    done = subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | environment,
        timeout=600,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def java(project, *arguments, status=0):
    target = CLIENTS / project / "target"
    classpath = f"{target / 'classes'}{os.pathsep}{(target / 'classpath.txt').read_text()}"
    options = [
        *QUICK_START,
        "-Dfile.encoding=UTF-8",
        "-Dstdout.encoding=UTF-8",
        f"-Dorg.bytedeco.javacpp.cachedir={CACHE / 'javacpp'}",
    ]
    return run(["java", *options, "-cp", classpath, *arguments], status=status)


def train(scratch, *settings):
    """The model folder of a run in this process."""
    settings = *settings, "data.test_fraction=0.1", "optimizer.lr=0.003", "baselines=false"
    with without_export_trials():
        return trained_here(scratch / "run", *settings) / "model"


def as_lines(lines):
    return "".join(f"{line}\n" for line in lines)


def token_ids(folder, lines, *options):
    return run([sys.executable, CLIENTS / "token_ids.py", folder, *options], as_lines(lines))


@pytest.fixture(scope="module", params=["given"] if os.environ.get("MODEL_FOLDER") else list(EXPERIMENTS))
def folder(request, tmp_path_factory):
    if request.param == "given":
        return Path(os.environ["MODEL_FOLDER"])
    scratch = tmp_path_factory.mktemp(request.param)
    bert, reviews = tiny.write_bert(scratch / "bert"), tiny.write_reviews(scratch / "reviews.csv")
    settings = [setting.format(bert=bert) for setting in EXPERIMENTS[request.param]]
    settings += [f"data.path={reviews}", "data.max_length=24", "trainer.max_epochs=3"]
    return train(scratch, f"+experiment={request.param}", *settings)


@pytest.fixture(scope="module")
def config(folder):
    return read_model_config(folder)


@pytest.fixture(scope="module")
def texts(config):
    """Several batches of several lengths, and a last batch of one. One text changes its mind past the truncation."""
    too_long = "great " * config["max_length"] + "awful stale " * 50
    if "window_length" in config:  # check_long_texts.py has the texts of several windows.
        too_long = "great " * (config["max_length"] - 2)
    return [*PRAISE, too_long, 'Crème brûlée — 很好 😋 "GREAT"!', *BLAME, "stale " * 20, "qzxv", "great"]


@pytest.fixture(scope="module")
def labelled(config):
    first, last = config["labels"][0], config["labels"][-1]
    return [(first, text) for text in PRAISE] + [(last, text) for text in BLAME]


def python_logits(folder, texts, archive=None):
    """One text at a time, so that a client's padding is checked too."""
    model, tokenizer = access.load(archive or folder / "model.pt"), Tokenizer.from_file(str(folder / "tokenizer.json"))
    rows = [torch.tensor([tokenizer.encode(text).ids]) for text in texts]
    with torch.no_grad():
        return torch.cat([model(ids, torch.ones_like(ids)) for ids in rows])


def losses_in(output):
    return [float(re.search(rf"^loss {when}: (\S+)$", output, re.MULTILINE)[1]) for when in ("before", "after")]


def test_the_texts_can_tell_a_wrong_client_from_a_right_one(folder, config, texts):
    assert max(len(line.split()) for line in token_ids(folder, texts).splitlines()) == config["max_length"]
    assert python_logits(folder, texts).softmax(-1).std(0).max() > 50 * TOLERANCE


def test_cpp_gives_the_logits_of_python(folder, config, texts):
    output = run([os.environ["CPP_CLIENT"], folder / "model.pt", config["pad_token_id"]], token_ids(folder, texts))
    logits = torch.tensor([[float(word) for word in line.split()] for line in output.splitlines()])
    torch.testing.assert_close(logits, python_logits(folder, texts), rtol=0, atol=TOLERANCE)


def test_cpp_refuses_a_line_that_is_not_token_ids(folder):
    assert "got '1 two'" in run([os.environ["CPP_CLIENT"], folder / "model.pt", 0], "1 two\n", status=1)


def test_djl_gives_the_probabilities_of_python_from_raw_text(folder, config, texts, tmp_path):
    (tmp_path / "texts.txt").write_text(as_lines(texts), encoding="utf-8")
    rows = [line.split("\t") for line in java("djl", "Classify", folder, tmp_path / "texts.txt").splitlines()]
    answers = [dict(item.rsplit("=", 1) for item in row[1:]) for row in rows]
    probabilities = torch.tensor([[float(answer[label]) for label in config["labels"]] for answer in answers])
    torch.testing.assert_close(probabilities, python_logits(folder, texts).softmax(-1), rtol=0, atol=TOLERANCE)
    assert [row[0] for row in rows] == [config["labels"][index] for index in probabilities.argmax(-1)]


def test_djl_trains_a_new_head_and_the_archive_under_it(folder, labelled, tmp_path):
    (tmp_path / "rows.tsv").write_text(as_lines(map("\t".join, labelled)), encoding="utf-8")
    output = java("djl", "TrainNewHead", folder, tmp_path / "rows.tsv")
    before, after = losses_in(output)
    assert after < before
    changed, total = map(int, re.search(r"(\d+) of the archive's (\d+) parameters changed", output).groups())
    assert changed > total / 2


def test_javacpp_trains_the_archive_and_saves_it(folder, config, labelled, tmp_path):
    (tmp_path / "ids.txt").write_text(token_ids(folder, map("\t".join, labelled), "--labelled"))
    arguments = folder / "model.pt", config["pad_token_id"], tmp_path / "ids.txt", tmp_path / "tuned.pt"
    before, after = losses_in(java("javacpp", "FineTune", *arguments))
    assert after < before

    targets = torch.tensor([config["label2id"][label] for label, _ in labelled])
    for archive, reported in [(folder / "model.pt", before), (tmp_path / "tuned.pt", after)]:
        logits = python_logits(folder, [text for _, text in labelled], archive)
        assert torch.nn.functional.cross_entropy(logits, targets).item() == pytest.approx(reported, abs=TOLERANCE)
