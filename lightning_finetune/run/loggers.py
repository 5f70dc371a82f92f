"""A run's logger: where it writes, and what it is told beyond Lightning's own values."""

import inspect
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_finetune.config_keys import ConfigSection, flatten
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.extras import import_extra
from lightning_finetune.report.result import RunResult
from lightning_finetune.run.credentials import Credentials
from lightning_finetune.run.instantiate import build, factory
from lightning_finetune.run.machine import ranks

# Each is also the name of its extra, and of its choice for logger=.
_MODULE_OF_LOGGER = {"TensorBoardLogger": "tensorboard", "WandbLogger": "wandb", "MLFlowLogger": "mlflow"}
_NO_TELEMETRY = {
    # It would also upload what the terminal shows, and a message there may quote a row.
    "wandb": {"WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"},
    "mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true"},
}
_LOGS = "logs"


def import_loggers_package(section: ConfigSection) -> None:
    """With its telemetry off, unless the user has set the variable."""
    if module := _MODULE_OF_LOGGER.get(str(section["_target_"]).rpartition(".")[2]):
        for name, value in _NO_TELEMETRY.get(module, {}).items():
            os.environ.setdefault(name, value)
        import_extra(module, module, f"logger={module}")


def logger_of(section: ConfigSection, root: Path, *, dry_run: bool) -> Logger | None:
    if section["_target_"] is None:
        return None
    target = factory("logger", section).func
    if target is MLFlowLogger and not ranks.is_first():
        return DummyLogger()  # Each process would make the database, all at once.
    # Some loggers write as soon as they are made, which a dry run must not.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) if dry_run else nullcontext(root) as folder:
        defaults = _defaults(target, section, Path(folder))
        chosen = {key: value for key, value in defaults.items() if section.get(key) is None}
        with _starting():
            return build("logger", {**section, **chosen})


def _defaults(target: Callable[..., Any], section: ConfigSection, root: Path) -> ConfigSection:
    logs = (root / _LOGS).absolute()
    if target is WandbLogger:
        return {"save_dir": str(logs), "name": root.as_posix()}
    if target is MLFlowLogger:
        place = section.get("tracking_uri") or os.environ.get("MLFLOW_TRACKING_URI")
        return {"run_name": root.as_posix(), "tracking_uri": place or f"sqlite:///{(logs / 'mlflow.db').as_posix()}"}
    parameters = inspect.signature(target).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    usual = {"save_dir": str(root), "name": _LOGS}
    return {key: value for key, value in usual.items() if key not in section and (takes_any or key in parameters)}


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # Each service has error classes of its own.
        raise ConfigError(f"The logger cannot start: {error}\nMend its settings, or choose logger=csv.") from error


@contextmanager
def logging_to(logger: Logger | None, config: Mapping[str, Any], credentials: Credentials) -> Iterator[None]:
    """Start the logger with the run's settings. Once it has started, a failure of it is only a warning."""
    finalize = ranks.alone(lambda: _start(logger, config, credentials) if logger else None)
    failed = True
    try:
        yield
        failed = False
    finally:
        if finalize:
            finalize("failed" if failed else "success")
        if isinstance(logger, WandbLogger) and ranks.is_first():
            # Lightning leaves it open, and the next job of a sweep would log into it.
            _fused(logger.experiment.finish, [])(exit_code=int(failed))


def _start(logger: Logger, config: Mapping[str, Any], credentials: Credentials) -> Callable[[str], None]:
    """Returns the call that ends its run. Lightning would report success before the export has even begun."""
    # W&B records the command line as it starts.
    with _starting(), mock.patch.object(sys, "argv", credentials.hidden_in(sys.argv)):
        if isinstance(logger, WandbLogger):
            Path(logger.save_dir or ".").mkdir(parents=True, exist_ok=True)
        logger.log_hyperparams(_as_parameters(credentials.hidden_in(config)))
    failures: list[Exception] = []
    for name in ("log_hyperparams", "log_metrics", "save"):
        setattr(logger, name, _fused(getattr(logger, name), failures))
    finalize, vars(logger)["finalize"] = logger.finalize, lambda status: logger.save()
    return _fused(finalize, failures)


def _as_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    return flatten({section: value for section, value in config.items() if section != "logger"})


def log_final_scores(logger: Logger, result: RunResult) -> None:
    """`best/` has the validation scores of the weights that were kept, which the last `val/` need not be."""
    groups = {"test": result.test, "best": result.validation}
    groups |= {f"baselines/{name}": scores for name, scores in result.baselines.items()}
    values = {f"{group}/{name}": v for group, scores in groups.items() for name, v in scores.items() if v is not None}
    step = result.training.steps
    if isinstance(logger, TensorBoardLogger):
        # Its table of runs shows only the scores that come together with the settings.
        logger.log_hyperparams(_as_parameters(result.config), values, step)
    else:
        logger.log_metrics(values, step)


def _fused(call: Callable[..., Any], failures: list[Exception]) -> Callable[..., None]:
    """Calls that share `failures` warn of the first, and then do nothing: a server that is down makes each one wait."""

    def guarded(*arguments: Any, **options: Any) -> None:
        try:
            if not failures:
                call(*arguments, **options)
        except Exception as error:
            failures.append(error.with_traceback(None))
            message = f"The logger failed, and the run goes on without it. {type(error).__name__}: {error}"
            warnings.warn(message, FineTuneWarning, stacklevel=2)

    return guarded
