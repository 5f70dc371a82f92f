"""Runs in several real processes, on gloo."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from lightning_finetune import load_model
from lightning_finetune.data.text import TextData
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.torchscript import access
from tests import tiny
from tests.forks import free_port
from tests.run.hooks import DISTURB
from tests.run.runs import TRAIN, TRAIN_PY, Run, assert_same_bits

pytestmark = pytest.mark.slow

# 243 rows make 11 steps of 22 and one of a single row, which leaves a process empty. The classes are weighted.
SAME = [
    "model.dropout=0",
    "data.batch_size=22",
    "+unfreeze.words.pattern=encoder.embeddings.*",
    "+unfreeze.words.epoch=1",
    "regularize.head.l1=0.01",
]


@pytest.fixture
def assert_as_one_process(command, quick, bert, reviews):
    data = TextData(path=str(reviews), tokenizer=str(bert))
    data.load(seed=0)
    assert len(data.splits["train"]) % 22 == 1
    inputs, model = data.inputs(data.splits["test"]), pretrained_classifier(data, name=str(bert), unpad=False).eval()
    reference = command(*quick, *SAME, into="reference")

    def logits(run, checkpoint):
        model.load_state_dict({name.removeprefix("model."): weight for name, weight in run.weights(checkpoint).items()})
        return model(*inputs)

    def check(run):
        torch.testing.assert_close(logits(run, "last"), logits(reference, "last"), atol=1e-4, rtol=0)
        for key in ("test", "validation"):
            assert run.result[key] == pytest.approx(reference.result[key], abs=1e-5)
        for key in ("losses", "gradient_norms", "rows"):
            ours, theirs = (each.checkpoint()["callbacks"]["History"][key] for each in (run, reference))
            assert ours == pytest.approx(theirs, rel=1e-3)
        if run.result["export"]:
            exported = access.load(str(run.folder / "model" / "model.pt"))
            torch.testing.assert_close(exported(*inputs), load_model(reference.folder)(*inputs), atol=1e-3, rtol=0)

    return check


def test_accumulation(command, quick, assert_as_one_process):
    assert_as_one_process(command(*quick, *SAME, "data.batch_size=11", "trainer.accumulate_grad_batches=2"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_processes(command, quick, assert_as_one_process, strategy, request):
    if strategy == "ddp":
        request.getfixturevalue("fresh_processes")
    run = command(*quick, *SAME, f"strategy={strategy}", "trainer.devices=2", "export.formats=[torchscript]")
    assert_as_one_process(run)
    assert run.output.count("Read 304 rows") == run.output.count("result.json") == 1
    assert [line for line in run.output.splitlines() if "warn" in line.lower() and "The model" not in line] == []


def test_two_torchrun_nodes_with_accumulation(quick, assert_as_one_process, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    arguments = [
        *quick,
        *SAME,
        "strategy=ddp",
        "trainer.num_nodes=2",
        "data.batch_size=11",
        "trainer.accumulate_grad_batches=2",
    ]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={rank}", TRAIN_PY, *arguments]) for rank in range(2)]
    assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    (folder,) = (tmp_path / "outputs").iterdir()
    assert_as_one_process(Run(folder))


def srun(rank):
    """Two tasks on one node, from `srun --ntasks=2`."""
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NNODES": "1", "SLURM_NODELIST": "127.0.0.1"}
    return step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NODEID": "0", "SLURM_JOB_ID": "1"}


def pod(rank):
    return {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}


def unequal_pod(rank):
    return pod(rank) | {"DEVICES": str(int(rank) + 1)}


@pytest.mark.parametrize(
    ("variables", "more", "processes"),
    [
        (srun, ["--multirun", "strategy=ddp,fsdp2"], 2),
        (pod, ["trainer.devices=2"], 4),
        (unequal_pod, ["trainer.devices='${oc.decode:${oc.env:DEVICES}}'"], 3),
    ],
    ids=["a sweep under srun", "pods with two devices each", "pods with one device and with two"],
)
def test_a_clusters_tasks_train_one_model(quick, assert_as_one_process, tmp_path, variables, more, processes):
    shared = os.environ | {"MASTER_PORT": str(free_port())}
    arguments = [*TRAIN, *quick, *SAME, "output_dir=cluster", *more]
    tasks = [
        subprocess.Popen(arguments, env=shared | variables(rank), stderr=subprocess.PIPE, text=True) for rank in "01"
    ]
    said = "".join(task.communicate(timeout=600)[1] for task in tasks)
    assert [task.returncode for task in tasks] == [0, 0], said
    results = sorted((tmp_path / "cluster").rglob("result.json"))
    assert said.count(f"Training on {processes} x CPU") == len(results) > 0
    for result in results:
        assert_as_one_process(Run(result.parent))


def test_a_sweep_runs_each_job_once(command, quick):
    sweep = command(*quick, "--multirun", "trainer.devices=2,1", "trainer.max_steps=2")
    assert sweep.output.count("Training on 2 x CPU with ddp") == sweep.output.count("Training on CPU") == 1
    assert [Run(sweep.folder / job).result["config"]["trainer"]["devices"] for job in "01"] == [2, 1]


def test_a_mistake_is_named_once(command, quick):
    run = command(*quick, "trainer.devices=2", "data.label_column=stars", status=2)
    assert run.output.count("DataError") == 1


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_signal_to_one_process_stops_all_and_resume_is_exact(command, quick, monkeypatch, strategy):
    arguments = [*quick, DISTURB, f"strategy={strategy}", "trainer.devices=2", "resume=true", *SAME[2:]]
    unbroken = command(*arguments, into="unbroken")
    monkeypatch.setenv("DISTURB", "SIGTERM 4")
    assert command(*arguments, status=128 + signal.SIGTERM).checkpoint()["global_step"] == 5
    monkeypatch.delenv("DISTURB")
    assert_same_bits(command(*arguments), unbroken)


def test_a_killed_process_ends_the_run(command, quick, monkeypatch):
    monkeypatch.setenv("DISTURB", "SIGKILL 2")
    assert "ended by SIGKILL" in command(*quick, DISTURB, "trainer.devices=2", status=128 + signal.SIGKILL).output


def test_no_process_outlives_a_killed_command(quick, tmp_path, fresh_processes):
    with subprocess.Popen([*TRAIN, *quick, "trainer.devices=2", "trainer.max_epochs=9999"], cwd=tmp_path) as process:
        while len(workers := psutil.Process(process.pid).children()) < 2:
            time.sleep(0.1)
        process.kill()
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize("experiment", ["bert_reviews_lora", "lstm_reviews", "deepfm_criteo", "torchscript_reviews"])
def test_every_model_trains_on_shards_as_in_one_process(command, bert, reviews, experiment):
    arguments = {
        "bert_reviews_lora": [f"model.name={bert}"],
        "torchscript_reviews": [f"model.default_encoder={bert}"],
        "deepfm_criteo": [f"data.path={tiny.write_criteo('train.txt')}"],
    }.get(experiment, [])
    arguments = [
        f"+experiment={experiment}",
        f"data.path={reviews}",
        *arguments,
        "model.dropout=0",
        "trainer.max_steps=4",
        "trainer.accelerator=cpu",
    ]
    sharded = command(*arguments, "strategy=fsdp2", "trainer.devices=2")
    assert sharded.result["export"]["torchscript"]["max_difference"] < 1e-4
    assert sharded.result["test"] == pytest.approx(
        command(*arguments, "export.formats=[]", into="reference").result["test"], abs=1e-4
    )
