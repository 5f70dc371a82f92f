"""Sweeps, also under the real joblib launcher and Optuna sweeper."""

import os
import re
import signal
import statistics
import subprocess
from unittest import mock

import pytest
import yaml
from omegaconf import OmegaConf

from lightning_finetune import ConfigError
from lightning_finetune.commands.sweep import value_for_sweeper
from lightning_finetune.report.sweep import JobSummary, SweepJob, comparison_lines, write_comparison
from tests.run.hooks import DISTURB
from tests.run.runs import TRAIN, Run, names_in

SHORT = ["--multirun", "trainer.max_steps=2", "baselines=false"]
# With this seed, three trials draw each of three choices.
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=1", "hydra.sweep.dir=study"]


def ranking(output):
    return [int(job) for job in re.findall(r"^\d+ +(\d+) .*\d\.\d{3}$", output.partition("\nrank ")[2], re.MULTILINE)]


def test_a_sweep_ends_with_its_jobs_ranked_and_a_page(command, light):
    arguments = [*light, *SHORT, "trainer.max_steps=16", "optimizer.lr=1e-6,-1,1e-1"]
    sweep = command(*arguments, status=2)
    worse, better = (Run(sweep.folder / job).result["validation"]["macro_f1"] for job in "02")
    assert worse < better and ranking(sweep.output) == [2, 0] and "same rows" not in sweep.output
    assert re.search(r"Job 2: .*optimizer.lr=0.1", sweep.output)
    assert "Failed: job 1, optimizer.lr=-1. ConfigError: optimizer.lr is -1" in sweep.output
    page = (sweep.folder / "sweep.html").read_text()
    assert re.findall(r'href="(.*?)"', page) == ["2/report.html", "0/report.html"] and f"{better:.3f}" in page
    assert [names_in(folder) for folder in (sweep.folder.parent / "outputs").iterdir()] == [["multirun.yaml"]]

    assert "0 of 3 jobs ended well" in command(*arguments, status=2).output
    assert (sweep.folder / "sweep.html").read_text() == page


@pytest.mark.slow
def test_a_sweep_over_seeds_can_keep_one_split(command, quick):
    assert "data.split_seed=0 keeps one split" in command(*quick, *SHORT, "seed=0,1", into="apart").output
    sweep = command(*quick, *SHORT, "seed=0,1", "data.split_seed=1")
    runs = [Run(sweep.folder / job) for job in "01"]
    prints = [run.checkpoint()["lightning_finetune"]["data_fingerprint"] for run in runs]
    heads = [run.weights()["model.head.weight"].tolist() for run in runs]
    assert prints[0] == prints[1] and heads[0] != heads[1]
    assert runs[1].result["test"] == Run(sweep.folder.parent / "apart" / "1").result["test"]
    scores = [run.result["test"]["macro_f1"] for run in runs]
    assert f"{statistics.mean(scores):.3f} +/- {statistics.stdev(scores):.3f}" in sweep.output
    assert "same rows" not in sweep.output


@pytest.mark.slow
def test_a_stopped_sweep_says_how_to_go_on(command, quick, monkeypatch):
    arguments = [*quick, *SHORT, DISTURB, "trainer.max_steps=1,4,2"]
    monkeypatch.setenv("DISTURB", "SIGTERM 2")
    stopped = command(*arguments, status=128 + signal.SIGTERM)
    assert ranking(stopped.output) == [0] and "output_dir=run resume=true" in stopped.output
    monkeypatch.delenv("DISTURB")
    assert sorted(ranking(command(*arguments, "resume=true").output)) == [0, 1, 2]


def job(number, value, score="rmse", override="a"):
    scores = {score: value}
    rest = {"split": "", "losses": [], "curve": [], "steps": 1, "rows_per_second": 1, "warnings": 0}
    summary = JobSummary(score, score, score != "rmse", scores, scores, report="a b#/report.html", **rest)
    return SweepJob(number, [f"key={override}{number}"], "", summary=summary)


def test_each_score_is_ranked_apart_in_its_own_direction(tmp_path):
    jobs = [job(0, None), job(1, 2.0), job(2, 0.1, "auc"), job(3, 1.0), job(4, 0.9, "auc", "<script>")]
    assert ranking(comparison_lines(jobs)) == [3, 1, 4, 2]
    write_comparison(tmp_path / "sweep.html", jobs)
    page = (tmp_path / "sweep.html").read_text()
    assert "<script>" not in page and "a%20b%23/report.html" in page


@pytest.mark.parametrize(("sweeper", "best_of"), [({}, max), ({"direction": "minimize"}, min)])
@pytest.mark.parametrize(("score", "best"), [("rmse", 1.0), ("auc", 2.0)])
def test_a_sweeper_is_led_to_the_best_job_whatever_its_direction(sweeper, best_of, score, best):
    def given(value):
        return value_for_sweeper(job(0, value, score).summary, OmegaConf.create(sweeper))

    assert best_of([1.0, 2.0], key=given) == best


@pytest.mark.slow
def test_optuna_finds_the_best_job_and_goes_on_after_failed_ones(command, quick, tmp_path):
    # This sweeper lets a fixed value of a key win over its search.
    quick = [each for each in quick if not each.startswith("optimizer.lr")]
    trials = ["hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1", "optimizer.lr=choice(-1,1e-6,1e-2)"]
    sweep = command(*quick, *SHORT, *OPTUNA, "trainer.max_steps=40", "trainer.max_epochs=5", *trials, status=2)
    scores = [Run(path.parent).result["validation"]["macro_f1"] for path in sweep.folder.glob("*/result.json")]
    assert "Job 2: " in sweep.output and "Failed: job 1" in sweep.output and min(scores) < max(scores)
    found = yaml.safe_load((tmp_path / "study" / "optimization_results.yaml").read_text())
    assert (found["best_params"], found["best_value"]) == ({"optimizer.lr": 1e-2}, max(scores))

    hopeless = [*quick, *SHORT, *OPTUNA, "hydra.sweeper.n_trials=2", "optimizer.lr=interval(-2,-1)"]
    assert "0 of 2 jobs ended well" in command(*hopeless, into="hopeless", status=2).output


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["hydra.sweeper.direction=minimize"]])
def test_optuna_and_its_jobs_agree_on_the_direction(command, quick, monkeypatch, tmp_path, more):
    def scored_by_its_seed(settings):
        return job(settings.seed, settings.seed / 10, "auc")

    pytest.importorskip("optuna").logging.disable_default_handler()  # It would keep this test's stream.
    monkeypatch.setattr("lightning_finetune.commands.hydra_app._launch", scored_by_its_seed)
    trials = ["hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1", "seed=choice(1,3,2)"]
    sweep = command(*quick, *SHORT, *OPTUNA, "hydra.sweeper.sampler.seed=1", *more, *trials)
    assert ranking(sweep.output) == [3, 2, 1]
    assert yaml.safe_load((tmp_path / "study" / "optimization_results.yaml").read_text())["best_params"] == {"seed": 3}


@pytest.fixture
def search(command, quick, monkeypatch):
    """Optuna with jobs that train nothing. Returns the rates that it drew, and the output."""
    pytest.importorskip("optuna").logging.disable_default_handler()

    def call(*more, status=0):
        rates = []

        def note_the_rate(settings):
            rates.append(settings.optimizer.lr)
            return job(len(rates), rates[-1], "auc")

        monkeypatch.setattr("lightning_finetune.commands.hydra_app._launch", note_the_rate)
        trials = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.1,0.2)"]
        return rates, command(*quick, *SHORT, *trials, *more, status=status).output

    return call


def test_a_search_wins_over_an_earlier_value_and_draws_the_same_trials_again(search):
    rates = search()[0]
    assert len(set(rates)) == 2 and min(rates) >= 0.1 and search()[0] == rates


@pytest.mark.slow
def test_a_study_in_a_database_goes_on_with_new_trials(search, monkeypatch):
    import optuna

    kept = ["hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.study_name=rates"]
    rates = search(*kept)[0] + search(*kept)[0]
    assert [trial.value for trial in optuna.load_study("rates", "sqlite:///study.db").trials] == rates
    assert len(set(rates)) == 4
    said = search("hydra.sweeper.storage=nothing:hunter2", status=2)[1]
    assert "cannot be opened" in said and "hunter2" not in said
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert "a sweeper of its own" in search(*kept, status=2)[1]


@pytest.mark.slow
def test_under_joblib_a_failed_job_sets_the_status(quick, tmp_path):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "output_dir=run"]
    arguments = [*TRAIN, *quick, *SHORT, *launcher, DISTURB, "trainer.max_steps=1,3,2", "data.batch_size=32,0"]
    crashing = os.environ | {"DISTURB": "crash 2"}
    done = subprocess.run(arguments, cwd=tmp_path, env=crashing, capture_output=True, text=True)
    assert done.returncode == 2 and sorted(ranking(done.stdout)) == [0, 4], done.stderr
    assert "job 2, trainer.max_steps=3, data.batch_size=32. Crash: as the test asked" in done.stdout
    assert done.stderr.count("Job ") == 6 and (tmp_path / "run" / "sweep.html").exists()


@pytest.fixture
def refused_sweep(command, quick, monkeypatch):
    """Returns what its one job saw, and Hydra's record of it. The job fails, and repeats its secret."""

    def call(*more):
        seen = {}

        def refuse(settings):
            seen.update(settings=settings.config, variables=dict(os.environ))
            raise ConfigError(f"{settings.config.get('password')} opens nothing")

        monkeypatch.setattr("lightning_finetune.commands.hydra_app._launch", refuse)
        monkeypatch.setattr("lightning_finetune.commands.hydra_app.compare", lambda jobs: seen.update(jobs=jobs))
        with mock.patch.dict(os.environ):
            folder = command(*quick, *SHORT, "hydra.sweep.dir=run", *more, status=2).folder
        return seen, (folder / "multirun.yaml").read_text()

    return call


def test_a_hidden_number_reaches_a_job_as_a_number(refused_sweep):
    seen, stored = refused_sweep("+password=7654321", "+own={n_pass:2,token:'123456'}")
    assert seen["settings"]["password"] == 7654321 and seen["settings"]["own"] == {"n_pass": 2, "token": "123456"}
    assert "7654321" not in stored


def test_a_token_that_hydra_sets_for_the_jobs_is_not_stored(refused_sweep):
    seen, stored = refused_sweep("+hydra.job.env_set.SERVICE_TOKEN=madeupsecret")
    assert seen["variables"]["SERVICE_TOKEN"] == "madeupsecret" and "madeupsecret" not in stored


def test_the_error_of_a_job_is_recorded_without_its_secret(refused_sweep):
    [failed] = refused_sweep("+password=madeupsecret")[0]["jobs"]
    assert failed.message.endswith("[hidden] opens nothing")
