"""A job's settings: the composed config, checked whole and then frozen, before torch is loaded.

A field's annotation has its type, its key and its rule. The parts of machine/ and checkpoints/ stand in those folders.
"""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from lightning_finetune.config_keys import (
    FLAG,
    NO_LIMIT,
    NOT_NEGATIVE,
    POSITIVE,
    RATE,
    TEXT,
    ConfigSection,
    Rule,
    either,
    filled,
    flatten,
    list_of,
    number,
    one_of,
    optional,
    rules_of,
    whole,
)
from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.run.checkpoints import CheckpointSettings
from lightning_finetune.run.credentials import Credentials
from lightning_finetune.run.habits import our_setting
from lightning_finetune.run.machine import MachineSettings
from lightning_finetune.tasks.base import tasks_by_name

PATH_KEYS = ("data.path", "data.validation_path", "data.test_path")
CONFIG_FOLDER = Path(str(files("lightning_finetune.conf")))
EXPERIMENTS = sorted(path.stem for path in (CONFIG_FOLDER / "experiment").glob("*.yaml"))


_COLUMN = Rule("a column's name or number", lambda value: type(value) in (str, int))
_CLASS_PATH = Rule("a class of your own as MODULE.CLASS", lambda value: isinstance(value, str) and "." in value)
_PATHS = Rule("a list of files such as [A,B]", lambda value: list_of(TEXT).holds(value) and value != [])
_FRACTION = number("a number between 0 and 1", lambda value: 0 < value < 1)
_SEED = Rule("a whole number from 0 to 4294967295", lambda value: type(value) is int and 0 <= value < 2**32)


@dataclass(frozen=True)
class OptimizerSettings:
    lr: Annotated[float, "optimizer.lr", POSITIVE]
    head_lr_factor: Annotated[float, "optimizer.head_lr_factor", POSITIVE]
    weight_decay: Annotated[float, "optimizer.weight_decay", NOT_NEGATIVE]
    warmup: Annotated[float, "optimizer.warmup", RATE]


@dataclass(frozen=True)
class StoppingSettings:
    patience: Annotated[int | None, "early_stopping.patience", optional(whole(1))]
    monitor: Annotated[str | None, "early_stopping.monitor", optional(TEXT)]
    min_delta: Annotated[float, "early_stopping.min_delta", NOT_NEGATIVE]


@dataclass(frozen=True)
class RegularizeEntry:
    # A * stands for a name of the user's choice.
    pattern: Annotated[str, "regularize.*.pattern", TEXT]
    l1: Annotated[float, "regularize.*.l1", NOT_NEGATIVE] = 0
    l2: Annotated[float, "regularize.*.l2", NOT_NEGATIVE] = 0


@dataclass(frozen=True)
class UnfreezeEntry:
    pattern: Annotated[str, "unfreeze.*.pattern", TEXT]
    epoch: Annotated[int | None, "unfreeze.*.epoch", optional(whole(0))]


@dataclass(frozen=True, repr=False)  # It may hold a password.
class Settings:
    seed: Annotated[int, "seed", _SEED]
    output_dir: Annotated[str | None, "output_dir", optional(TEXT)]
    overwrite: Annotated[bool, "overwrite", FLAG]
    resume: Annotated[bool, "resume", FLAG]
    dry_run: Annotated[bool, "dry_run", FLAG]
    baselines: Annotated[bool, "baselines", FLAG]
    compile: Annotated[bool, "compile", FLAG]
    formats: Annotated[Sequence[str], "export.formats", list_of(one_of(*FILE_OF_FORMAT))]
    machine: MachineSettings
    optimizer: OptimizerSettings
    stopping: StoppingSettings
    checkpoint: CheckpointSettings
    regularize: Mapping[str, RegularizeEntry]
    unfreeze: Mapping[str, UnfreezeEntry]
    trainer: ConfigSection
    model: ConfigSection
    data: ConfigSection
    logger: ConfigSection
    callbacks: Mapping[str, ConfigSection]
    # All of it, with the user's own keys. It is only stored and compared, and sent to the job's other processes.
    config: Mapping[str, Any]
    credentials: Credentials

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Settings":
        """`config` has passed `check_config`."""
        settings: Settings = filled(
            cls,
            flatten(config),
            regularize={name: RegularizeEntry(**entry) for name, entry in config["regularize"].items()},
            unfreeze={name: UnfreezeEntry(**entry) for name, entry in config["unfreeze"].items()},
            **{section: config[section] for section in ("trainer", "model", "data", "logger", "callbacks")},
            config=config,
            credentials=Credentials(config, RULES),
        )
        return settings

    def into(self, output_dir: str | None) -> "Settings":
        return replace(self, output_dir=output_dir, config={**self.config, "output_dir": output_dir})

    def as_stored(self) -> dict[str, Any]:
        return dict(self.credentials.hidden_in(self.config))

    def shared_by_tasks(self) -> dict[str, Any]:
        """Only the first process uses output_dir and the logger, and other keys at the top are the user's own."""
        sections = {"callbacks", *(key.partition(".")[0] for key in RULES)} - {"output_dir"}
        return flatten({section: value for section, value in self.config.items() if section in sections})


RULES = rules_of(Settings, RegularizeEntry, UnfreezeEntry) | {
    # The arguments of the Trainer, and of the built-in models and data.
    "trainer.max_epochs": optional(either(whole(1), NO_LIMIT)),
    "trainer.max_steps": either(whole(1), NO_LIMIT),
    "trainer.accumulate_grad_batches": whole(1),
    "trainer.gradient_clip_val": optional(NOT_NEGATIVE),
    "model.name": optional(TEXT),
    "model.revision": optional(TEXT),
    "model.head": optional(one_of("mean", "native")),
    "model.dropout": optional(RATE),
    "model.unpad": FLAG,
    "model.lora_rank": optional(whole(1)),
    "model.frozen": FLAG,
    "model.image_size": optional(whole(1)),
    "model.default_encoder": TEXT,
    "model.forget_labels": FLAG,
    "model.embedding_size": whole(1),
    "model.hidden_size": whole(1),
    "model.hidden_sizes": list_of(whole(1)),
    **dict.fromkeys(PATH_KEYS, optional(either(TEXT, _PATHS))),
    "data.sample": optional(one_of("movielens")),
    "data.task": optional(either(one_of(*tasks_by_name()), _CLASS_PATH)),
    "data.text_column": optional(either(_COLUMN, list_of(_COLUMN))),
    "data.image_column": optional(_COLUMN),
    "data.augment": list_of(one_of("crop", "flip")),
    "data.label_column": optional(either(_COLUMN, list_of(_COLUMN))),
    "data.tag_names": optional(list_of(TEXT)),
    "data.unlabelled": optional(list_of(Rule("a label", lambda value: type(value) in (str, int, float)))),
    "data.blank_is_no": optional(FLAG),
    "data.sparse_columns": optional(list_of(_COLUMN)),
    "data.dense_columns": optional(list_of(_COLUMN)),
    "data.positive_from": optional(number("a number", lambda value: True)),
    "data.min_count": whole(1),
    "data.encoding": optional(TEXT),
    "data.max_rows": optional(whole(1)),
    "data.validation_fraction": optional(RATE),
    "data.test_fraction": optional(_FRACTION),
    "data.split": optional(one_of("random", "time")),
    "data.time_column": optional(_COLUMN),
    "data.split_seed": optional(_SEED),
    "data.class_weights": one_of("auto", "none", "sqrt", "balanced"),
    "data.batch_size": whole(1),
    "data.max_length": optional(whole(1)),
    "data.tokenizer": either(optional(TEXT), list_of(optional(TEXT))),
}
_REQUIRED = [key for key in RULES if "*" not in key and not key.startswith(("model.", "data."))]
GROUPS = ("experiment", "model", "data", "strategy", "precision", "logger")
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
    if setting := our_setting(key):
        return f"There is no key {key}. Did you mean {setting}?"
    nearest = difflib.get_close_matches(key, [*known, *GROUPS], n=1, cutoff=0.7)
    nearest = nearest or [name for name in known if name.endswith(f".{argument}")]
    message = f"There is no key {key}." + (f" Did you mean {nearest[0]}?" if nearest else "")
    beside = [name.removeprefix(f"{section}.") for name in known if name.startswith(f"{section}.")]
    choices = dict.fromkeys(name.partition(".")[0] for name in beside or known)
    return f"{message} The keys{f' of {section}' if beside else ''} are: {', '.join(choices)}."


def check_config(config: Mapping[str, Any], unknown_keys: Iterable[str] = ()) -> None:
    """Raise one ConfigError with every problem. `unknown_keys` are overrides that Hydra refused."""
    flat = flatten(config)
    if "model" not in config or "data" not in config:
        problems = [
            "Name your data, as in: lightning-finetune reviews.csv. Or choose an experiment with +experiment=NAME. "
            f"The choices are: {', '.join(EXPERIMENTS)}."
        ]
        problems += [unknown_key(key, RULES) for key in unknown_keys if key not in RULES]
    else:
        problems = [unknown_key(key, flat) + ("" if our_setting(key) else _hint_of_plus(key)) for key in unknown_keys]
    problems += _problems_of_values(config, flat)
    problems += [
        f"{key} was removed with ~, but the run needs it."
        for key in _REQUIRED
        if key not in flat and key.partition(".")[0] not in flat
    ]
    problems = problems or list(_problems_of_combinations(config))
    if problems:
        raise ConfigError(problems[0] if len(problems) == 1 else "\n- ".join([f"{len(problems)} problems:", *problems]))


def _hint_of_plus(key: str) -> str:
    section, _, argument = key.partition(".")
    if section == "trainer" and argument not in _KEY_FOR_TRAINER_ARGUMENT:
        return " Any other argument of Lightning's Trainer takes a plus: +trainer.NAME=VALUE."
    return f" A new entry takes a plus: +{key}=VALUE." if section in (*_NAMED_ENTRIES, "callbacks") else ""


def _problems_of_values(config: Mapping[str, Any], flat: dict[str, Any]) -> Iterator[str]:
    for key, value in flat.items():
        section, *rest = key.split(".")
        if section in _SECTIONS and not rest:
            yield f"{key} is {value!r}, but it must hold keys: {key}.KEY=VALUE."
        elif section in ("model", "data") and not is_built_in(config[section]):
            continue
        elif rule := RULES.get(f"{section}.*.{rest[-1]}" if section in _NAMED_ENTRIES and len(rest) == 2 else key):
            if not rule.holds(value):
                yield f"{key} is {value!r}, but it must be {rule.expected}."
            elif key in PATH_KEYS and value:
                is_usable = Path.exists if "data.image_column" in flat else Path.is_file
                paths = map(Path, [value] if isinstance(value, str) else value)
                yield from (_missing_file(key, path) for path in paths if not is_usable(path))
        elif section == "trainer":
            if rest[0] in _KEY_FOR_TRAINER_ARGUMENT:
                yield unknown_key(f"trainer.{rest[0]}", RULES)
        elif section in _NAMED_ENTRIES:
            yield unknown_key(key, [name.replace("*", rest[0]) for name in RULES if name.startswith(section)])
        elif section in _SECTIONS - {"logger", "callbacks"} and rest[0] != "_target_":
            yield unknown_key(key, flat)
        elif section not in _SECTIONS and difflib.get_close_matches(
            section, [*_SECTIONS, *RULES, *GROUPS], cutoff=0.75
        ):
            # Other keys at the top are the user's own, for interpolation.
            yield unknown_key(key, flat)


def is_built_in(section: ConfigSection) -> bool:
    return str(section.get("_target_")).startswith("lightning_finetune.")


def _missing_file(key: str, path: Path) -> str:
    if path.is_dir():
        return f"{key} is the folder {path}, but it must be a file."
    if "," in str(path) and all(Path(each).exists() for each in str(path).split(",")):
        return f"{key} is {path}, which is no file. Several files take brackets: '{key}=[{path}]'."
    names = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(path.name, names, n=1)
    advice = f"Did you mean {path.parent / nearest[0]}?" if nearest else f"A relative path starts at {Path.cwd()}."
    return f"{key} is {path}, but that file does not exist. {advice}"


def _problems_of_combinations(config: Mapping[str, Any]) -> Iterator[str]:
    if config["resume"] and config["overwrite"]:
        yield "resume=true keeps the run in output_dir and overwrite=true replaces it. Choose one."
    if config["resume"] and config["output_dir"] is None:
        yield "resume=true needs the folder of the run to continue: output_dir=FOLDER."
    if config["trainer"]["max_epochs"] == config["trainer"]["max_steps"] == -1:
        yield "trainer.max_epochs=-1 needs trainer.max_steps: the learning rate falls to 0 at the last step."
    stopping = config["early_stopping"]
    if stopping["patience"] is None and (stopping["monitor"] or stopping["min_delta"]):
        yield "Early stopping is off until you set early_stopping.patience=N, the validations to wait for a gain."
    if config["strategy"]["name"] == "fsdp2" and config["precision"]["mode"] == "16-mixed":
        yield "strategy=fsdp2 has no loss scaling, so it cannot run precision=16. Use precision=bf16 or precision=32."
    for section, required in _NAMED_ENTRIES.items():
        for name, entry in config[section].items():
            yield from (
                f"{section}.{name} needs +{section}.{name}.{key}=VALUE." for key in required if key not in entry
            )
