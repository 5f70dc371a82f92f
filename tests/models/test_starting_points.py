"""To transformers and back: the folder for `pipeline`, kept heads, `load_model`, and a run as the start of the next."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from lightning_finetune import ConfigError, Predictor, load_model
from lightning_finetune.data.text.encoder import TextEncoder
from lightning_finetune.run.formats import huggingface, pipeline_worker
from tests import tiny
from tests.finished_runs import write_rows
from tests.run.runs import TRAIN

RELEASE = Path(__file__).parents[1] / "releases" / "004faee"
# With so few validation rows, calibration leaves the outputs as they are too.
UNMOVED = ("trainer.max_steps=1", "optimizer.lr=1e-30", "precision=32", "data.validation_fraction=0.05")
TEXTS = [text for text, _ in tiny.review_rows(8, seed=3)]


def tokens(folder, rows):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(list(rows), padding=True, return_tensors="pt")
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def write_classifier(folder, bert, labels):
    shutil.copytree(bert, folder)
    config = transformers.AutoConfig.from_pretrained(bert, id2label=dict(enumerate(labels)), initializer_range=0.5)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_file_that_answers_raw_rows_otherwise_is_removed(command, quick, monkeypatch):
    monkeypatch.setattr(huggingface, "_in_another_process", pipeline_worker.answers)
    rows = tiny.review_rows(20, seed=9)
    monkeypatch.setattr(TextEncoder, "cells", lambda _, row: ["awful" if row == rows[6][0] else row])
    settings = f"data.test_path={tiny.write_csv('test.csv', rows)}", "baselines=false", "export.formats=[huggingface]"
    run = command(*quick, *settings, "precision=32", status=1)
    assert "row 7 of test.csv" in run.output and "error" in run.result["export"]["huggingface"]
    assert rows[6][0] not in str(run.result) and not (run.folder / "model/hf/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["distilbert", "roberta", "modernbert", "gpt2"])
def test_the_native_head_of_other_architectures_trains_and_loads(command, quick, bert, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(huggingface, "_in_another_process", pipeline_worker.answers)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2)
    config = transformers.AutoConfig.for_model(kind, vocab_size=30, pad_token_id=0, **sizes, **ids)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / kind)
    settings = f"model.name={tmp_path / kind}", f"data.tokenizer={bert}", "trainer.max_steps=2", "baselines=false"
    adapters = ["model.lora_rank=2"] if kind == "roberta" else []
    run = command(*quick, *settings, *adapters, "precision=32", "export.formats=[huggingface]")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(run.folder / "model/hf")
    batch = tokens(run.folder / "model/hf", TEXTS)
    model = load_model(run.folder)
    torch.testing.assert_close(model(*batch.values()), theirs(**batch).logits)
    assert not any("lora" in key for key in model.state_dict())


@pytest.mark.slow
def test_a_sharded_run_with_adapters_writes_files_that_agree(quick, tmp_path):
    settings = ["strategy=fsdp2", "trainer.devices=2", "model.lora_rank=2", "trainer.max_steps=2", "baselines=false"]
    settings += ["precision=32", "export.formats=[torchscript,huggingface]", f"output_dir={tmp_path}"]
    done = subprocess.run([*TRAIN, *quick, *settings], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours, theirs = (Predictor(tmp_path / "model", format=name) for name in ("torchscript", "huggingface"))
    np.testing.assert_allclose(ours.probabilities(TEXTS), theirs.probabilities(TEXTS), atol=1e-5)


def test_the_card_has_the_base_the_data_the_scores_and_no_path(classifier, bert):
    card = (classifier.folder / "model/hf/README.md").read_text()
    for expected in (bert.name, "rows.csv", f"{classifier.result['test']['macro_f1']:.3f}", "## Limits", "bad, good"):
        assert expected in card
    for file in (classifier.folder / "model").rglob("*.*"):
        assert str(bert.parent).encode() not in file.read_bytes(), file


def test_a_folder_that_the_pipeline_answers_otherwise_is_not_written(command, quick, monkeypatch):
    def skewed(request):
        rows = pipeline_worker.answers(request)
        return [{"scores": [item | {"score": item["score"] + 0.001} for item in row["scores"]]} for row in rows]

    monkeypatch.setattr(huggingface, "_in_another_process", skewed)
    run = command(*quick, *UNMOVED, "baselines=false", "export.formats=[huggingface]", status=1)
    assert "differs from the model by 1.0e-03" in run.output and "error" in run.result["export"]["huggingface"]
    assert list((run.folder / "model").iterdir()) == []


def test_a_head_that_transformers_cannot_load_is_refused_before_training(command, quick):
    run = command(*quick, "model.head=mean", "export.formats=[huggingface]", status=2)
    assert "native head" in run.output and not (run.folder / "checkpoints").exists()


@pytest.mark.slow
def test_a_head_for_these_labels_is_kept_and_scored_untouched(command, quick, bert, tmp_path):
    start = write_classifier(tmp_path / "start", bert, ["GOOD", "BAD"])
    run = command(*quick, *UNMOVED, f"model.name={start}")
    batch = tokens(start, TEXTS)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(start)(**batch).logits
    torch.testing.assert_close(load_model(run.folder)(*batch.values()), theirs.flip(1))
    assert "is kept" in run.output
    assert run.result["baselines"]["untouched_model"] == pytest.approx(run.result["test"], abs=1e-5)


@pytest.mark.slow
def test_a_head_for_other_labels_is_said_to_be_new(command, quick, bert, tmp_path):
    start = write_classifier(tmp_path / "start", bert, ["spam", "ham"])
    run = command(*quick, *UNMOVED, f"model.name={start}")
    assert "The mean head is new" in run.output and "'spam'" in run.output
    assert "untouched_model" not in run.result["baselines"]


@pytest.mark.parametrize(("kind", "part"), [("classification", ""), ("regression", ""), ("regression", "model/hf")])
def test_a_run_goes_on_from_another(command, quick, finished, tmp_path, kind, part):
    first = finished("text", kind)
    rows, _ = write_rows("later.csv", "text", kind, count=160, seed=7)
    second = command(*quick, *UNMOVED, "data.path=later.csv", "baselines=false", f"model.name={first.folder / part}")
    batch = tokens(first.folder / "model/hf", rows[:5]).values()
    torch.testing.assert_close(load_model(second.folder)(*batch), load_model(first.folder)(*batch))


@pytest.mark.slow
def test_a_run_with_no_export_or_no_checkpoints_starts_another(command, quick, classifier):
    settings = *quick, *UNMOVED, "baselines=false"
    shutil.copytree(classifier.folder, "first", ignore=shutil.ignore_patterns("checkpoints"))
    second = command(*settings, "model.name=first", into="second")
    assert not (second.folder / "model/tokenizer.json").exists()
    third = command(*settings, f"model.name={second.folder}", into="third")
    assert third.result["test"] == pytest.approx(second.result["test"])
    shutil.rmtree("first/model")
    assert "Set data.tokenizer" in command(*settings, f"model.name={second.folder}", status=2).output


def test_the_one_unnamed_output_of_a_regression_checkpoint_is_kept(command, quick, bert, tmp_path):
    start = write_classifier(tmp_path / "start", bert, ["LABEL_0"])
    transformers.AutoConfig.from_pretrained(start, problem_type="regression").save_pretrained(start)
    write_rows("prices.csv", "text", "regression", count=160)
    run = command(*quick, *UNMOVED, "data.path=prices.csv", "baselines=false", f"model.name={start}")
    batch = tokens(start, TEXTS)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(start)(**batch).logits
    torch.testing.assert_close(load_model(run.folder)(*batch.values()).flatten(), theirs.flatten(), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_averaged_weights_reach_every_file_and_an_added_format_hides_none(command, quick, monkeypatch):
    monkeypatch.setattr(huggingface, "_in_another_process", pipeline_worker.answers)
    settings = [*quick, "model.head=native", "precision=32", "baselines=false", "trainer.max_epochs=3"]
    settings += ["+trainer.limit_val_batches=0", "+callbacks.swa.swa_lrs=0.01", "+callbacks.swa.swa_epoch_start=1"]
    settings += ["+callbacks.swa._target_=lightning.pytorch.callbacks.StochasticWeightAveraging"]
    scores = command(*settings, "export.formats=[torchscript]").result["test"]
    run = command(*settings, "export.formats=[huggingface]", "resume=true")
    assert not torch.equal(*(list(run.weights(name).values())[-1] for name in ("best", "last")))
    assert run.result["test"] == scores
    ours, theirs = (Predictor(run.folder / "model", format=name) for name in ("torchscript", "huggingface"))
    np.testing.assert_allclose(ours.probabilities(TEXTS), theirs.probabilities(TEXTS), atol=1e-5)
    assert list(run.result["export"]) == ["torchscript", "huggingface"]
    assert "model.pt" in run.output and "model.pt" in (run.folder / "report.html").read_text()
    (run.folder / "model/model.pt").write_bytes(b"damaged")
    assert list(command(*settings, "resume=true").result["export"]) == ["huggingface"]


@pytest.mark.slow
def test_a_resumed_run_keeps_its_head(command, classifier):
    shutil.copytree(classifier.folder, "run")
    assert "it has the native head" in command(*classifier.arguments, "resume=true", "model.head=mean", status=2).output
    resumed = command(*classifier.arguments, "resume=true", "export.formats=[]")
    assert resumed.result["test"] == classifier.result["test"]


@pytest.mark.parametrize("name", ["text", "table"])
def test_load_model_opens_a_run_of_the_first_release(name, tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASE)
    model = load_model(Path(name) / "stopped")
    saved = torch.load(Path(name) / "stopped/checkpoints/best.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close({f"model.{key}": value for key, value in model.state_dict().items()}, dict(saved))


def test_load_model_names_what_is_wrong(classifier, tmp_path):
    with pytest.raises(ConfigError, match="Name the output_dir of a run"):
        load_model(tmp_path)
    copy = Path(shutil.copytree(classifier.folder, tmp_path / "run"))
    flipped = bytearray((copy / "checkpoints/best.ckpt").read_bytes())
    flipped[flipped.index(max(classifier.weights("best").values(), key=torch.numel).numpy().tobytes())] ^= 1
    for contents in (flipped, b"half a file"):
        (copy / "checkpoints/best.ckpt").write_bytes(contents)
        with pytest.raises(ConfigError, match="is damaged"):
            load_model(copy)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["lstm_reviews", "deepfm_criteo"])
def test_load_model_computes_what_the_exported_file_does(command, reviews, tmp_path, experiment):
    is_text = experiment == "lstm_reviews"
    path = reviews if is_text else tiny.write_criteo(tmp_path / "clicks.tsv")
    run = command(f"+experiment={experiment}", f"data.path={path}", "trainer.max_steps=2", "baselines=false")
    ids = torch.randint(1, 5, (3, 26))
    inputs = ids, torch.ones_like(ids) if is_text else torch.randn(3, 13)
    exported = torch.jit.load(run.folder / "model/model.pt")
    torch.testing.assert_close(load_model(run.folder)(*inputs), exported(*inputs))
