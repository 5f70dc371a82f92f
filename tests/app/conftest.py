import sys

import pytest

from lightning_finetune.app import cli
from tests import tiny
from tests.app.runs import Run


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    return tiny.write_reviews(tmp_path_factory.mktemp("data") / "reviews.csv", count=304)


@pytest.fixture(scope="session")
def quick(bert, reviews):
    """The arguments of a run of 16 steps that exports nothing. Its 243 training rows divide by nothing in use."""
    return [
        "+experiment=bert_reviews",
        f"model.name={bert}",
        f"data.path={reviews}",
        "trainer.accelerator=cpu",
        "trainer.max_epochs=2",
        "optimizer.lr=3e-3",
        "export.formats=[]",
    ]


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Calls the training command in this process, which saves the seconds that a new one spends on imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setenv("COLUMNS", "200")

    def call(*arguments, into="run", status=0):
        folder = [f"output_dir={into}"] if into else []
        monkeypatch.setattr(sys, "argv", ["lightning-finetune", *map(str, arguments), *folder])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = "".join(capfd.readouterr())
        assert ended.value.code == status, output
        assert "Traceback" not in output
        return Run(tmp_path / (into or "outputs"), output)

    return call
