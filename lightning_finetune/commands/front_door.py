"""What a new user types: a file with no key and no experiment, and the flags of other tools."""

import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_finetune.commands.arguments import HYDRA_FLAGS, is_value_of_flag, key_of, paths_override, with_home
from lightning_finetune.data.kinds import kind_of
from lightning_finetune.errors import ConfigError, FineTuneError
from lightning_finetune.run.habits import our_setting
from lightning_finetune.run.settings import EXPERIMENTS, GROUPS, RULES, unknown_key

_FOR_TEXTS, _FOR_PICTURES, _FOR_TABLES = "bert_reviews", "images", "deepfm_criteo"
_EXPERIMENT_OF_KEY = {
    "data.text_column": _FOR_TEXTS,
    "data.image_column": _FOR_PICTURES,
    "data.sparse_columns": _FOR_TABLES,
    "data.dense_columns": _FOR_TABLES,
}
_EXPERIMENT_OF_KIND = {"text": _FOR_TEXTS, "image": _FOR_PICTURES}
_FLAGS_FOR_A_WHOLE_CONFIG = {"--config-name", "-cn", "--config-path", "-cp"}
_FLAGS_FOR_OWN_FILES = {*_FLAGS_FOR_A_WHOLE_CONFIG, "--config-dir", "-cd"}


def spelled_out(arguments: Sequence[str]) -> list[str]:
    """With data.path for files that stand alone, and with the experiment for that data where none is named."""
    _refuse_habits(arguments)
    paths, rest = list[str](), list[str]()
    for before, argument in zip(["", *arguments], arguments, strict=False):
        (paths if not is_value_of_flag(before, argument) and _is_a_path(argument) else rest).append(argument)
    values = {key_of(each): each.partition("=")[2] for each in rest}
    if paths and "data.path" in values:
        raise ConfigError(f"{paths[0]} stands for data.path, which is set too. Name all files in one of the two ways.")
    if paths:
        rest.insert(0, paths_override(paths))
    first = next(iter(paths), None) or _first_path(values.get("data.path", ""))
    if first and not (
        "experiment" in values or {"model", "data"} <= set(values) or _FLAGS_FOR_A_WHOLE_CONFIG & {*values}
    ):
        named = (experiment for key, experiment in _EXPERIMENT_OF_KEY.items() if key in values)
        rest.insert(0, f"+experiment={next(named, None) or _experiment_for(with_home(first))}")
    return rest


def _is_a_path(argument: str) -> bool:
    """One that does not exist counts too, so that the message is about the file."""
    if argument.startswith(("-", "+")) or key_of(argument) in RULES:
        return False
    path = with_home(argument)
    if os.path.exists(path):  # noqa: PTH110 - it may be too long for a name
        return True
    if argument in EXPERIMENTS:
        raise ConfigError(f"{argument} is no file. For that experiment, write +experiment={argument}.")
    return "=" not in path and not path.startswith("~") and bool(re.search(r"[./\\]", path))


def _first_path(value: str) -> str:
    whole = value.strip("'\"")
    return whole if os.path.exists(whole) else whole.strip("[]").partition(",")[0].strip("'\" ")  # noqa: PTH110


def _experiment_for(path: str) -> str:
    with suppress(FineTuneError, OSError), warnings.catch_warnings():  # The run will say it.
        warnings.simplefilter("ignore")
        return _EXPERIMENT_OF_KIND[kind_of(Path(path)).name]
    return _FOR_TEXTS


def _refuse_habits(arguments: Sequence[str]) -> None:
    """Hydra would end with its usage at such a flag, and would take `+epochs=2` for a key of the user's own."""
    replies = []
    has_own_files = bool(_FLAGS_FOR_OWN_FILES & set(map(key_of, arguments)))
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        name, is_joined, value = argument.partition("=")
        key = name.lstrip("-+").replace("-", "_")
        setting = key if key in RULES else our_setting(key) or (key if key in GROUPS else None)
        if not (is_joined or "=" in following or following.startswith(("-", "+"))):
            value = following
        if re.match(r"--?[^\W\d]", name) and name not in HYDRA_FLAGS:
            if setting:
                replies.append(f"There is no option {name}. {_write(setting, value)}")
            elif not any(flag.startswith(name) for flag in HYDRA_FLAGS):
                replies.append(f"There is no option {name}: a setting is KEY=VALUE. {unknown_key(key, RULES)}")
        elif setting and re.fullmatch(r"\++\w+", name) and key not in (*RULES, *GROUPS):
            is_used = has_own_files or any(f"${{{key}}}" in each for each in arguments)
            replies += [] if is_used else [f"Nothing would read {name}. {_write(setting, value)}"]
    if replies:
        raise ConfigError("\n".join(replies))


def _write(setting: str, value: str) -> str:
    if "=" not in setting:
        is_switch = setting in RULES and RULES[setting].holds(True)
        setting = f"{'+' * (setting == 'experiment')}{setting}={'true' if is_switch else value or 'VALUE'}"
    return f"Write: {setting}"
