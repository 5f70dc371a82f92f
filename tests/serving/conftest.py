import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from lightning_finetune.run.formats import huggingface, pipeline_worker
from tests.run.runs import Run
from tests.serving.files import KINDS, write_task


@dataclass
class Finished(Run):
    kind: str = ""
    file: Path = Path()
    rows: tuple = ()
    arguments: tuple = ()


@pytest.fixture(scope="session")
def finished(tmp_path_factory, bert):
    """Gives the finished run of a task, with the format huggingface. Tests must leave it as it is."""
    from lightning_finetune.commands import train

    runs = {}

    def of(kind):
        if kind not in runs:
            scratch = tmp_path_factory.mktemp(kind)
            data, rows = write_task(scratch / "rows.csv", kind, count=320)
            write_task(scratch / "test.csv", kind, count=60, seed=1)
            arguments = ["+experiment=bert_reviews", f"model.name={bert}", *data, f"data.test_path={scratch}/test.csv"]
            arguments += ["trainer.accelerator=cpu", "precision=32", "trainer.max_epochs=3", "optimizer.lr=5e-3"]
            arguments += ["baselines=false", "export.formats=[huggingface]"]
            arguments += ["model.lora_rank=2"] if kind == "pairs" else []
            with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
                # This saves the seconds of its imports. A slow test has the real process.
                patch.setattr(huggingface, "_in_another_process", pipeline_worker.answers)
                patch.setattr(sys, "argv", ["lightning-finetune", *arguments, f"output_dir={scratch / 'run'}"])
                train.main()
            assert ended.value.code == 0
            runs[kind] = Finished(scratch / "run", "", kind, scratch / "test.csv", rows[:12], arguments)
        return runs[kind]

    return of


@pytest.fixture(params=KINDS)
def each_task(request, finished):
    return finished(request.param)


@pytest.fixture
def classifier(finished):
    return finished("classification")


@pytest.fixture
def serve(tmp_path, monkeypatch, capsys):
    """Calls the predict or the evaluate command, and returns what it said."""
    monkeypatch.chdir(tmp_path)

    def call(module, *arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        capsys.readouterr()
        code = 0
        try:
            module.main()
        except SystemExit as ended:
            code = ended.code
        said = "".join(capsys.readouterr())
        assert code == status, said
        return said

    return call
