"""A sweep: what its jobs give the sweeper, and how their outcomes come back from wherever a launcher ran them."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from lightning_finetune import console
from lightning_finetune.atomic import write_text
from lightning_finetune.own_words import own_words
from lightning_finetune.report.sweep import Job, comparison_lines, write_comparison
from lightning_finetune.run.credentials import Credentials

PAGE = "sweep.html"


class Sweep:
    """Jobs may run in other processes or on other machines, so each leaves a file in Hydra's folder of the sweep."""

    # Hydra makes its callbacks from the config, so this is their only way back to the command.
    current: ClassVar["Sweep | None"] = None

    def __init__(self) -> None:
        self._records: Path | None = None
        Sweep.current = self

    def begin(self, folder: Path) -> None:
        self.discard_records()
        folder.mkdir(parents=True, exist_ok=True)
        self._records = Path(tempfile.mkdtemp(prefix=".jobs-", dir=folder)).absolute()

    def record(self, job: Job) -> None:
        if self._records is not None:
            with console.warning_if_it_fails(f"Job {job.number} is missing from the sweep's table"):
                write_text(self._records / f"{job.number:09}.json", json.dumps(job))

    def jobs(self) -> list[Job]:
        paths = sorted(self._records.glob("*.json")) if self._records else []
        return [Job(*json.loads(path.read_bytes())) for path in paths]

    def discard_records(self) -> None:
        if self._records is not None:
            shutil.rmtree(self._records, ignore_errors=True)


class BeginSweep(Callback):
    """conf/config.yaml names it, since only a callback sees the config before the sweeper does."""

    def on_multirun_start(self, config: DictConfig, **more: Any) -> None:
        if Sweep.current is not None:
            Sweep.current.begin(Path(config.hydra.sweep.dir))
        _take_credentials_out(config)
        sweeper = config.hydra.sweeper
        if "max_failure_rate" not in sweeper:
            return
        # This is Optuna's. `value_for_sweeper` suits either direction, and this one keeps most scores' own sign.
        overrides = config.hydra.overrides.hydra
        given = [override.partition("=")[0].lstrip("+") for override in overrides]
        with read_write(sweeper), read_write(overrides):
            if "hydra.sweeper.direction" not in given and OmegaConf.select(config, "data.task") != "regression":
                sweeper.direction = "maximize"
                overrides.append("hydra.sweeper.direction=maximize")  # Each job's config is composed anew from these.
            sweeper.max_failure_rate = 1.0


def _take_credentials_out(config: DictConfig) -> None:
    """Hydra saves this config, and Optuna its overrides. Each job's config is composed anew from the overrides."""
    settings: Any = OmegaConf.to_container(config)
    overrides = settings.pop("hydra")["overrides"]["task"]
    credentials = Credentials(settings)
    with read_write(config), read_write(config.hydra):
        config.merge_with(credentials.hidden_in(settings))
        config.hydra.overrides.task = [_by_variables(each, credentials, at) for at, each in enumerate(overrides)]
        config.hydra.job.override_dirname = ",".join(credentials.hidden_in(overrides))


def _by_variables(override: str, credentials: Credentials, number: int) -> str:
    """The same override, which takes each of its secret texts from the environment."""
    parsed = OverridesParser.create().parse_override(override)
    if parsed.is_sweep_override():
        return override
    key, _, spelled = override.partition("=")
    value = {parsed.key_or_group: parsed.value()}
    for at, (text, shown) in enumerate(zip(_leaves(value), _leaves(credentials.hidden_in(value)), strict=True)):
        if text != shown and "${" not in text:
            os.environ[variable := f"LIGHTNING_FINETUNE_OVERRIDE_{number}_{at}"] = text
            spelled = re.sub(rf"(?<![^\[,:'\" ]){re.escape(text)}(?![^\],}}'\" ])", f"${{oc.env:{variable}}}", spelled)
    return f"{key}={spelled}" if spelled else override


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield str(value)


def value_for_sweeper(summary: Mapping[str, Any] | None, sweeper: DictConfig) -> float | None:
    """The main validation score, with the sign that leads the sweeper to the best job. None fails Optuna's trial."""
    if summary is None or (value := summary["validation"].get(summary["score"])) is None:
        return None
    minimizes = str(sweeper.get("direction")).endswith("minimize")
    return float(-value if summary["higher_is_better"] == minimizes else value)


def compare(jobs: list[Job]) -> None:
    """A sweep in which no job was scored leaves the page of an earlier one as it is."""
    lines = comparison_lines(jobs)
    if any(job.summary for job in jobs):
        page = Path(jobs[0].sweep_folder) / PAGE
        with console.warning_if_it_fails(f"{page} is not written"):
            write_comparison(page, [job._replace(message=own_words(job.message)) for job in jobs])
            lines += f"\n\nCompared  {page}"
    console.show(lines)
