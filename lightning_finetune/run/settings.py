"""The composed config as plain values, checked whole before torch is loaded."""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from lightning_finetune.config_keys import flatten
from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import FILE_OF_FORMAT

Settings = dict[str, Any]

PATH_KEYS = ("data.path", "data.validation_path", "data.test_path")
CONFIG_FOLDER = Path(str(files("lightning_finetune.conf")))
EXPERIMENTS = sorted(path.stem for path in (CONFIG_FOLDER / "experiment").glob("*.yaml"))


class Rule(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]


def _whole(least: int) -> Rule:
    return Rule(f"a whole number from {least}", lambda value: type(value) is int and value >= least)


def _number(expected: str, holds: Callable[[float], bool]) -> Rule:
    return Rule(expected, lambda value: type(value) in (int, float) and math.isfinite(value) and holds(value))


def _one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def _either(first: Rule, second: Rule) -> Rule:
    return Rule(f"{first.expected}, or {second.expected}", lambda value: first.holds(value) or second.holds(value))


def _optional(rule: Rule) -> Rule:
    return _either(rule, Rule("null", lambda value: value is None))


def _list_of(rule: Rule) -> Rule:
    return Rule(
        f"a list such as [A,B], each item {rule.expected}",
        lambda value: isinstance(value, list) and all(map(rule.holds, value)),
    )


_FLAG = Rule("true or false", lambda value: isinstance(value, bool))
_TEXT = Rule("text", lambda value: isinstance(value, str) and value != "")
_COLUMN = Rule("a column's name or number", lambda value: type(value) in (str, int))
_TASKS = ("classification", "multi_label", "regression", "tagging")
_CLASS_PATH = Rule("a class of your own as MODULE.CLASS", lambda value: isinstance(value, str) and "." in value)
_POSITIVE = _number("a number above 0", lambda value: value > 0)
_NOT_NEGATIVE = _number("a number from 0", lambda value: value >= 0)
_RATE = _number("a number from 0 to below 1", lambda value: 0 <= value < 1)
_FRACTION = _number("a number between 0 and 1", lambda value: 0 < value < 1)
_SEED = Rule("a whole number from 0 to 4294967295", lambda value: type(value) is int and 0 <= value < 2**32)
_NO_LIMIT = Rule("-1", lambda value: value == -1)

# A * stands for a name of the user's choice.
RULES = {
    "seed": _SEED,
    "output_dir": _optional(_TEXT),
    "overwrite": _FLAG,
    "resume": _FLAG,
    "dry_run": _FLAG,
    "baselines": _FLAG,
    "compile": _FLAG,
    "strategy.name": _one_of("auto", "ddp", "fsdp2"),
    "precision.mode": _one_of("auto", "32-true", "bf16-mixed", "16-mixed"),
    "trainer.accelerator": _one_of("auto", "cpu", "gpu", "cuda", "mps"),
    "trainer.devices": _either(_either(_whole(1), _NO_LIMIT), _either(_list_of(_whole(0)), _one_of("auto"))),
    "trainer.num_nodes": _whole(1),
    "trainer.max_epochs": _optional(_either(_whole(1), _NO_LIMIT)),
    "trainer.max_steps": _either(_whole(1), _NO_LIMIT),
    "trainer.accumulate_grad_batches": _whole(1),
    "trainer.gradient_clip_val": _optional(_NOT_NEGATIVE),
    "optimizer.lr": _POSITIVE,
    "optimizer.head_lr_factor": _POSITIVE,
    "optimizer.weight_decay": _NOT_NEGATIVE,
    "optimizer.warmup": _RATE,
    "regularize.*.pattern": _TEXT,
    "regularize.*.l1": _NOT_NEGATIVE,
    "regularize.*.l2": _NOT_NEGATIVE,
    "unfreeze.*.pattern": _TEXT,
    "unfreeze.*.epoch": _optional(_whole(0)),
    "early_stopping.patience": _optional(_whole(1)),
    "early_stopping.monitor": _optional(_TEXT),
    "early_stopping.min_delta": _NOT_NEGATIVE,
    "checkpoint.every_n_steps": _optional(_whole(1)),
    "checkpoint.every_n_minutes": _optional(_POSITIVE),
    "export.formats": _list_of(_one_of(*FILE_OF_FORMAT)),
    "model.name": _optional(_TEXT),
    "model.revision": _optional(_TEXT),
    "model.head": _optional(_one_of("mean", "native")),
    "model.dropout": _optional(_RATE),
    "model.unpad": _FLAG,
    "model.lora_rank": _optional(_whole(1)),
    "model.default_encoder": _TEXT,
    "model.embedding_size": _whole(1),
    "model.hidden_size": _whole(1),
    "model.hidden_sizes": _list_of(_whole(1)),
    **dict.fromkeys(PATH_KEYS, _optional(_TEXT)),
    "data.sample": _optional(_one_of("movielens")),
    "data.task": _optional(_either(_one_of(*_TASKS), _CLASS_PATH)),
    "data.text_column": _optional(_either(_COLUMN, _list_of(_COLUMN))),
    "data.label_column": _optional(_either(_COLUMN, _list_of(_COLUMN))),
    "data.tag_names": _optional(_list_of(_TEXT)),
    "data.unlabelled": _optional(_list_of(Rule("a label", lambda value: type(value) in (str, int, float)))),
    "data.blank_is_no": _optional(_FLAG),
    "data.sparse_columns": _optional(_list_of(_COLUMN)),
    "data.dense_columns": _optional(_list_of(_COLUMN)),
    "data.positive_from": _optional(_number("a number", lambda value: True)),
    "data.min_count": _whole(1),
    "data.encoding": _optional(_TEXT),
    "data.max_rows": _optional(_whole(1)),
    "data.validation_fraction": _RATE,
    "data.test_fraction": _FRACTION,
    "data.split": _optional(_one_of("random", "time")),
    "data.time_column": _optional(_COLUMN),
    "data.split_seed": _optional(_SEED),
    "data.class_weights": _one_of("auto", "none", "sqrt", "balanced"),
    "data.batch_size": _whole(1),
    "data.max_length": _optional(_whole(1)),
    "data.tokenizer": _either(_optional(_TEXT), _list_of(_optional(_TEXT))),
}
_REQUIRED = [key for key in RULES if "*" not in key and not key.startswith(("model.", "data."))]
_GROUPS = ("experiment", "model", "data", "strategy", "precision", "logger")
_SECTIONS = {key.partition(".")[0] for key in RULES if "." in key} | {"logger", "callbacks"}
_NAMED_ENTRIES = {"regularize": ("pattern",), "unfreeze": ("pattern", "epoch")}
_KEY_FOR_TRAINER_ARGUMENT = {
    "strategy": "strategy=auto|ddp|fsdp2",
    "precision": "precision=auto|32|bf16|16",
    "logger": "logger=csv|tensorboard|wandb|mlflow|none",
    "callbacks": "+callbacks.NAME._target_=CLASS",
    "default_root_dir": "output_dir=FOLDER",
    "enable_checkpointing": "checkpoint.every_n_steps=N",
    "plugins": "a Trainer of your own",
    "use_distributed_sampler": "data.batch_size=N, which is shared among the devices",
}


def unknown_key(key: str, known: Iterable[str]) -> str:
    """The message for a key that is not there, with the nearest one and its neighbours."""
    known = [name for name in known if not name.endswith("_target_") and name != key]
    section, _, argument = key.rpartition(".")
    if section == "trainer" and argument in _KEY_FOR_TRAINER_ARGUMENT:
        return f"{key} is set by the run. Use {_KEY_FOR_TRAINER_ARGUMENT[argument]}."
    nearest = difflib.get_close_matches(key, [*known, *_GROUPS], n=1, cutoff=0.7)
    nearest = nearest or [name for name in known if name.endswith(f".{argument}")]
    message = f"There is no key {key}." + (f" Did you mean {nearest[0]}?" if nearest else "")
    beside = [name.removeprefix(f"{section}.") for name in known if name.startswith(f"{section}.")]
    choices = dict.fromkeys(name.partition(".")[0] for name in beside or known)
    return f"{message} The keys{f' of {section}' if beside else ''} are: {', '.join(choices)}."


def check_settings(settings: Settings, unknown_keys: Iterable[str] = ()) -> None:
    """Raise one ConfigError with every problem. `unknown_keys` are overrides that Hydra refused."""
    flat = flatten(settings)
    if "model" not in settings or "data" not in settings:
        problems = [f"Choose an experiment with +experiment=NAME. The choices are: {', '.join(EXPERIMENTS)}."]
        problems += [unknown_key(key, RULES) for key in unknown_keys if key not in RULES]
    else:
        problems = [unknown_key(key, flat) + _hint_of_plus(key) for key in unknown_keys]
    problems += _problems_of_values(settings, flat)
    problems += [
        f"{key} was removed with ~, but the run needs it."
        for key in _REQUIRED
        if key not in flat and key.partition(".")[0] not in flat
    ]
    problems = problems or list(_problems_of_combinations(settings))
    if problems:
        raise ConfigError(problems[0] if len(problems) == 1 else "\n- ".join([f"{len(problems)} problems:", *problems]))


def _hint_of_plus(key: str) -> str:
    section, _, argument = key.partition(".")
    if section == "trainer" and argument not in _KEY_FOR_TRAINER_ARGUMENT:
        return " Any other argument of Lightning's Trainer takes a plus: +trainer.NAME=VALUE."
    return f" A new entry takes a plus: +{key}=VALUE." if section in (*_NAMED_ENTRIES, "callbacks") else ""


def _problems_of_values(settings: Settings, flat: dict[str, Any]) -> Iterator[str]:
    for key, value in flat.items():
        section, *rest = key.split(".")
        if section in _SECTIONS and not rest:
            yield f"{key} is {value!r}, but it must hold keys: {key}.KEY=VALUE."
        elif section in ("model", "data") and not is_built_in(settings[section]):
            continue
        elif rule := RULES.get(f"{section}.*.{rest[-1]}" if section in _NAMED_ENTRIES and len(rest) == 2 else key):
            if not rule.holds(value):
                yield f"{key} is {value!r}, but it must be {rule.expected}."
            elif key in PATH_KEYS and value and not Path(value).is_file():
                yield _missing_file(key, Path(value))
        elif section == "trainer":
            if rest[0] in _KEY_FOR_TRAINER_ARGUMENT:
                yield unknown_key(f"trainer.{rest[0]}", RULES)
        elif section in _NAMED_ENTRIES:
            yield unknown_key(key, [name.replace("*", rest[0]) for name in RULES if name.startswith(section)])
        elif section in _SECTIONS - {"logger", "callbacks"} and rest[0] != "_target_":
            yield unknown_key(key, flat)
        elif section not in _SECTIONS and difflib.get_close_matches(
            section, [*_SECTIONS, *RULES, *_GROUPS], cutoff=0.75
        ):
            # Other keys at the top are the user's own, for interpolation.
            yield unknown_key(key, flat)


def is_built_in(section: Mapping[str, Any]) -> bool:
    return str(section.get("_target_")).startswith("lightning_finetune.")


def _missing_file(key: str, path: Path) -> str:
    if path.is_dir():
        return f"{key} is the folder {path}, but it must be a file."
    names = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(path.name, names, n=1)
    advice = f"Did you mean {path.parent / nearest[0]}?" if nearest else f"A relative path starts at {Path.cwd()}."
    return f"{key} is {path}, but that file does not exist. {advice}"


def _problems_of_combinations(settings: Settings) -> Iterator[str]:
    if settings["resume"] and settings["overwrite"]:
        yield "resume=true keeps the run in output_dir and overwrite=true replaces it. Choose one."
    if settings["resume"] and settings["output_dir"] is None:
        yield "resume=true needs the folder of the run to continue: output_dir=FOLDER."
    if settings["trainer"]["max_epochs"] == settings["trainer"]["max_steps"] == -1:
        yield "trainer.max_epochs=-1 needs trainer.max_steps: the learning rate falls to 0 at the last step."
    stopping = settings["early_stopping"]
    if stopping["patience"] is None and (stopping["monitor"] or stopping["min_delta"]):
        yield "Early stopping is off until you set early_stopping.patience=N, the validations to wait for a gain."
    if settings["strategy"]["name"] == "fsdp2" and settings["precision"]["mode"] == "16-mixed":
        yield "strategy=fsdp2 has no loss scaling, so it cannot run precision=16. Use precision=bf16 or precision=32."
    for section, required in _NAMED_ENTRIES.items():
        for name, entry in settings[section].items():
            yield from (
                f"{section}.{name} needs +{section}.{name}.{key}=VALUE." for key in required if key not in entry
            )
