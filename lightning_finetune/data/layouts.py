"""What training settled about its file's columns, and where those columns are in any other file."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.reading.columns import find_columns, has_columns, profile
from lightning_finetune.reading.rows import Table
from lightning_finetune.wording import listing

_CONFIG_KEY = "training_columns"


@dataclass(frozen=True)
class Layout:
    """The columns of a training file, and the places of the model's inputs and of the labels among them.

    A name that only counts, as the `1` of a file with no header does, means nothing in another file, and is empty.
    """

    names: list[str]
    kinds: list[str]
    inputs: list[int]
    labels: list[int]

    @classmethod
    def of(cls, table: Table, inputs: Sequence[int], labels: Sequence[int]) -> "Layout":
        # pandas counts from 0, and may put its index first.
        names = ["" if name in map(str, range(at - 1, at + 2)) else name for at, name in enumerate(table.columns)]
        return cls(names, kinds_of_columns(table), list(inputs), list(labels))

    @classmethod
    def by_names(cls, inputs: Sequence[str], labels: Sequence[str] = ()) -> "Layout":
        """Where no more is known, as in the model folders of earlier releases."""
        names = ["" if name.isdecimal() else name for name in (*inputs, *labels)]
        return cls(names, [], list(range(len(inputs))), list(range(len(inputs), len(names))))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Layout | None":
        try:
            return cls(**config[_CONFIG_KEY]) if _CONFIG_KEY in config else None
        except TypeError as error:
            raise ConfigError(f"{_CONFIG_KEY} in config.json is damaged. Copy the model folder again.") from error

    def config(self) -> dict[str, Any]:
        return {_CONFIG_KEY: asdict(self)}

    def names_at(self, places: Sequence[int]) -> list[str]:
        return [self.names[at] for at in places]

    def with_header(self, table: Table) -> Table:
        """A first row with the names of the inputs is the header, however unusual they are."""
        return table.headed_by(self.names_at(self.inputs))

    def settled(self, table: Table, places: Sequence[int]) -> list[int]:
        """Where these columns are: by their names, or in a file with no header that is laid out alike. Else none."""
        if table.has_header:
            names = self.names_at(places)
            return find_columns(table, names, "") if has_columns(table, names) else []
        kinds = kinds_of_columns(table)
        return list(places) if kinds == self.kinds else self.by_order_of_texts(kinds, places)

    def require_used(self, table: Table, found: Sequence[int], places: Sequence[int], key: str) -> None:
        """A column that training had, and passed over, does not stand in for those at `places`."""
        others = {name.casefold() for at, name in enumerate(self.names) if at not in places}
        if any(table.columns[at].casefold() in others for at in found):
            raise self.unsettled(table, places, key)

    def numbered(self, table: Table, places: Sequence[int]) -> list[int]:
        """Where the columns are that training was given by their positions. The file may lack the labels."""
        names = self.names_at(places)
        if table.has_header and all(names) and any(has_columns(table, [name]) for name in self.names):
            return find_columns(table, names, "the model's column")
        # The index of pandas shifts the other columns, unless the training file had it too.
        has_index = table.has_header and profile(table, ())[0].is_index
        shift = int(has_index and (self.kinds[0] != "index" or kinds_of_columns(table)[1:2] == ["index"]))
        trained = range(len(self.names))
        for order in (list(trained), [at for at in trained if at not in self.labels]):
            if len(order) == len(table.columns) - shift and set(places) <= set(order):
                return [order.index(at) + shift for at in places]
        raise self.unsettled(table, places, None)

    def by_order_of_texts(self, kinds: list[str], places: Sequence[int]) -> list[int]:
        trained, texts = ([at for at, kind in enumerate(each) if kind == "text"] for each in (self.kinds, kinds))
        if len(trained) != len(texts) or not set(places) <= set(trained):
            return []
        return [texts[trained.index(at)] for at in places]

    def unsettled(self, table: Table, places: Sequence[int], key: str | None) -> DataError:
        names = self.names_at(places)
        trained = listing(names) if all(names) else f"column {', '.join(str(at + 1) for at in places)}"
        known = all(names) or self.kinds
        option = f", or name each of them, in that order, with {key}" if key else ", in the same order"
        return DataError(
            f"Training read {trained if known else 'columns with no names'} of its file, and nothing says where that "
            f"is in {table.path}, which has {listing(table.columns)}.\nGive it the training file's columns{option}."
        )


def kinds_of_columns(table: Table) -> list[str]:
    return [column.kind for column in profile(table, ())]
