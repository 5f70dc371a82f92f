import errno
import io
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_finetune.data.table import TableData
from lightning_finetune.data.trained_rows import NO_ROWS
from lightning_finetune.run.checkpoints.resume import Past
from lightning_finetune.run.machine.signals import handling_stop_signals
from tests import tiny
from tests.run.hooks import DISTURB, Crash, Disturb
from tests.run.runs import TRAIN, Run, assert_same_bits, names_in

# An epoch has 8 steps, so these fall within one, on its last batch, on its first, and on the run's last.
STOPS = [("crash", 4), ("SIGINT", 7), ("crash", 8), ("SIGTERM", 15)]
MORE_STOPS = [("crash", 1), ("SIGTERM", 4), ("SIGHUP", 5), ("SIGUSR1", 6), ("SIGINT", 8), ("crash", 14)]
STAGED = ["+unfreeze.words.pattern=embedding.*", "+unfreeze.words.epoch=1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "more", "stops", "in_the_test"),
    [
        ("bare", [], STOPS, []),
        (
            "light",
            ["trainer.accumulate_grad_batches=3", "data.batch_size=11", *STAGED],
            STOPS + MORE_STOPS,
            ["SIGINT", "SIGTERM"],
        ),
    ],
    ids=["unpadded", "accumulated and staged"],
)
def test_stopped_again_and_again_it_ends_with_the_same_bits(
    command, request, monkeypatch, job, more, stops, in_the_test
):
    arguments = [*request.getfixturevalue(job), *more, DISTURB, "checkpoint.every_n_steps=3", "resume=true"]
    unbroken = command(*arguments, into="unbroken")
    assert "starts from the beginning" in unbroken.output

    for what, step in sorted(stops, key=lambda stop: stop[1]):
        monkeypatch.setenv("DISTURB", f"{what} {step}")
        if what == "crash":
            with pytest.raises(Crash):
                command(*arguments)
        else:
            stopped = command(*arguments, status=128 + getattr(signal, what))
            assert "resume=true" in stopped.output and stopped.checkpoint()["global_step"] == step + 1
    for what in in_the_test:
        monkeypatch.setenv("DISTURB", f"{what}@test")
        assert "resume=true" in command(*arguments, status=128 + getattr(signal, what)).output
    monkeypatch.delenv("DISTURB")
    resumed = command(*arguments)

    assert_same_bits(resumed, unbroken)
    histories = [run.checkpoint()["callbacks"]["History"] for run in (resumed, unbroken)]
    assert all(histories[0][key] == histories[1][key] for key in ("losses", "gradient_norms", "validations", "rows"))


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["+trainer.check_val_every_n_epoch=null"]], ids=["by epoch", "across epochs"])
def test_a_resume_skips_no_validation_within_an_epoch(command, light, monkeypatch, more):
    arguments = [*light, *more, DISTURB, "+trainer.val_check_interval=3", "resume=true"]
    unbroken = command(*arguments, into="unbroken")
    monkeypatch.setenv("DISTURB", "crash 4")
    with pytest.raises(Crash):
        command(*arguments, "checkpoint.every_n_steps=3")
    assert Run(Path("run")).checkpoint()["global_step"] == 3
    for step in (5, 11 if more else 10):
        monkeypatch.setenv("DISTURB", f"SIGTERM {step}")
        assert command(*arguments, status=128 + signal.SIGTERM).checkpoint()["global_step"] == step + 1
    monkeypatch.delenv("DISTURB")
    resumed = command(*arguments)

    assert_same_bits(resumed, unbroken)
    validations = [run.checkpoint()["callbacks"]["History"]["validations"] for run in (resumed, unbroken)]
    assert validations[0] == validations[1] and [each["step"] for each in validations[0][:2]] == [3, 6]


def test_changes_are_named(command, light, reviews):
    before = command(*light, "trainer.max_epochs=1").files()
    arguments = [*light, "trainer.max_epochs=1", "resume=true"]

    refused = command(*arguments, "data.batch_size=8", "optimizer.lr=0.1", status=2)
    assert "data.batch_size was 32 and is now 8" in refused.output and "optimizer.lr was 0.003" in refused.output
    rows = tiny.review_rows(304)
    tiny.write_csv("edited.csv", [(text.replace("tea", "dog"), label) for text, label in rows])
    assert "data changed" in command(*arguments, "data.path=edited.csv", status=2).output
    assert refused.files() == before

    tiny.write_csv("moved.csv", rows)
    longer = command(*arguments, "data.path=moved.csv", "trainer.max_epochs=2")
    assert "trainer.max_epochs was 1 and is now 2" in longer.output and longer.result["training"]["steps"] == 16


@pytest.mark.parametrize(("old_task", "split"), [("classification", "random"), (None, None)])
def test_only_an_old_run_is_kept_from_a_split_by_time(old_task, split):
    Past(NO_ROWS, old_task=old_task).settle(data := TableData(path="orders.csv"), allows_folds=True)
    assert data.split_kind == split


def test_a_run_in_fp32_goes_on_so_whatever_auto_picks_today(command, light, monkeypatch):
    command(*light, "trainer.max_steps=2")
    monkeypatch.setattr("lightning_finetune.run.machine.devices._fastest_here", lambda *_: "bf16-mixed")
    assert "precision 32" in command(*light, "trainer.max_steps=3", "resume=true").output


def test_a_run_cut_short_by_max_steps_can_be_lengthened(command, light):
    command(*light, "trainer.max_epochs=null", "trainer.max_steps=3")
    assert (
        command(*light, "trainer.max_epochs=null", "trainer.max_steps=12", "resume=true").result["training"]["steps"]
        == 12
    )


def test_a_damaged_or_newer_checkpoint_is_named(command, light):
    run = command(*light, "trainer.max_steps=1")
    path, checkpoint = run.folder / "checkpoints" / "last.ckpt", run.checkpoint()
    checkpoint["lightning_finetune"]["format_version"] += 1
    torch.save(checkpoint, path)
    assert "newer lightning-finetune" in command(*light, "resume=true", status=2).output
    path.write_bytes(path.read_bytes()[:1000])
    assert "damaged" in command(*light, "resume=true", status=2).output


@pytest.mark.slow
def test_a_damaged_best_checkpoint_is_named_before_training(command, light):
    run = command(*light, "trainer.max_epochs=1")
    path = run.folder / "checkpoints" / "best.ckpt"
    whole = path.read_bytes()
    weights = run.weights("best")["model.head.weight"].numpy().tobytes()
    for damaged in (whole[:5000], b"", whole.replace(weights, bytes(len(weights)))):
        path.write_bytes(damaged)
        before = run.files()
        assert "best.ckpt is damaged" in command(*light, "resume=true", status=2).output
        assert run.files() == before

    path.unlink()
    resumed = command(*light, "trainer.max_epochs=1", "resume=true")
    assert "are lost" not in resumed.output and resumed.result["training"]["best_step"] == 8
    assert resumed.weights("best")["model.head.weight"].numpy().tobytes() == weights


@pytest.mark.slow
def test_a_run_goes_on_without_earlier_best_weights_and_says_so(command, bare):
    # At this rate every validation ties, so the start stays the best.
    arguments = [*bare, "optimizer.lr=1e-30", "resume=true"]
    folder = command(*arguments, "export.formats=[torchscript]").folder
    (folder / "checkpoints" / "best.ckpt").unlink()
    assert "best.ckpt is missing" in command(*arguments, status=2).output
    (folder / "model").rename("kept")
    ended = command(*arguments)
    assert "the weights of step 0, the best so far, are lost" in ended.output
    assert (ended.result["training"]["weights"], ended.result["validation"]) == ("last", {})
    longer = command(*arguments, "trainer.max_epochs=4")
    assert longer.result["training"]["best_step"] == longer.checkpoint("best")["global_step"] == 24


def test_a_failed_read_is_not_called_a_failed_write(command, light, monkeypatch):
    monkeypatch.setattr(Disturb, "on_test_start", lambda *hook: Path("words.txt").read_text())
    output = command(*light, DISTURB, "trainer.max_steps=1", status=1).output
    assert "Cannot use words.txt: No such file" in output and "Cannot write" not in output


def test_by_default_it_saves_every_ten_minutes(command, light, monkeypatch):
    now = [0]
    monkeypatch.setattr("lightning_finetune.run.checkpoints.saving.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Disturb, "on_after_backward", lambda *hook: now.append(now.pop() + 4 * 60))
    monkeypatch.setenv("DISTURB", "crash 7")
    with pytest.raises(Crash):
        command(*light, DISTURB)
    assert Run(Path("run")).checkpoint()["global_step"] == 6


def test_a_closed_terminal_takes_no_words_and_the_run_is_saved_all_the_same(command, light, monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(sys, "stderr", Closed())
    monkeypatch.setenv("DISTURB", "SIGHUP 7")  # The line of a validation comes before the checkpoint.
    assert command(*light, DISTURB, status=128 + signal.SIGHUP).checkpoint()["global_step"] == 8


def test_under_nohup_a_closed_terminal_stops_nothing():
    earlier, heard = signal.signal(signal.SIGHUP, signal.SIG_IGN), []
    try:
        with handling_stop_signals(lambda number, frame: heard.append(number)):
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert heard == [signal.SIGUSR2]


def test_a_full_disk_leaves_the_last_good_checkpoint(command, light, monkeypatch):
    arguments = [*light, DISTURB, "checkpoint.every_n_steps=2", "resume=true"]
    unbroken = command(*arguments, into="unbroken")
    monkeypatch.setenv("DISTURB", "SIGTERM 2")
    stopped = command(*arguments, status=128 + signal.SIGTERM)
    monkeypatch.delenv("DISTURB")

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        failed = command(*arguments, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write run/checkpoints/last.ckpt" in failed.output
    assert names_in(stopped.folder / "checkpoints") == ["last.ckpt"] and stopped.checkpoint()["global_step"] == 3
    assert_same_bits(command(*arguments), unbroken)


@pytest.mark.slow
def test_killed_at_ten_random_moments_it_ends_with_the_same_bits(command, bare, tmp_path):
    arguments = [*bare, "trainer.max_epochs=10", "resume=true"]
    unbroken = command(*arguments, into="unbroken")
    arguments.append("checkpoint.every_n_steps=1")
    checkpoints, moments, steps = tmp_path / "killed" / "checkpoints", random.Random(0), []

    def written_at():
        return (checkpoints / "last.ckpt").stat().st_mtime_ns if (checkpoints / "last.ckpt").exists() else None

    for attempt in range(10):
        with subprocess.Popen([*TRAIN, *arguments, "output_dir=killed"]) as process:
            # Counting checkpoints rather than seconds spreads the kills over the run on a machine of any speed.
            for _ in range(moments.randint(1, 4)):
                last = written_at()
                while written_at() == last and process.poll() is None:
                    time.sleep(0.001)
            if attempt % 3:
                time.sleep(moments.uniform(0, 0.03))
            else:
                while not list(checkpoints.glob(".partial-*")) and process.poll() is None:
                    pass
            process.kill()
        assert process.returncode == -signal.SIGKILL
        steps.append(Run(checkpoints.parent).checkpoint()["global_step"])

    assert steps == sorted(set(steps))
    assert_same_bits(command(*arguments, into="killed"), unbroken)
    assert names_in(checkpoints) == ["best.ckpt", "last.ckpt"]
