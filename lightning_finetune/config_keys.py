"""The keys of the config: how the command line spells them, and what their values may be."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

# A section of the config that is handed to a class or a function, such as its `_target_`.
ConfigSection = Mapping[str, Any]


class Rule(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]


def whole(least: int) -> Rule:
    return Rule(f"a whole number from {least}", lambda value: type(value) is int and value >= least)


def number(expected: str, holds: Callable[[float], bool]) -> Rule:
    return Rule(expected, lambda value: type(value) in (int, float) and math.isfinite(value) and holds(value))


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def either(first: Rule, second: Rule) -> Rule:
    return Rule(f"{first.expected}, or {second.expected}", lambda value: first.holds(value) or second.holds(value))


def optional(rule: Rule) -> Rule:
    return either(rule, Rule("null", lambda value: value is None))


def list_of(rule: Rule) -> Rule:
    return Rule(
        f"a list such as [A,B], each item {rule.expected}",
        lambda value: isinstance(value, list) and all(map(rule.holds, value)),
    )


FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("text", lambda value: isinstance(value, str) and value != "")
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number from 0", lambda value: value >= 0)
RATE = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
NO_LIMIT = Rule("-1", lambda value: value == -1)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def rules_of(*parts: Any) -> dict[str, Rule]:
    """A part of the settings is a dataclass. Its fields are `Annotated[type, key, rule]`, or parts themselves."""
    rules: dict[str, Rule] = {}
    for kind in (field.type for part in parts for field in fields(part)):
        if is_dataclass(kind):
            rules |= rules_of(kind)
        elif hasattr(kind, "__metadata__"):
            rules.update([kind.__metadata__])
    return rules


def filled(part: Any, flat: Mapping[str, Any], **values: Any) -> Any:
    """A part with the values of its keys. `values` are for its fields that have no key."""
    kinds: dict[str, Any] = {field.name: field.type for field in fields(part) if field.name not in values}
    for name, kind in kinds.items():
        values[name] = filled(kind, flat) if is_dataclass(kind) else flat[kind.__metadata__[0]]
    return part(**values)
