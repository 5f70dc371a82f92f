"""A sweep: what its jobs give the sweeper, and how their summaries come back from wherever a launcher ran them."""

import json
import os
import re
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from lightning_finetune import console
from lightning_finetune.commands.arguments import key_of
from lightning_finetune.errors import ConfigError
from lightning_finetune.own_files import write_text
from lightning_finetune.report.sweep import JobSummary, SweepJob, comparison_lines, with_summary, write_comparison
from lightning_finetune.run.credentials import Credentials, map_values
from lightning_finetune.run.machine.cluster import find_cluster_task
from lightning_finetune.run.settings import RULES
from lightning_finetune.tasks.base import tasks_by_name
from lightning_finetune.tasks.detection import DEFAULT_TASK
from lightning_finetune.wording import cut_before_rows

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

    def record(self, job: SweepJob) -> None:
        if self._records is not None:
            with console.warning_if_it_fails(f"Job {job.number} is missing from the sweep's table"):
                write_text(self._records / f"{job.number:09}.json", json.dumps(job))

    def jobs(self) -> list[SweepJob]:
        paths = sorted(self._records.glob("*.json")) if self._records else []
        return [with_summary(SweepJob, path) for path in paths]

    def discard_records(self) -> None:
        if self._records is not None:
            shutil.rmtree(self._records, ignore_errors=True)


class BeginSweep(Callback):
    """conf/config.yaml names it, since only a callback sees the config before the sweeper does."""

    def on_multirun_start(self, config: DictConfig, **more: Any) -> None:
        if Sweep.current is not None:
            Sweep.current.begin(Path(config.hydra.sweep.dir))
        _take_credentials_out(config)
        if "max_failure_rate" not in config.hydra.sweeper:
            return
        try:
            with read_write(config.hydra):
                _prepare_optuna(config)
        except ConfigError as error:  # Hydra would make a warning of it, and go on.
            console.say(console.message_of(error))
            sys.exit(console.status_of(error))


def _prepare_optuna(config: DictConfig) -> None:
    sweeper, overrides = config.hydra.sweeper, config.hydra.overrides
    sweeper.max_failure_rate = 1.0
    # `value_for_sweeper` suits either direction, and this one keeps most scores' own sign.
    is_directed = "hydra.sweeper.direction" in map(key_of, overrides.hydra)
    task = tasks_by_name().get(OmegaConf.select(config, "data.task"), DEFAULT_TASK)([])
    if not is_directed and task.scores[task.score_names[0]].higher_is_better:
        sweeper.direction = "maximize"
        overrides.hydra.append("hydra.sweeper.direction=maximize")  # Each job's config is composed anew from these.
    # A key's last value counts, as in any other run. This sweeper would let an earlier, fixed one win over a search.
    given = OmegaConf.to_container(overrides.task)
    assert isinstance(given, list)
    overrides.task = list({each.partition("=")[0].removeprefix("++"): each for each in given}.values())
    if sweeper.storage is not None:
        _prepare_database(config)
    elif sweeper.sampler.get("seed", 0) is None and type(config.get("seed")) is int:
        # The tasks of a cluster, and a resumed search, must draw the same trials. Searches that share a study must not.
        sweeper.sampler.seed = config.seed % 2**32


def _prepare_database(config: DictConfig) -> None:
    """Optuna 2 does not commit the version of the tables that it makes, and SQLAlchemy 2 no longer does that for it."""
    from optuna.storages import RDBStorage

    if find_cluster_task(config.trainer.num_nodes):
        raise ConfigError(
            "Each task of this job has a sweeper of its own, and each would add its trials to hydra.sweeper.storage.\n"
            "Leave that key out, or search in a single task, which can use all of its machine's GPUs."
        )
    storage = config.hydra.sweeper.storage
    url = storage.get("url") if isinstance(storage, DictConfig) else storage
    if not isinstance(url, str) or url.startswith("redis"):
        return
    try:
        RDBStorage(url, engine_kwargs={"isolation_level": "AUTOCOMMIT"}).engine.dispose()
    except Exception as error:  # Each database has error classes of its own.
        cause = str(error).partition("\n")[0].replace(url, "it")  # It may hold a password.
        raise ConfigError(
            f"hydra.sweeper.storage cannot be opened: {cause}\nGive a database's URL, such as sqlite:///study.db."
        ) from error


def _take_credentials_out(config: DictConfig) -> None:
    """Hydra saves this config, and Optuna its overrides. Each job's config is composed anew from the overrides."""
    settings: Any = OmegaConf.to_container(config)
    hydra = settings.pop("hydra")
    overrides, credentials, numbers = hydra["overrides"], Credentials(settings, RULES), count()
    with read_write(config), read_write(config.hydra):
        config.merge_with(credentials.hidden_in(settings))
        for kind in ("task", "hydra"):
            config.hydra.overrides[kind] = [_by_variables(each, credentials, next(numbers)) for each in overrides[kind]]
        config.hydra.job.override_dirname = ",".join(credentials.hidden_in(overrides["task"]))
        config.hydra.job.env_set = credentials.hidden_in(hydra["job"]["env_set"])


def _by_variables(override: str, credentials: Credentials, number: int) -> str:
    """The same override, which takes each of its secret texts from the environment."""
    parsed = OverridesParser.create().parse_override(override)
    if parsed.is_sweep_override():
        return override
    key, _, spelled = override.partition("=")
    leaves: list[tuple[Any, bool]] = []
    map_values({parsed.key_or_group: parsed.value()}, lambda leaf, is_secret: leaves.append((leaf, is_secret)))
    for at, (leaf, is_secret) in enumerate(leaves):
        if (text := str(leaf)) != str(credentials.hidden_value(leaf, is_secret)) and "${" not in text:
            os.environ[variable := f"LIGHTNING_FINETUNE_OVERRIDE_{number}_{at}"] = text
            lookup = f"${{oc.env:{variable}}}"
            lookup = lookup if isinstance(leaf, str) else f"'${{oc.decode:{lookup}}}'"  # A number stays one.
            spelled = re.sub(rf"(?<![^\[,:'\" ]){re.escape(text)}(?![^\],}}'\" ])", lookup, spelled)
    return f"{key}={spelled}" if spelled else override


def value_for_sweeper(summary: JobSummary | None, sweeper: DictConfig) -> float | None:
    """The main validation score, with the sign that leads the sweeper to the best job. None fails Optuna's trial."""
    if summary is None or (value := summary.validation.get(summary.score)) is None:
        return None
    minimizes = str(sweeper.get("direction")).endswith("minimize")
    return float(-value if summary.higher_is_better == minimizes else value)


def compare(jobs: list[SweepJob]) -> None:
    """A sweep in which no job was scored leaves the page of an earlier one as it is."""
    lines = comparison_lines(jobs)
    if any(job.summary for job in jobs):
        page = Path(jobs[0].sweep_folder) / PAGE
        with console.warning_if_it_fails(f"{page} is not written"):
            write_comparison(page, [job._replace(message=cut_before_rows(job.message)) for job in jobs])
            lines += f"\n\nCompared  {page}"
    console.show(lines)
