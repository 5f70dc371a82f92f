"""The package as a user installs it, run where the checkout cannot be imported."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_the_package_loads_nothing_heavy(tmp_path):
    program = "import sys, lightning_finetune; print(*sys.modules)"
    assert not {"torch", "hydra", "transformers"} & set(run(sys.executable, "-c", program, cwd=tmp_path).split())


def test_every_public_name_resolves_and_is_in_the_manual():
    import lightning_finetune

    manual = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in lightning_finetune.__all__:
        assert getattr(lightning_finetune, name).__name__ == name and f"`{name}" in manual


@pytest.mark.slow
def test_the_wheel_trains_and_predicts(tmp_path):
    source = tmp_path / "source"
    for folder in ("lightning_finetune", "conf"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    run(sys.executable, "-m", "build", "--outdir", "dist", source, cwd=tmp_path)
    shutil.rmtree(source)

    # The new environment borrows the dependencies. It does not run their .pth files, one of which finds the checkout.
    venv.create(tmp_path / "env", symlinks=True)
    programs = tmp_path / "env" / "bin"
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    install = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-deps"]
    run(*install, *tmp_path.glob("dist/*.whl"), cwd=tmp_path)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    home = run(programs / "python", "-c", "import lightning_finetune.conf as c; print(c.__file__)", cwd=tmp_path)
    assert home.startswith(str(packages)) and (packages / "lightning_finetune" / "py.typed").exists()

    settings = [f"model.name={tiny.write_bert(tmp_path / 'bert')}", "data.max_rows=100", "trainer.max_steps=2"]
    run(programs / "lightning-finetune", "+experiment=bert_reviews", *settings, "output_dir=run", cwd=tmp_path)
    new = tiny.write_reviews(tmp_path / "new.csv", count=5)
    assert len(run(programs / "lightning-finetune-predict", "run/model", new, cwd=tmp_path).splitlines()) == 6
    assert "MODEL_FOLDER" in run(programs / "lightning-finetune-evaluate", "--help", cwd=tmp_path)
    assert "SCRIPT" in run(programs / "lightning-finetune-check", "--help", cwd=tmp_path)
