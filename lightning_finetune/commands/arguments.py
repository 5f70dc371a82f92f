"""The command line as people type it, put into the form that Hydra's grammar takes."""

import os
import re
from collections.abc import Sequence
from typing import Any

from lightning_finetune.run.settings import PATH_KEYS

_COLUMN_KEYS = ("data.text_column", "data.label_column")
_TEXT_KEYS = (
    *PATH_KEYS,
    *_COLUMN_KEYS,
    "data.image_column",
    "output_dir",
    "model.name",
    "model.revision",
    "data.encoding",
)
_FLAGS_WITH_VALUE = ("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn", "--package", "-p")
_FLAGS_WITH_A_WORD = ("--cfg", "-c", "--info", "-i", "--experimental-rerun")
_SWITCHES = (
    "--help",
    "-h",
    "--hydra-help",
    "--resolve",
    "--run",
    "-r",
    "--multirun",
    "-m",
    "--shell-completion",
    "-sc",
)
HYDRA_FLAGS = (*_FLAGS_WITH_VALUE, *_FLAGS_WITH_A_WORD, *_SWITCHES)
_QUOTES = "'\""
_IN_A_HOME_FOLDER = re.compile(r"~[\w.-]*[/\\]")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def with_home(value: Any) -> Any:
    """A setting, or all of them, with the home folder for the `~` of each path. Only some shells see to that."""
    if isinstance(value, dict):
        return {key: with_home(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_home, value))
    is_path = isinstance(value, str) and _IN_A_HOME_FOLDER.match(value)
    return os.path.expanduser(value) if is_path else value  # noqa: PTH111 - Path would rewrite the rest


def is_value_of_flag(before: str, argument: str) -> bool:
    takes_a_word = before.startswith("-") and "=" not in before and before not in _SWITCHES
    return before in _FLAGS_WITH_VALUE or (takes_a_word and "=" not in argument)


def paths_override(paths: Sequence[str]) -> str:
    """Whatever signs their names have, none is taken for a sweep or an interpolation."""
    quoted = ",".join(_quote(path.replace("${", "\\${")) for path in paths)
    return f"data.path=[{quoted}]" if len(paths) > 1 else f"data.path={quoted}"


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Overrides first and flags last, since Hydra refuses a flag between two overrides."""
    sweeping = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    overrides, flags = [], []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or is_value_of_flag(before, argument):
            flags.append("=".join(with_home(argument.split("=", 1))))
        else:
            overrides.append(_quoted_where_needed(argument, sweeping))
    return overrides + flags


def _quoted_where_needed(override: str, sweeping: bool) -> str:
    key, _, value = override.partition("=")
    if key == "experiment":
        return f"+{override}"
    if key == "precision":
        # The option of a config group must not be a number.
        return f"{key}=" + ",".join(f"'{each}'" if each.isdigit() else each for each in value.split(","))
    is_text = key_of(key) in _TEXT_KEYS or _IN_A_HOME_FOLDER.match(value)
    if not is_text or value in ("", "null") or value[0] in _QUOTES or "${" in value:
        return override
    if sweeping and re.fullmatch(r"(choice|sort|shuffle)\(.*\)", value):
        return override
    if key_of(key) in PATH_KEYS:
        # A sweep's commas are those outside of brackets.
        choices = re.findall(r"\[.*?\](?=,|$)|[^,]+", value) if sweeping else [value]
        return f"{key}=" + ",".join(map(_quote_paths, choices))
    if key_of(key) in _COLUMN_KEYS and re.fullmatch(r"\[[^\[\]]*\]", value) and not re.search("['\"]", value):
        return f"{key}=[{','.join(_quote(name.strip()) for name in value[1:-1].split(','))}]"
    if key_of(key) in _COLUMN_KEYS and value.startswith("[") and value.endswith("]"):
        return override
    # A name may hold spaces, brackets and letters of any script, or look like a number.
    return f"{key}=" + ",".join(map(_quote, value.split(",") if sweeping else [value]))


def _quote_paths(value: str) -> str:
    """A path, or a list of them. A path with a comma in it has its own quotes."""
    if not (value.startswith("[") and value.endswith("]")) or os.path.exists(value):  # noqa: PTH110 - any length
        return _quote(value)
    items = re.findall(r"""\s*('.*?'|".*?"|[^,]+?)\s*(?:,|$)""", value[1:-1])
    return f"[{','.join(each if each[0] == each[-1] in _QUOTES else _quote(each) for each in items)}]"


def _quote(text: str) -> str:
    text = with_home("~/" if text == "~" else text)
    # Hydra reads backslashes as they are, except before a quote.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text) + "'"
