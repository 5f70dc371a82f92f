"""The check command. All but the last tests run it in this process, which `os._exit` then does not end."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent

import pytest

from lightning_finetune.commands import check

ROOT = Path(__file__).parents[2]
OLD = b"last week's work"
START = """\
import os, sys, torch, lightning_finetune.torchscript.access as jit
from pathlib import Path
from torch import nn
from torch.nn.functional import cross_entropy
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
def batch():
    x = torch.randn(16, 8)
    return x, x[:, :3].argmax(1)
def train(steps=100, loss=lambda x, y: cross_entropy(model(x), y), weights=None, zero=True):
    optimizer = torch.optim.SGD(weights or model.parameters(), lr=0.1)
    for _ in range(steps):
        if zero:
            optimizer.zero_grad()
        loss(*batch()).backward()
        optimizer.step()
"""
FIRST_LINE = START.count("\n") + 1
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.last]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(monkeypatch, capsys):
    """From the rest of a script to the status and all that was printed."""
    monkeypatch.setattr(os, "_exit", lambda status: None)

    def run(code, *words):
        Path("train.py").write_text(START + dedent(code))
        words = words or ["train.py"]
        monkeypatch.setattr(sys, "argv", ["check", "--steps", "4", "--output", "findings.json", *words])
        with pytest.raises(SystemExit) as ended:
            check.main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def findings():
    return [(each["check"], each["line"]) for each in json.loads(Path("findings.json").read_text())["findings"]]


def files():
    paths = (path for path in Path().rglob("*") if path.name not in ("train.py", "findings.json"))
    return {path.as_posix(): path.is_file() and path.read_bytes() for path in paths}


def test_the_readme_opens_with_what_the_command_says(monkeypatch, capsys):
    monkeypatch.setattr(os, "_exit", lambda status: None)
    monkeypatch.setattr(sys, "argv", words := ["lightning-finetune-check", "examples/plain_training.py"])
    Path("examples").mkdir()
    Path(words[1]).write_bytes((ROOT / words[1]).read_bytes())
    with pytest.raises(SystemExit, match="1"):
        check.main()
    assert f"$ {' '.join(words)}\n{capsys.readouterr().out}```" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_a_script_runs_as_under_python_for_the_steps_that_are_asked(run, tmp_path):
    Path("code").mkdir()
    Path("code/beside_the_script.py").write_text("WORD = 'sibling'")
    code = """
        import __main__, beside_the_script
        print(__name__, __main__.model is model, __file__, sys.argv, beside_the_script.WORD)
        os.chdir("code")
        for step in range(100):
            print("step", step)
            train(1)
    """
    Path("code/train.py").write_text(START + dedent(code))
    status, said = run("", "code/train.py", "--steps", "9", "-h", "--", "x")
    start = f"__main__ True {tmp_path / 'code/train.py'} ['code/train.py', '--steps', '9', '-h', '--', 'x'] sibling"
    assert said.splitlines() == [start, *(f"step {step}" for step in range(4)), "", "No finding in 4 steps."]
    assert status == 0 and json.loads((tmp_path / "findings.json").read_text()) == {"findings": []}


def test_all_findings_are_listed_with_their_lines_and_each_can_be_skipped(run):
    code = """\
        import warnings; warnings.simplefilter("error")
        def loss(x, y):
            hidden = model[:2](x).detach()
            return cross_entropy(model[2](hidden).softmax(1), y)
        train(loss=loss, zero=False)
    """
    status, said = run(code)
    cut, softmax, unzeroed = ("no-gradient", FIRST_LINE + 2), ("softmax-twice", FIRST_LINE + 3), ("never-zeroed", 16)
    assert status == 1 and set(findings()) == {cut, softmax, unzeroed}
    assert f"train.py:{cut[1]}: 'model.0.weight' and 1 more" in said and said.endswith("3 findings in 4 steps.\n")
    assert "pass --skip no-gradient." in said and "ignore=" not in said
    assert run(code, "--skip", "no-gradient", "--skip", "never-zeroed", "train.py")[0] == 1
    assert findings() == [softmax]


SHAPES = {
    "two models, two optimizers": """
        maker, critic = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), nn.Linear(8, 1)
        first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (critic, maker))
        while True:
            fake = maker[2](cut(maker[:2](batch()[0])))
            first.zero_grad()
            (critic(fake.detach()).mean() - critic(batch()[0]).mean()).backward()
            first.step()
            second.zero_grad()
            (-critic(fake).mean()).backward()
            second.step()
    """,
    "a teacher that is not frozen": """
        teacher = nn.Linear(8, 3)
        train(loss=lambda x, y: (model[2](cut(model[:2](x))) - teacher(x).detach()).square().mean())
    """,
    "two models, one optimizer": """
        body, head = nn.Linear(8, 8), nn.Linear(8, 3)
        train(loss=lambda x, y: cross_entropy(head(cut(body(x))), y), weights=[*body.parameters(), *head.parameters()])
    """,
    "bare tensors": """
        weight, bias = torch.randn(8, 3, requires_grad=True), torch.zeros(3, requires_grad=True)
        train(loss=lambda x, y: cross_entropy(cut(x @ weight) + bias, y), weights=[weight, bias])
    """,
    "a compiled model": """
        model[1].forward = lambda x: cut(x.tanh())
        model = torch.compile(model)
        train()
    """,
    "Lightning": """
        import lightning
        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return cross_entropy(self.net[2](cut(self.net[:2](batch[0]))), batch[1])
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        module = Module()
        module.net = model
        lightning.Trainer(accelerator="cpu", logger=False).fit(module, iter(batch, None))
    """,
    "Fabric": """
        import lightning
        model[1].forward = lambda x: cut(x.tanh())
        fabric = lightning.Fabric(accelerator="cpu")
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        for x, y in iter(batch, None):
            optimizer.zero_grad()
            fabric.backward(cross_entropy(model(x), y))
            optimizer.step()
    """,
    "its own watch": """
        from lightning_finetune import watch
        model.teacher = nn.Linear(8, 3)
        def loss(x, y):
            return cross_entropy(model[2](cut(model[0](x))) + model.teacher(x).detach(), y)
        with watch(model, ignore=["teacher.*"]):
            train(loss=loss)
    """,
}
SHAPES["Lightning with the callback"] = SHAPES["Lightning"].replace(
    "logger=False", "logger=False, callbacks=[__import__('lightning_finetune').GradientCollector()]"
)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_models_are_found(run, shape):
    status, said = run("def cut(x): return x" + dedent(SHAPES[shape]))
    assert status == 0 and "No finding in 4 steps." in said, said
    status, said = run("def cut(x): return x.detach()" + dedent(SHAPES[shape]))
    assert status == 1 and findings() == [("no-gradient", FIRST_LINE)] and "in 4 steps." in said, said


def test_a_loop_with_no_optimizer_is_checked_and_ended(run):
    code = """\
        for x, y in iter(batch, None):
            cross_entropy(model(x).softmax(1), y).backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
                weight.grad = None
    """
    assert run(code)[1].endswith("1 finding in 4 steps.\n") and findings() == [("softmax-twice", FIRST_LINE + 1)]


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("train(loss=lambda x, y: cross_entropy(model(x), y + 1))", "label-range"),
        ("train(loss=lambda x, y: cross_entropy(model(x).detach(), y))", "no-gradient"),
        ("train(loss=lambda x, y: cross_entropy(model(x).tanh().mul_(2), y))", "in-place"),
    ],
)
def test_a_fault_at_which_torch_raises_is_a_finding(run, code, name):
    status, said = run(code)
    assert status == 1 and findings() == [(name, FIRST_LINE)] and "The script then raised" in said


def test_a_finding_after_the_last_line_gets_no_line_of_another_program(run):
    status, said = run("train(3); model[0].bias.data.fill_(torch.nan)")
    assert status == 1 and findings() == [("non-finite", None)], said


def test_a_cut_is_judged_where_a_save_ends_the_script_but_not_after_an_error(run):
    code = "train(3, lambda x, y: cross_entropy(model[2](model[0](x).detach()), y)); "
    assert run(code + "torch.save(model, 'model.pt')")[0] == 1 and findings() == [("no-gradient", FIRST_LINE)]
    assert run(code + "1 / 0")[0] == 2 and findings() == []


def test_an_optimizer_of_an_earlier_model_is_a_finding(run):
    status, said = run("train(weights=list(nn.Linear(8, 3).parameters()))")
    assert status == 1 and findings() == [("not-in-optimizer", 16)] and "No optimizer holds 'model.0.weight'" in said


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("train(2)", 0, "came to its own end.\nNo finding in 2 steps."),
        ("train(2); jit.script(model).save('new.pt')", 0, "ended before it could save"),
        ("train(2); sys.exit()", 0, "came to its own end"),
        ("train(2); 1 / 0", 2, f'train.py", line {FIRST_LINE}, in <module>'),
        ("train(2); sys.exit('no data')", 2, "exited with: no data"),
        ("train(2); raise KeyboardInterrupt", 2, "KeyboardInterrupt"),
        ("train(", 2, "SyntaxError"),
        ("import argparse; argparse.ArgumentParser().parse_args(['-x'])", 2, "unrecognized arguments: -x"),
        ("model(batch()[0])", 2, "Nothing was checked"),
        ("os._exit(0)", 2, "Nothing was checked"),
        ("os.system('python other.py')", 2, "starts `python other.py`"),
        ("import subprocess; subprocess.run(['torchrun', '-m', 'other'])", 2, "Only one process can be watched"),
        ("import subprocess; subprocess.run([sys.executable, '-u', '-m', 'other'])", 2, "Only one process"),
        ("os.execl(sys.executable, 'python', 'other.py')", 2, "replaces itself"),
        ("os.system('echo'); train()", 0, "No finding in 4 steps."),
    ],
)
def test_how_a_script_ends(run, code, status, words):
    ended, said = run(code)
    assert ended == status and words in said and findings() == [], said


SAVES = [
    "torch.save(model.state_dict(), 'out/model.pt')",
    "torch.save(model.state_dict(), f=Path('out/model'))",
    "torch.save(model, open('out/model', 'wb'))",
    "jit.script(model).save('out/model')",
    "import safetensors.torch; safetensors.torch.save_file(model.state_dict(), 'out/model')",
    "import numpy; numpy.zeros(3).tofile('out/model')",
    "import shutil; shutil.copy('train.py', 'out/model')",
    "import shutil; shutil.rmtree('out')",
    "Path('link').write_text('new')",
    "Path('out/model').open('a').write('new')",
    "Path('out/model').unlink()",
    "os.rename('out', 'earlier')",
    "os.replace(__import__('tempfile').mkstemp()[1], 'out/model')",
    "os.open('out/model', os.O_WRONLY | os.O_TRUNC)",
    "os.truncate('out/model', 0)",
    "os.system('rm -r out')",
]


@pytest.mark.parametrize("steps", [0, 1])
def test_no_old_file_is_changed_before_or_after_a_step(run, steps):
    Path("out").mkdir()
    for name in ("out/model.pt", "out/model"):
        Path(name).write_bytes(OLD)
    Path("link").symlink_to("out/model")
    before = files()
    for save in SAVES:
        said = run(f"try:\n    {'train(1); ' * steps}{save}\nfinally:\n    torch.save(model, 'out/model.pt')")[1]
        assert files() == before and "Traceback" not in said, save


def test_a_script_goes_on_with_copies_of_its_logs_and_settings(run):
    for name in ("log.txt", "settings.json", "start.pt"):
        Path(name).write_bytes(OLD)
    before = files()
    code = """
        Path("settings.json").write_text("new")
        print(" and more", file=open("log.txt", "a"), flush=True)
        torch.save(model.state_dict(), "start.pt")
        model.load_state_dict(torch.load("start.pt"))
        Path("own").mkdir(); Path("own/notes").write_text("new"); os.remove("own/notes"); os.rmdir("own")
        print(Path("settings.json").read_text(), open("log.txt").read())
        train()
    """
    assert run(code) == (0, f"new {OLD.decode()} and more\n\n\nNo finding in 4 steps.\n")
    assert files() == before


def test_no_checkpoint_is_left_to_resume_from(run, tmp_path):
    code = "train(2); os.mkdir('step-2'); Path('step-2/config.json').write_text('{}'); torch.save(model, 'step-2/w')"
    status, said = run(code)
    assert status == 0 and f"ended before it could save {tmp_path / 'step-2/w'}.\nNo finding in 2 steps." in said
    assert files() == {}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "no Python script at absent.py"),
        (["--skip", "softmax-twise", "train.py"], "Did you mean 'softmax-twice'?"),
        (["--steps", "0", "train.py"], "whole number from 1, not '0'"),
        (["--steps", "many", "train.py"], "whole number from 1, not 'many'"),
        (["--output", "train.py", "train.py"], "never replaced"),
        (["--output", "train.py/findings.json", "train.py"], "Cannot write"),
        (["--skip", "non-finite"], "required: SCRIPT"),
    ],
)
def test_a_mistake_is_named_before_the_script_starts(run, words, message):
    status, said = run("print('started')", *words)
    assert status == 2 and message in said and "started" not in said


def in_a_process(code):
    Path("train.py").write_text(
        START + "def on_rank(rank): train()\nif __name__ == '__main__':\n" + indent(dedent(code), "    ")
    )
    command = [sys.executable, "-m", "lightning_finetune.commands.check", "--steps", "6", "train.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_no_handler_runs_and_no_worker_is_left():
    import psutil  # The environments of other torch versions lack it.

    ended = in_a_process("""
        import atexit, multiprocessing, subprocess
        atexit.register(Path("atexit").touch)
        batch = iter(torch.utils.data.DataLoader([batch() for _ in range(99)], None, num_workers=2)).__next__
        started = [subprocess.Popen(["sleep", "99"]), *multiprocessing.active_children()]
        print(*(each.pid for each in started))
        while True:
            try:
                train()
            except:
                Path("except").touch()
            finally:
                Path("finally").touch()
    """)
    started, _, last = ended.stdout.splitlines()
    assert (ended.returncode, last, files()) == (0, "No finding in 6 steps.", {}), ended.stderr
    assert [psutil.pid_exists(int(pid)) for pid in started.split()] == [False] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("torch.multiprocessing.start_processes(on_rank, start_method='fork')", "trains in a process"),
        ("torch.multiprocessing.spawn(on_rank)", "trains in a process"),
        ("import multiprocessing; multiprocessing.Pool(1).map(os.remove, ['model.pt'])", "would delete"),
        ("import lightning; lightning.Fabric(accelerator='cpu', devices=2).launch()", "Only one process"),
    ],
)
def test_further_processes_neither_train_nor_save(code, words):
    Path("model.pt").write_bytes(OLD)
    ended = in_a_process(f"{code}\ntorch.save(model, 'model.pt')")
    assert ended.returncode == 2 and words in ended.stdout and files() == {"model.pt": OLD}, ended.stderr


@pytest.mark.slow
def test_a_fork_server_does_not_run_the_script_unguarded():
    """It is the default from Python 3.14 on."""
    Path("model.pt").write_bytes(OLD)
    Path("train.py").write_text(
        "import multiprocessing, os\n"
        "if __name__ != '__main__': os.remove('model.pt')\n"
        "else: multiprocessing.get_context('forkserver').Pool(1).map(abs, [1])\n"
    )
    command = [sys.executable, "-m", "lightning_finetune.commands.check", "train.py"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "would delete" in ended.stdout and files() == {"model.pt": OLD}, ended.stderr


@pytest.mark.slow
def test_the_trial_of_the_export_callback_is_no_save():
    ended = in_a_process("""
        import lightning
        from lightning_finetune import Export, FineTuneModule
        trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=[Export("model.pt")])
        trainer.fit(FineTuneModule(model, cross_entropy), iter(batch, None))
    """)
    assert ended.stdout.endswith("\nNo finding in 6 steps.\n") and files() == {}, ended.stdout + ended.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        """
        import lightning
        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return cross_entropy(self.net(batch[0]), batch[1])
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        module = Module()
        module.net = model
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            "out", "model", enable_version_counter=False, save_last=True, save_on_exception=True
        )
        loader = torch.utils.data.DataLoader([batch(), batch()], None)
        lightning.Trainer(accelerator="cpu", logger=False, callbacks=[saver]).fit(module, loader)
        """,
        """
        import transformers
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=99, **sizes))
        rows = [{"input_ids": torch.randint(1, 99, (5,)), "labels": row % 2} for row in range(16)]
        settings = transformers.TrainingArguments("out", use_cpu=True, save_strategy="epoch", save_total_limit=1)
        transformers.Trainer(model, settings, train_dataset=rows).train()
        """,
    ],
    ids=["Lightning", "transformers"],
)
def test_a_trainer_is_ended_at_the_checkpoint_of_a_short_epoch(code):
    Path("out/checkpoint-1").mkdir(parents=True)
    for name in ("model.ckpt", "last.ckpt", "checkpoint-1/model.safetensors"):
        Path("out", name).write_bytes(OLD)
    before = files()
    ended = in_a_process(code)
    assert ended.returncode == 0 and "ended before it could save" in ended.stdout, ended.stdout + ended.stderr
    assert ended.stdout.endswith("No finding in 2 steps.\n") and files() == before


@pytest.mark.parametrize(("project", "file"), [(".cache/ci", "scores.json"), (".", ".cache/best.pt")])
def test_work_in_a_cache_folder_is_kept(run, monkeypatch, project, file):
    Path(project, file).parent.mkdir(parents=True)
    monkeypatch.chdir(project)
    Path(file).write_bytes(OLD)
    assert run(f"train(2); torch.save(model.state_dict(), {file!r}); train()")[0] == 0
    assert Path(file).read_bytes() == OLD


@pytest.mark.parametrize("target", ["'.cache/best.pt'", "open('.cache/best.pt', 'wb')"])
def test_a_cache_folder_takes_a_download_but_no_trained_weights(run, target):
    Path(".cache").mkdir()
    download = "open('.cache/partial', 'w').close(); os.rename('.cache/partial', '.cache/metric.pth')"
    status, said = run(f"train(2); {download}; torch.save(model.state_dict(), {target}); train()")
    assert status == 0 and "ended before it could save" in said
    assert list(files()) == [".cache", ".cache/metric.pth"]


def test_a_failure_of_the_command_itself_is_no_finding(run, monkeypatch):
    monkeypatch.setattr("lightning_finetune.commands.scripts.files._native_savers", None)
    status, said = run("train()")
    assert status == 2 and "TypeError" in said
