"""A built-in experiment's settings straight from conf/, for GPU machines that have no Hydra."""

from pathlib import Path

import yaml

CONF = Path(__file__).resolve().parents[1] / "conf"


def settings_of(experiment, overrides):
    """What `+experiment=NAME logger=none` composes. `overrides` go by dotted key, and must set what is interpolated."""
    settings, chosen = _read("config"), _read(f"experiment/{experiment}")
    del settings["defaults"], settings["hydra"]
    options = {"strategy": "auto", "precision": "auto", "logger": "none"}
    for entry in chosen.pop("defaults"):
        options |= {key.removeprefix("override /"): option for key, option in entry.items()}
    for group, option in options.items():
        settings[group] = _option(group, option)
    _merge(settings, chosen)
    for key, value in overrides.items():
        *sections, name = key.split(".")
        section = settings
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return settings


def _read(name):
    return yaml.safe_load((CONF / f"{name}.yaml").read_text(encoding="utf-8"))


def _option(group, name):
    values = _read(f"{group}/{name}")
    bases = [base for base in values.pop("defaults", []) if base != "_self_"]
    return _merge(_option(group, bases[0]), values) if bases else values


def _merge(target, changes):
    for key, value in changes.items():
        target[key] = _merge(target.get(key, {}), value) if isinstance(value, dict) else value
    return target
