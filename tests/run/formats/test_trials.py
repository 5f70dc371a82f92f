"""An export that cannot work stops a run before it trains."""

from lightning_finetune import ExportError
from lightning_finetune.callbacks import export as export_callback
from lightning_finetune.export.routes import to_onnx


def test_weights_too_large_for_onnx(command, quick, monkeypatch):
    monkeypatch.setattr(to_onnx, "_LARGEST_BYTES", 1000)
    run = command(*quick, "export.formats=[onnx]", status=2)
    assert "must stay below 2 GiB" in run.output
    assert not list(run.folder.rglob("*.ckpt"))


def test_a_trial_that_fails(command, quick, monkeypatch):
    def refuse(*arguments):
        raise ExportError("No route holds.")

    monkeypatch.setattr(export_callback, "try_export", refuse)
    run = command(*quick, "export.formats=[torchscript]", status=1, tries_exports=True)
    assert "No route holds." in run.output and "before its first step" in run.output
    assert not list(run.folder.rglob("*.ckpt"))
