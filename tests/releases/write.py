"""Writes what the installed release stores into tests/releases/NAME. A folder is never written again.

python -m tests.releases.write NAME
"""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
import transformers

from lightning_finetune import Predictor, load_torchscript, unpad
from lightning_finetune.model_folder import formats_in
from lightning_finetune.own_files import checksum
from tests import tiny
from tests.releases.jobs import JOBS, ROWS_OF_MODEL_FOLDER, answers_file, fit_with_the_callbacks
from tests.tasks.files import WRITERS

ROOT = Path(__file__).resolve().parents[2]


def write_inputs():
    tiny.write_reviews("reviews.csv", count=100)
    orders = [(f"c{row % 7}", row % 11, int(row % 7 < 3)) for row in range(100)]
    tiny.write_csv("orders.csv", orders, header=("customer", "price", "returned"))
    for job in JOBS.keys() & WRITERS.keys():
        WRITERS[job](ROWS_OF_MODEL_FOLDER[job], count=100)
    config = transformers.AutoConfig.from_pretrained(tiny.write_bert("bert", positions=32))
    config.update({"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1})
    transformers.BertModel(config).save_pretrained("bert")


def train(*arguments, status=0, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    assert subprocess.run([sys.executable, ROOT / "train.py", *arguments], env=environment).returncode == status


def drop_source_paths(archive):
    """TorchScript's debug records name files of the machine that traced it."""
    with zipfile.ZipFile(archive) as old:
        members = {name: old.read(name) for name in old.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(archive, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)


def write_job(name, arguments):
    finished = Path(name, "finished")
    train(*arguments, f"output_dir={name}/stopped", status=143, STOP="1")
    train(*arguments, f"output_dir={finished}", *([] if name in ROWS_OF_MODEL_FOLDER else ["export.formats=[]"]))
    (finished / "checkpoints" / "last.ckpt").unlink()
    (finished / "report.html").unlink()
    if name in ROWS_OF_MODEL_FOLDER:
        write_answers(name, finished / "model")


def write_answers(job, model):
    config = json.loads((model / "config.json").read_text())
    if (archive := model / "model.pt").exists():
        drop_source_paths(archive)
        config["files"]["model.pt"] = checksum(archive)
        (model / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for format_name in [None, *formats_in(model, config)[1:]]:
        Predictor(model, format=format_name).predict_file(ROWS_OF_MODEL_FOLDER[job], answers_file(job, format_name))


def write_pickles():
    unpadded = unpad(transformers.AutoModel.from_pretrained("bert"))
    Path("unpadded.pickle").write_bytes(pickle.dumps(unpadded))
    Path("archive.pickle").write_bytes(pickle.dumps(load_torchscript("text/finished/model/model.pt")))


def write_own_trainer():
    fit_with_the_callbacks(epochs=1).save_checkpoint("own_trainer.ckpt")
    torch.save(fit_with_the_callbacks(epochs=4).lightning_module.state_dict(), "own_trainer_weights.pt")


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent / sys.argv[1]
    folder.mkdir()
    os.chdir(folder)
    torch.manual_seed(0)
    write_inputs()
    for job in JOBS.items():
        write_job(*job)
    write_pickles()
    write_own_trainer()
