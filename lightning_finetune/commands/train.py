"""The training command. Until the config has passed its checks, nothing here loads torch."""

import os
import re
import signal
import sys
from pathlib import Path
from typing import cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lightning_finetune import console
from lightning_finetune.commands.arguments import for_hydra, key_of
from lightning_finetune.errors import ConfigError, FineTuneError
from lightning_finetune.run.settings import CONFIG_FOLDER, Settings, check_settings


class _Command:
    """One call of the command, which is several jobs under --multirun."""

    def __init__(self) -> None:
        self.status = 0
        self.unknown_keys: list[str] = []
        self.job_began = False

    def run(self, arguments: list[str]) -> None:
        # Hydra wants a plain function, whose module it can look up.
        def job(config: DictConfig) -> float | None:
            return self._job(config)

        while True:
            sys.argv[1:] = arguments
            try:
                return hydra.main(str(CONFIG_FOLDER), "config", version_base="1.3")(job)()
            except (HydraException, OmegaConfBaseException, YAMLError, OSError, ValueError) as error:
                if self.job_began:
                    raise
                # Hydra stops at the first unknown key. Without it, the other problems show too.
                refused = re.match(r"Could not override '([^']+)'", str(error))
                rest = [each for each in arguments if not refused or key_of(each) != refused[1]]
                if not refused or rest == arguments:
                    return self._fail(ConfigError(_explain(error)))
                self.unknown_keys.append(refused[1])
                arguments = rest

    def _job(self, config: DictConfig) -> float | None:
        """Returns the best validation score, which is what a sweeper plugin optimizes."""
        self.job_began = True
        try:
            settings = _resolve(config)
            check_settings(settings, self.unknown_keys)
            settings["output_dir"] = _output_dir(config)
            from lightning_finetune.commands.launch import launch

            outcome = launch(settings)
        except FineTuneError as error:
            self._fail(error)
            return None
        self.status = self.status or outcome.status
        return outcome.score

    def _fail(self, error: FineTuneError) -> None:
        console.say(console.message_of(error))
        self.status = self.status or console.status_of(error)


def main() -> None:
    # Otherwise Hydra prints the error itself, and ends with status 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    console.print_any_letter()
    command = _Command()
    try:
        command.run(for_hydra(sys.argv[1:]))
    except KeyboardInterrupt:
        console.say("Interrupted.")
        sys.exit(128 + signal.SIGINT)
    sys.exit(command.status)


def _resolve(config: DictConfig) -> Settings:
    try:
        return cast(Settings, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _output_dir(config: DictConfig) -> str | None:
    """The jobs of a sweep get numbered folders, unless output_dir differs between them by itself."""
    job = HydraConfig.get()
    if job.mode != RunMode.MULTIRUN:
        return config.output_dir or (job.run.dir if job.run.dir != "." else None)
    swept = any(key_of(argument) == "output_dir" and "," in argument for argument in sys.argv[1:])
    if swept or OmegaConf.is_interpolation(config, "output_dir"):
        return str(config.output_dir)
    return str(Path(config.output_dir or job.sweep.dir) / str(job.job.num))


def _explain(error: Exception) -> str:
    message = str(error).partition("Config search path:")[0].partition("See https://")[0].strip()
    if override := getattr(error, "override", None):
        advice = "Quote a value with special signs twice: \"KEY='VALUE'\"."
        return f"{override!r} cannot be read as KEY=VALUE: {message.splitlines()[-1]}\n{advice}"
    return f"{message}\n{error.__cause__}" if isinstance(error.__cause__, OmegaConfBaseException) else message
