"""Finding the objects of a loop that nobody hands to us."""

import gc
from typing import TypeVar

Kind = TypeVar("Kind")


def living(*kinds: type[Kind]) -> list[Kind]:
    """Every instance in the process. That takes some hundredths of a second, so ask rarely."""
    family = set[int]().union(*map(_family, kinds))
    return [value for value in gc.get_objects() if id(type(value)) in family]


def _family(kind: type) -> set[int]:
    return {id(kind)}.union(*map(_family, type.__subclasses__(kind)))
