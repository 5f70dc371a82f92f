"""The training command within Hydra: a job, or the jobs of a sweep. torch is loaded only for a checked config."""

import re
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lightning_finetune import console
from lightning_finetune.commands.arguments import key_of, with_home
from lightning_finetune.commands.importing import importing_for_good
from lightning_finetune.commands.sweep import PAGE, Sweep, compare, value_for_sweeper
from lightning_finetune.errors import ConfigError, FineTuneError
from lightning_finetune.own_files import require_replaceable
from lightning_finetune.report.sweep import SweepJob
from lightning_finetune.run.credentials import Credentials
from lightning_finetune.run.habits import our_setting
from lightning_finetune.run.machine.cluster import find_cluster_task, speaks_for_the_job
from lightning_finetune.run.settings import CONFIG_FOLDER, RULES, Settings, check_config

if TYPE_CHECKING:
    from lightning_finetune.commands.launch import Ending


class Command:
    """One call of the command, which is several jobs under --multirun."""

    def __init__(self) -> None:
        self.status = 0
        self.unknown_keys: list[str] = []
        self.job_began = False
        self.sweep = Sweep()
        self.sweeps_folder = False

    def run(self, arguments: list[str]) -> None:
        self.sweeps_folder = any(key_of(each) == "output_dir" and "," in each for each in arguments)
        try:
            self._call_hydra(arguments)
        finally:
            self._end_sweep()

    def _call_hydra(self, arguments: list[str]) -> None:
        # Hydra wants a plain function, whose module it can look up.
        def job(config: DictConfig) -> float | None:
            return self._job(config)

        while True:
            sys.argv[1:] = arguments
            try:
                return hydra.main(str(CONFIG_FOLDER), "config", version_base="1.3")(job)()
            except (HydraException, OmegaConfBaseException, YAMLError, OSError, ValueError) as error:
                jobs = self.sweep.jobs()
                if jobs and isinstance(error, HydraException):
                    return self._fail(ConfigError(_explain(error)))
                if jobs and isinstance(error, ValueError) and all(each.score() is None for each in jobs):
                    return None  # Optuna cannot name a best trial. The table says why.
                if jobs or self.job_began:
                    raise
                # Hydra stops at the first unknown key. Without it, the other problems show too.
                refused = re.match(r"Could not override '([^']+)'", str(error))
                rest = [each for each in arguments if not refused or key_of(each) != refused[1]]
                if not refused or rest == arguments:
                    return self._fail(ConfigError(_explain(error)))
                self.unknown_keys.append(refused[1])
                arguments = rest

    def _job(self, config: DictConfig) -> float | None:
        """Returns what a sweeper plugin optimizes."""
        self.job_began = True
        hydra_config = HydraConfig.get()
        if hydra_config.mode == RunMode.MULTIRUN:
            return self._job_of_sweep(config, hydra_config)
        folder = with_home(hydra_config.run.dir)
        try:
            settings = self._settings(config)
            self.status = _launch(settings.into(settings.output_dir or (None if folder == "." else folder))).status
        except FineTuneError as error:
            self._fail(error)
        return None

    def _job_of_sweep(self, config: DictConfig, hydra_config: Any) -> float | None:
        """Under a launcher this runs in another process, on a copy of the command."""
        console.print_any_letter()
        censor = Credentials(cast(dict[str, Any], OmegaConf.to_container(config)), RULES).hidden_in
        overrides = censor(OmegaConf.to_container(hydra_config.overrides.task))
        job = SweepJob(hydra_config.job.num, overrides, hydra_config.sweep.dir)
        try:
            if speaks_for_the_job():
                console.say(f"\nJob {job.number}: {' '.join(job.overrides)}")
            settings = self._settings(config)
            censor = settings.credentials.hidden_in  # Only these have the values that come from the environment.
            # The jobs get numbered folders, unless output_dir differs between them by itself.
            folder = settings.output_dir
            if not (self.sweeps_folder or OmegaConf.is_interpolation(config, "output_dir")):
                job = job._replace(sweep_folder=folder or job.sweep_folder)
                folder = str(Path(job.sweep_folder) / str(job.number))
            require_replaceable(Path(job.sweep_folder) / PAGE)
            job = job._replace(**_launch(settings.into(folder))._asdict())
        except FineTuneError as error:
            self._fail(error)
            job = job._replace(status=console.status_of(error), message=console.message_of(error))
        except Exception as error:
            console.say(traceback.format_exc())
            job = job._replace(status=1, message=f"{type(error).__name__}: {error}")
        except SystemExit:
            if not self.sweeps_folder and not OmegaConf.is_interpolation(config, "output_dir"):
                console.say(f"For the whole sweep, that is:\n  output_dir={job.sweep_folder} resume=true")
            raise
        self.status = self.status or job.status
        with console.own_warnings():
            self.sweep.record(job._replace(message=censor(job.message)))
        return value_for_sweeper(job.summary, hydra_config.sweeper)

    def _settings(self, config: DictConfig) -> Settings:
        try:
            resolved = _resolve(config)
            check_config(resolved, self.unknown_keys)
        except ConfigError as error:
            _tell_other_tasks(config, error)
            raise
        return Settings.of(resolved)

    def _end_sweep(self) -> None:
        jobs = self.sweep.jobs()
        self.sweep.discard_records()
        self.status = self.status or next((job.status for job in jobs if job.status), 0)
        # A fault in the cluster's variables has already failed every job.
        with suppress(ConfigError), console.own_warnings():
            if jobs and speaks_for_the_job():
                compare(jobs)

    def _fail(self, error: FineTuneError) -> None:
        console.say(console.message_of(error))
        self.status = self.status or console.status_of(error)


def _resolve(config: DictConfig) -> Any:
    try:
        return with_home(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _tell_other_tasks(config: DictConfig, error: ConfigError) -> None:
    """They may have found nothing wrong, as when a file is missing on this node alone."""
    nodes = OmegaConf.select(config, "trainer.num_nodes", throw_on_resolution_failure=False)
    with suppress(ConfigError):
        if task := find_cluster_task(nodes if type(nodes) is int else 1):
            from lightning_finetune.run.machine.meeting import withdraw

            withdraw(task, error)


def _launch(settings: Settings) -> "Ending":
    with importing_for_good("lightning_finetune.commands.launch"):
        from lightning_finetune.commands.launch import launch

    return launch(settings)


def _explain(error: Exception) -> str:
    message = str(error).partition("Config search path:")[0].partition("See https://")[0].strip()
    if override := getattr(error, "override", None):
        advice = "Quote a value with special signs twice: \"KEY='VALUE'\"."
        return f"{override!r} cannot be read as KEY=VALUE: {message.splitlines()[-1]}\n{advice}"
    if (option := re.search(r"Could not find '(model|data)/(.+)'", message)) and (key := our_setting(option[1])):
        return f"{message}\nFor {'a pretrained model' if option[1] == 'model' else 'a file'}, write: {key}={option[2]}"
    return f"{message}\n{error.__cause__}" if isinstance(error.__cause__, OmegaConfBaseException) else message
