import csv
import io
import json
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

from lightning_finetune import ExportError
from lightning_finetune.callbacks import export as export_callback
from lightning_finetune.data.text import TextData
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.run.output import claim_folder
from lightning_finetune.run.starting import prepare_start
from tests import tiny
from tests.run.runs import TRAIN, Run, names_in

PLAIN_CLIENT = """
import csv, json, sys, tokenizers, torch
folder, path = sys.argv[1:]
rows = list(csv.DictReader(open(path)))
encodings = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json").encode_batch([row["text"] for row in rows])
logits = torch.jit.load(folder + "/model.pt")(
    torch.tensor([each.ids for each in encodings]), torch.tensor([each.attention_mask for each in encodings])
)
label2id = json.load(open(folder + "/config.json"))["label2id"]
labels = torch.tensor([label2id[row["label"]] for row in rows])
print((logits.argmax(1) == labels).double().mean().item(), torch.nn.functional.cross_entropy(logits, labels).item())
"""


@pytest.mark.slow
def test_a_healthy_run_is_quiet_and_its_files_alone_give_its_scores(quick, tmp_path, fresh_processes):
    rows = tiny.review_rows(360)
    train, test = tiny.write_csv(tmp_path / "train.csv", rows[:300]), tiny.write_csv(tmp_path / "test.csv", rows[300:])
    more = [f"data.path={train}", f"data.test_path={test}", "export.formats=[torchscript]", "data.max_length=21"]
    done = subprocess.run([*TRAIN, *quick, *more], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    ours = "\n".join(line for line in done.stderr.splitlines() if not line.startswith("Warning: The model"))
    assert "warn" not in ours.lower() and "Epoch 2, validation" in ours

    (folder,) = (tmp_path / "outputs").iterdir()
    result = Run(folder).result
    assert f"lightning-finetune-predict outputs/{folder.name}/model" in done.stdout
    assert result["format_version"] == 1 and result["export"]["torchscript"]["max_difference"] < 1e-4
    assert result["data"]["splits"] == {"train": 270, "validation": 30, "test": 60}
    assert result["data"]["rows_truncated"] == sum(len(text.split()) + 2 > 21 for text, _ in rows) > 0
    assert result["baselines"]["majority"]["accuracy"] == 0.8 and result["baselines"]["tfidf"]["accuracy"] > 0.95

    client = subprocess.run(
        [sys.executable, "-c", PLAIN_CLIENT, folder / "model", test], capture_output=True, text=True
    )
    assert [float(each) for each in client.stdout.split()] == pytest.approx(
        [result["test"]["accuracy"], result["test"]["loss"]], abs=1e-5
    ), client.stderr


def test_the_run_trains_as_a_hand_written_loop_on_the_stock_model(command, bare, bert, reviews):
    run = command(*bare, "model.dropout=0", "regularize.head.l2=0.05", "seed=3", "precision=32")

    data = TextData(path=str(reviews), tokenizer=str(bert))
    data.load(seed=3)
    torch.manual_seed(3)
    model = pretrained_classifier(data, name=str(bert), dropout=0, unpad=False)
    prepare_start(model, data, torch.device("cpu"), "32-true", may_cache=False, with_baseline=False).apply(model, data)
    model.train()
    groups = [
        {
            "params": [weight],
            "lr": 3e-2 if name.startswith("head.") else 3e-3,
            "weight_decay": 0.01 * (weight.dim() > 1),
        }
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 2, (16 - step) / 14))
    class_weights = torch.tensor(np.bincount(data.label_ids[data.splits["train"]])).float() ** -0.5
    plan = data.plan_training(accumulation=1, group_by_length=False)
    for epoch, index in np.ndindex(2, 8):
        rows = plan.batch(epoch, index)
        loss = torch.nn.functional.cross_entropy(
            model(*data.inputs(rows)), torch.tensor(data.label_ids[rows]), class_weights
        )
        optimizer.zero_grad()
        (loss + 0.05 * model.head.weight.square().sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()

    inputs = data.inputs(data.splits["test"])
    expected = model(*inputs)
    model.load_state_dict({name.removeprefix("model."): weight for name, weight in run.weights().items()})
    torch.testing.assert_close(model(*inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_weights_that_validated_best_are_scored(command, bare):
    # With its labels swapped, the validation file scores worse the more the model learns.
    swapped = [(text, "good" if label == "bad" else "bad") for text, label in tiny.review_rows(60, seed=1)]
    tiny.write_csv("swapped.csv", swapped)
    # The tokenizer drops accents, so the model gets the same rows, which are no copies.
    tiny.write_csv("accents.csv", [(text.replace("a", "á").replace("e", "é"), label) for text, label in swapped])
    run = command(*bare, "data.validation_path=swapped.csv", "data.test_path=accents.csv", "trainer.max_epochs=3")

    result = run.result
    assert result["training"]["best_step"] == run.checkpoint("best")["global_step"] < result["training"]["steps"]
    # Only the test's loss is calibrated.
    assert result["test"] | {"loss": 0} == pytest.approx(result["validation"] | {"loss": 0}, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("validation", ["data.validation_path=swapped.csv", "data.validation_fraction=0"])
def test_a_handful_of_validation_rows_or_none_leaves_the_last_weights(command, light, validation):
    swapped = [(text, "good" if label == "bad" else "bad") for text, label in tiny.review_rows(10, seed=1)]
    tiny.write_csv("swapped.csv", swapped)
    arguments = [*light, validation, "trainer.max_epochs=3", "+trainer.check_val_every_n_epoch=2", "resume=true"]
    run = command(*arguments)

    result = run.result
    assert "the last weights are kept" in run.output and result["training"]["weights"] == "last"
    assert result["training"]["best_step"] == result["training"]["steps"] and result["data"]["splits"]["train"] > 270
    torch.testing.assert_close(run.weights("best"), run.weights("last"), rtol=0, atol=0)
    assert command(*arguments).result["test"] == result["test"]


def test_max_steps_validates_the_last_weights_and_logs(command, light):
    run = command(*light, "trainer.max_steps=11")
    assert run.result["training"]["steps"] == run.checkpoint()["global_step"] == 11
    with (run.folder / "logs" / "version_0" / "metrics.csv").open() as file:
        logged = list(csv.DictReader(file))
    assert sum(bool(row["val/loss"]) for row in logged) == 2
    assert {"train/loss", "train/grad_norm", "test/accuracy"} <= logged[0].keys()


def test_the_trainers_limits_shorten_the_schedule_but_not_the_test(command, light):
    limited = command(*light, "+trainer.limit_train_batches=3", "+trainer.limit_test_batches=0", "data.batch_size=4")
    whole = command(*light, "+trainer.limit_train_batches=3", "data.batch_size=4", "logger=none", into="whole")
    assert not (whole.folder / "logs").exists()
    assert limited.result["test"] == whole.result["test"] != whole.result["validation"]
    assert limited.result["training"]["steps"] == 6 and set(limited.checkpoint()["lr_schedulers"][0]["_last_lr"]) == {0}


@pytest.mark.slow
def test_a_model_that_diverged_is_not_exported(command, bare):
    run = command(*bare, "optimizer.lr=1e9", "trainer.max_epochs=1", "export.formats=[torchscript]", status=1)
    assert re.search("Lower optimizer.lr|lower the learning rate", run.output) and not (run.folder / "model").exists()


def test_a_poor_model_and_truncation_are_warned_of(command, light):
    run = command(*light, "baselines=true", "trainer.max_steps=4", "data.max_length=3", "data.class_weights=none")
    for expected in ("predicts only one class", "are truncated to 3 tokens"):
        assert expected in run.output and any(expected in warning for warning in run.result["warnings"])
    assert "The model loses to the TF-IDF baseline" in run.output and run.result["verdict"]["outcome"] == "loses"


def test_dry_run_writes_the_data_alone_and_blocks_no_run(command, light):
    run = command(*light, "dry_run=true")
    assert [path.name for path in run.files()] == ["result.json"]
    assert set(run.result) == {"format_version", "data"}
    assert run.result["data"]["classes"] == {"bad": 61, "good": 243}
    assert "test" in command(*light, "trainer.max_steps=1").result


def test_results_are_replaced_only_when_asked(command, light):
    first = command(*light, "trainer.max_steps=1")
    (first.folder / "notes.txt").write_text("mine")
    before = first.files()

    for more in ([], ["dry_run=true"]):
        assert "overwrite=true" in command(*light, *more, status=2).output
    command(*light, "overwrite=true", "data.label_column=nothing", status=2)
    command(*light, "overwrite=true", "+regularize.head.pattern=nothing", "logger=none", status=2)
    command(*light, "resume=true", "dry_run=true")
    command(*light, "overwrite=true", "dry_run=true")
    assert first.files() == before

    assert command(*light, "trainer.max_steps=2", "overwrite=true").result["training"]["steps"] == 2
    assert (first.folder / "notes.txt").read_text() == "mine"


def test_runs_never_share_a_folder(command, light):
    with ExitStack() as running:
        first, second = claim_folder(None, running), claim_folder(None, running)
        assert first.root != second.root
        assert "Another run is writing" in command(*light, into=first.root, status=2).output


@pytest.mark.slow
def test_a_failed_export_keeps_the_weights_and_resume_makes_up_for_it(command, bare, monkeypatch):
    def refuse(*arguments, **options):
        raise ExportError("No route holds.")

    arguments = [*bare, "trainer.max_steps=3", "export.formats=[torchscript]"]
    with monkeypatch.context() as broken:
        broken.setattr(export_callback, "export_checked", refuse)
        failed = command(*arguments, status=1)
    scores = failed.result["test"]
    assert "error" in failed.result["export"]["torchscript"] and "resume=true" in failed.output
    assert "No route holds." in (failed.folder / "report.html").read_text()
    assert not (failed.folder / "model" / "model.pt").exists()

    again = command(*arguments, "resume=true")
    assert again.result["test"] == scores and again.result["training"]["steps"] == 3
    assert names_in(again.folder / "model") == [
        "config.json",
        "model.pt",
        "serving.properties",
        "tokenizer.json",
        "trained_rows.npz",
    ]

    longer = command(*bare, "trainer.max_steps=5", "resume=true")
    assert names_in(longer.folder / "model") == [], "files of the earlier weights must not pass for the new ones"


def test_the_scores_outlast_a_crash_in_an_export(command, light, monkeypatch, tmp_path):
    def crash(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(export_callback, "export_checked", crash)
    arguments = [*light, "trainer.max_steps=3", "resume=true"]
    with pytest.raises(MemoryError):
        command(*arguments, "export.formats=[torchscript]")
    left = Run(tmp_path / "run").result
    assert "resume=true" in left["export"]["torchscript"]["error"]
    assert left["test"] == command(*arguments).result["test"]


@pytest.mark.slow
def test_a_sweep_gives_each_job_its_folder(command, light):
    sweep = command(*light, "--multirun", "seed=0,1", "trainer.max_steps=1")
    assert [json.loads((sweep.folder / job / "result.json").read_text())["config"]["seed"] for job in "01"] == [0, 1]
    named = command(*light, "-m", "seed=0,1", "dry_run=true", into="seed${seed}")
    assert (named.folder.parent / "seed1" / "result.json").exists()


@pytest.mark.slow
def test_bf16_changes_only_the_rounding(command, bare):
    arguments = [*bare, "model.dropout=0", "trainer.max_epochs=3", "optimizer.lr=5e-4"]
    exact, rounded = (command(*arguments, f"precision={name}", into=name) for name in ("32", "bf16"))
    first_losses = [run.checkpoint()["callbacks"]["History"]["losses"][:4] for run in (exact, rounded)]
    assert first_losses[0] != first_losses[1] and first_losses[0] == pytest.approx(first_losses[1], abs=0.02)
    assert rounded.result["test"]["accuracy"] == pytest.approx(exact.result["test"]["accuracy"], abs=0.01)
    assert {weight.dtype for weight in rounded.weights().values()} == {torch.float32}


def test_a_console_that_lacks_the_letters_of_the_folder(command, light, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    assert command(*light, "trainer.max_steps=1", into="模型").result["test"]
    assert rb"\u6a21\u578b" in console.buffer.getvalue()


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_a_revision_pins_the_hub_model_and_its_tokenizer(command, quick, bert, monkeypatch, own_tokenizer):
    import huggingface_hub
    import transformers

    asked = set()

    def lacks_the_file(name, file, revision):
        asked.add((file, name, revision))
        raise huggingface_hub.errors.EntryNotFoundError(file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lacks_the_file)

    def from_the_hub(kind, stock, name, revision=None, **options):
        if name.startswith("publisher/"):
            asked.add((kind, name, revision))
        return stock(str(bert), **options)

    for kind in ("AutoConfig", "AutoTokenizer", "AutoModel"):
        auto = getattr(transformers, kind)
        monkeypatch.setattr(auto, "from_pretrained", partial(from_the_hub, kind, auto.from_pretrained))
    tokenizer = ["data.tokenizer=publisher/other"] if own_tokenizer else []
    command(*quick, "model.name=publisher/model", "model.revision=0123456", *tokenizer, "dry_run=true")
    assert ("AutoModel", "publisher/model", "0123456") in asked
    assert all(revision == ("0123456" if name == "publisher/model" else None) for _, name, revision in asked)
    assert "is a folder" in command(*quick, "model.revision=main", status=2).output
