"""A built-in experiment's settings straight from conf/, for GPU machines that have no Hydra."""

from pathlib import Path

import yaml

from lightning_finetune.run.settings import Settings, check_config

CONF = Path(__file__).resolve().parents[1] / "conf"


def settings_of(experiment, overrides):
    check_config(config := config_of(experiment, overrides))
    return Settings.of(config)


def config_of(experiment, overrides):
    """What `+experiment=NAME logger=none` composes. `overrides` go by dotted key, and must set what is interpolated."""
    config, chosen = _read("config"), _read(f"experiment/{experiment}")
    del config["defaults"], config["hydra"]
    options = {"strategy": "auto", "precision": "auto", "logger": "none"}
    for entry in chosen.pop("defaults"):
        options |= {key.removeprefix("override /"): option for key, option in entry.items()}
    for group, option in options.items():
        config[group] = _option(group, option)
    _merge(config, chosen)
    for key, value in overrides.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return config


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
