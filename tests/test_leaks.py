"""Marked secrets, rows and paths are planted, and every byte of every output is searched for them."""

import io
import json
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Final

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_finetune import FineTuneWarning, Predictor, export_model, load_torchscript
from lightning_finetune.export.tracing.capture import script_afresh
from lightning_finetune.run.credentials import Credentials
from lightning_finetune.torchscript import access
from lightning_finetune.wording import cut_before_rows
from tests import tiny

SECRET, ROW = "madeupsecret", "madeuprow"
NUMBERS = torch.tensor([0.1234, 5.678, -9.1011, 12.13])
PLACES = [str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix]


def unpacked(content):
    yield content
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                yield from unpacked(archive.read(name))


def holders(folder, *marks):
    marks = [mark if isinstance(mark, bytes) else mark.encode() for mark in marks]
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return {file.name for file in files if any(mark in part for part in unpacked(file.read_bytes()) for mark in marks)}


class Service(CSVLogger):
    def __init__(self, save_dir, api_key, address):
        super().__init__(save_dir)
        assert api_key == f"{SECRET}1"
        self.address = address

    def log_metrics(self, metrics, step=None):
        raise ConnectionError(f"no answer from {self.address}")


class Notifier(Callback):
    def __init__(self, token, channel, headers):
        assert token.startswith(SECRET) and channel.startswith(SECRET) and headers["Authorization"].startswith(SECRET)

    def on_test_end(self, trainer, module):
        warnings.warn(f"A new message with {trainer.datamodule.describe(0)!r}", FineTuneWarning, stacklevel=1)


@pytest.mark.slow
def test_no_output_of_a_sweep_a_resume_or_an_evaluation_holds_what_was_planted(command, bert, tmp_path, monkeypatch):
    rows = [(f"{text} {ROW}", label) for text, label in tiny.review_rows(60)]
    path = tiny.write_csv(tmp_path / "rows.csv", [*rows, (rows[0][0], "good"), (rows[1][0], "good", "more")])
    monkeypatch.setenv("SERVICE_KEY", f"{SECRET}1")
    monkeypatch.setenv("ROOM", f"{SECRET}2")
    job = [
        *("+experiment=bert_reviews", f"model.name={bert}", f"data.path={path}", "trainer.accelerator=cpu"),
        *("trainer.max_steps=1", "baselines=false", "model.head=native", "hydra.sweep.dir=out"),
        *(f"logger._target_={__name__}.Service", "+logger.api_key=${oc.env:SERVICE_KEY}"),
        f"+logger.address=https://ann:{SECRET}3@example.invalid/",
        *(f"+callbacks.notify._target_={__name__}.Notifier", "+callbacks.notify.channel=${oc.env:ROOM}"),
        f"+callbacks.notify.headers={{Authorization:{SECRET}4}}",
    ]
    out = tmp_path / "out"
    command("-m", *job, f"+callbacks.notify.token={SECRET}5", "export.formats=[]", "seed=0,-1", into="out", status=2)
    assert holders(out, SECRET) == set() and {"sweep.html", "multirun.yaml"} <= holders(out, "notify.token")
    as_an_earlier_release_stored_it = torch.load(last := out / "0/checkpoints/last.ckpt", weights_only=True)
    as_an_earlier_release_stored_it["lightning_finetune"]["settings"]["callbacks.notify.channel"] = "in clear"
    torch.save(as_an_earlier_release_stored_it, last)
    formats = "export.formats=[torchscript,onnx_int8,huggingface]"
    run = command(*job, f"+callbacks.notify.token={SECRET}6", formats, "resume=true", into="out/0")
    russian = "Очень вкусный чай, пью его каждое утро и всем советую. Доставили быстро, упаковка была целая."
    new = tiny.write_csv(tmp_path / "new.csv", [(f"Чай {ROW} {russian} {at}", row[1]) for at, row in enumerate(rows)])
    new.write_bytes(new.read_text(encoding="utf-8").encode("cp1251"))
    with pytest.warns(FineTuneWarning, match=ROW):
        Predictor(run.folder / "model").evaluate(new, out / "scores")

    assert ROW in run.output and len(run.result["export"]) == 4 and len(run.result["warnings"]) > 2
    assert holders(out, SECRET) == set()
    assert {name for name in holders(out, ROW) if not name.endswith(".csv")} == {"report.html"}
    assert holders(run.folder / "model", str(tmp_path.parent), *PLACES) == set()


class Options:
    def __init__(self, scale: float, token: str):
        self.scale = scale
        self.token = token

    def header(self) -> str:
        return "Bearer " + self.token


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.note, self.weight = ROW, nn.Parameter(torch.ones(1))
        self.register_buffer("bank", NUMBERS.clone())

    def forward(self, x):
        return x + self.bank + len(self.note)


class Keeper(nn.Module):
    """It keeps much that its answers do not depend on."""

    key: Final[str]

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.key, self.options, self._texts, self.memory = SECRET, Options(2.0, SECRET), [ROW], Memory()
        self.last, self.seen, self.layers[0].token = NUMBERS.clone(), [NUMBERS.clone()], SECRET
        self.register_buffer("first_row", NUMBERS.clone(), persistent=False)

    @property
    def texts(self):
        return self._texts

    def forward(self, x):
        if self.training:
            self.last = x
            self.seen.append(x.detach())
        return self.layers(x.nan_to_num()) * self.options.scale


class TracedKeeper(Keeper):
    def forward(self, x, **options):
        return self.layers(x.nan_to_num())


def loaded(folder, part=""):
    access.save(script_afresh(Keeper().get_submodule(part)), folder / "start.pt")
    return load_torchscript(folder / "start.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "name", "route"),
    [
        (lambda folder: Keeper(), "model.pt", "script"),
        (lambda folder: TracedKeeper(), "model.pt", "trace"),
        (loaded, "model.pt", "script"),
        (lambda folder: loaded(folder, "layers"), "model.onnx", "script"),
        (lambda folder: Keeper(), "model.pt2", "torch.export"),
    ],
)
def test_an_export_holds_only_what_forward_reads(build, name, route, tmp_path):
    model, path, example = build(tmp_path), tmp_path / "out" / name, NUMBERS.repeat(3, 1)
    example[2, 0] = torch.nan
    assert export_model(model, path, example).route == route
    assert holders(path.parent, SECRET, ROW, NUMBERS.numpy().tobytes(), *PLACES) == set()
    if name == "model.pt":
        archive = load_torchscript(path).train()
        assert not hasattr(archive, "first_row")
        torch.testing.assert_close(dict(archive.named_parameters()), dict(model.named_parameters()))
        assert not archive(torch.randn(64, 4)).all() and archive.get_submodule("layers.1").num_batches_tracked == 1


@pytest.mark.slow
def test_a_weak_password_in_the_environment_changes_no_tag_and_no_format(command, light, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "password")
    monkeypatch.setenv("HUB_PASSWORD", "torchscript")
    rows = [{"tokens": text.split()[:3], "tags": [0, 1, 0]} for text, _ in tiny.review_rows(60)]
    Path("tags.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tags = ["data.path=tags.jsonl", "data.tag_names=[O,B-password]", "trainer.max_steps=1"]
    run = command(*light, *tags, "export.formats=[torchscript]")
    assert json.loads((run.folder / "model/config.json").read_text())["tag_names"] == ["O", "B-password"]
    assert run.result["config"]["data"]["tag_names"] == ["O", "B-[hidden]"]


def without_credentials(config):
    return Credentials(config).hidden_in(config)


def test_settings_lose_their_secrets_and_nothing_else():
    secret = {
        "hubToken": "a",
        "db_password": 1234,
        "auth": ["ann", "b"],
        "credentials": {"user": "c"},
        "uri": "postgresql://ann:p/w#d@host:5432/db",
        "hook": "https://chat.invalid/services/T0/B0/abc",
        "link": "https://files.invalid/rows.csv?sig=abc",
        "connection": "Account=shop;AccountKey=abc==",
        "header": "Bearer abcdefgh",
    }
    assert without_credentials(secret) == {
        **dict.fromkeys(["hubToken", "db_password", "header"], "[hidden]"),
        "auth": ["[hidden]"] * 2,
        "credentials": {"user": "[hidden]"},
        "uri": "postgresql://[hidden]@host:5432/db",
        "hook": "https://chat.invalid/[hidden]",
        "link": "https://files.invalid/rows.csv?[hidden]",
        "connection": "Account=shop;AccountKey=[hidden]",
    }
    plain = {
        "data": {"tokenizer": "bert", "pad_token": "[PAD]", "max_tokens": 5, "label_key": "y", "use_auth_token": True},
        "model": {"d_token": 192, "dim_key": 64, "start_token_id": 101},
        "overrides": ["+model.d_token=192"],
        "regularize": {"key": {"pattern": "*.key.*", "l2": 1}},
        "callbacks": {"webhook": {"_target_": "own.Webhook", "monitor": "val/loss", "folder": "s3://bucket/runs"}},
    }
    assert without_credentials(plain) == plain


@pytest.mark.parametrize(
    ("message", "stored"),
    [
        ("2 of 9 texts exceed the model's length: raise it.", "2 of 9 texts exceed the model's length: raise it."),
        (f"Rows repeat, such as {ROW!r:.6}. Remove them.", "Rows repeat, such as [...]"),
        (f"It starts with {ROW.encode()!r}.", "It starts with [...]"),
        (f"""The word "it's" is {ROW!r}""", "The word [...]"),
        (f"The baseline is left out. InvalidArgument: {ROW}", "The baseline is left out. InvalidArgument: [...]"),
        (f"ExportError: No route holds.\n  trace: {ROW}", "ExportError: No route holds. [...]"),
    ],
)
def test_a_stored_message_ends_where_a_row_may_begin(message, stored):
    assert cut_before_rows(message) == stored
