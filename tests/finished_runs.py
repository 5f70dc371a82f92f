"""A small file and a finished run for any encoder and task. A row has two hidden bits, and its label tells them."""

import json
import random
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from lightning_finetune.run.formats import huggingface, pipeline_worker
from tests import tiny
from tests.data.image.pictures import picture, write_vit
from tests.run.hooks import DISTURB
from tests.run.runs import Run
from tests.tasks.files import mixed, tagged_sentences

_LABEL_OF_BITS = {
    "classification": lambda first, second, rng: "good" if first else "bad",
    "multi_label": lambda first, second, rng: json.dumps(["taste"] * (1 - first) + ["age"] * second),
    "regression": lambda first, second, rng: round(5000 + 300 * first + 2000 * second + rng.gauss(0, 50), 2),
}


def _text(first, second, rng):
    return {"text": mixed(rng, ["great" if first else "awful", "fresh" if second else "broken"])}


def _pair(first, second, rng):
    """Each row has both words of the first bit, so only the order of the texts tells it."""
    words = ["great", "awful"][:: 1 if first else -1]
    return {"sentence1": mixed(rng, words[:1]), "sentence2": mixed(rng, [words[1], "fresh" if second else "broken"])}


def _table(first, second, rng):
    return {"kind": f"k{first}{second}", "weight": round(rng.random(), 6)}


def _image(folder, first, second, rng):
    seed = rng.getrandbits(48)
    picture(seed, first, second, (rng.randint(30, 60), 48)).save(folder / f"{seed}.png")
    return {"image": str(folder / f"{seed}.png")}


_INPUTS_OF_BITS = {"text": _text, "pair": _pair, "table": _table}


def write_rows(path, inputs, task, count=160, seed=0):
    """Returns the rows as a Predictor takes them, and their labels as the file has them."""
    rng = random.Random(seed)
    if inputs == "words":
        sentences = [tuple(zip(*each, strict=True)) for each in tagged_sentences(count, seed)]
        tiny.write_csv(path, [map(json.dumps, each) for each in sentences], ("tokens", "tags"))
        return [" ".join(words) for words, _ in sentences], [tags for _, tags in sentences]
    bits = [(int(at % 5 > 0), at % 2) for at in range(count)]
    make_inputs = partial(_image, Path(path).absolute().parent) if inputs == "image" else _INPUTS_OF_BITS[inputs]
    rows, labels = ([make(*each, rng) for each in bits] for make in (make_inputs, _LABEL_OF_BITS[task]))
    tiny.write_csv(path, [(*row.values(), label) for row, label in zip(rows, labels, strict=True)], (*rows[0], "label"))
    return [row["text"] for row in rows] if inputs == "text" else rows, labels


def experiment_for(inputs, bert):
    """With the format that is quickest to write."""
    if inputs == "table":
        columns = "data.sparse_columns=[kind]", "data.dense_columns=[weight]"
        return ["+experiment=deepfm_criteo", *columns, "export.formats=[torchscript]"]
    if inputs == "image":
        return ["+experiment=images", f"model.name={write_vit(bert.with_name('vit'))}", "export.formats=[torchscript]"]
    settings = f"model.name={bert}", "data.max_length=24", "model.dropout=0"
    return ["+experiment=bert_reviews", *settings, "model.head=native", "export.formats=[huggingface]"]


def trained_here(folder, *arguments):
    """Runs the training command in this process, for fixtures that outlive a test."""
    from lightning_finetune.commands import train

    command = ["lightning-finetune", *arguments, f"output_dir={folder}"]
    with mock.patch.object(sys, "argv", command), pytest.raises(SystemExit) as ended:
        train.main()
    assert ended.value.code == 0
    return folder


def without_export_trials():
    """Else a run exports each file twice. The runs of `finished` and of tests/devices do, for each kind of model."""
    return mock.patch("lightning_finetune.callbacks.export.try_export", lambda *arguments: None)


@dataclass
class Finished(Run):
    arguments: tuple = ()
    # The test file, and what `write_rows` gave for it.
    file: Path = Path()
    rows: tuple = ()
    labels: tuple = ()


@pytest.fixture(scope="session")
def finished(tmp_path_factory, bert):
    """Gives the finished run of an encoder and a task. Tests must leave it as it is."""
    runs = {}

    def of(inputs, task):
        if (inputs, task) not in runs:
            scratch = tmp_path_factory.mktemp(task)
            # The order of two texts is harder to learn, and a number hardly depends on it.
            size = 2 if inputs == "pair" and task != "regression" else 1
            write_rows(scratch / "rows.csv", inputs, task, count=160 * size)
            test = write_rows(scratch / "test.csv", inputs, task, count=40, seed=1)
            arguments = [*experiment_for(inputs, bert), f"data.path={scratch}/rows.csv", "trainer.accelerator=cpu"]
            arguments += [f"data.test_path={scratch}/test.csv", "precision=32", "trainer.max_epochs=5"]
            arguments += [f"data.validation_fraction={0.2 / size}", f"data.batch_size={16 * size}"]
            arguments += ["optimizer.lr=1e-2", DISTURB]
            # This saves the seconds of its imports. A slow test has the real process.
            with mock.patch.object(huggingface, "_in_another_process", pipeline_worker.answers):
                folder = trained_here(scratch / "run", *arguments)
            runs[inputs, task] = Finished(folder, "", arguments, scratch / "test.csv", *test)
        return runs[inputs, task]

    return of


@pytest.fixture
def classifier(finished):
    return finished("text", "classification")


@pytest.fixture
def serve(tmp_path, monkeypatch, capfd):
    """Calls the predict or the evaluate command, and returns what it said."""
    monkeypatch.chdir(tmp_path)

    def call(module, *arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        capfd.readouterr()
        code = 0
        try:
            module.main()
        except SystemExit as ended:
            code = ended.code
        said = "".join(capfd.readouterr())
        assert code == status, said
        return said

    return call
