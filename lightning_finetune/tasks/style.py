"""How a run's labels are written. The training file settles that, and every later file is read by it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

CONFIG_KEY = "label_style"


@dataclass(frozen=True)
class Style:
    """A field is None until a setting or a file has settled it."""

    # The classes, labels or kinds of spans that are known before the file is read. The model has them anyway.
    names: Sequence[str] | None = None
    # The labels that stand for a row which nobody has labelled.
    unlabelled: Sequence[str] | None = None
    # Whether `1.10` is another label than `1.1`.
    has_codes: bool | None = None
    # What stands between several labels in a cell.
    separator: str | None = None
    # In a column for each label: what is written for a no, and whether a blank is one too.
    no_mark: str | None = None
    blank_is_no: bool | None = None
    decimal_mark: str | None = None
    unit: str | None = None
    # Whether `1.520` could be in the thousands.
    may_be_thousands: bool | None = None
    # Whether equal bare tags in a row are one span.
    runs_join: bool | None = None

    @classmethod
    def of_settings(cls, unlabelled: Sequence[Any] | None, blank_is_no: bool | None = None) -> "Style":
        return cls(unlabelled=None if unlabelled is None else list(map(str, unlabelled)), blank_is_no=blank_is_no)

    def filled(self, **found: Any) -> "Style":
        """What is settled stays."""
        return replace(self, **{name: value for name, value in found.items() if getattr(self, name) is None})

    def config(self) -> dict[str, Any]:
        return {
            CONFIG_KEY: {name: value for name, value in vars(self).items() if value is not None and name != "names"}
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Style":
        # The releases that stored no style read every decimal as a number.
        stored = config.get(CONFIG_KEY, {"has_codes": False})
        return cls(**{field.name: stored.get(field.name) for field in fields(cls)})
