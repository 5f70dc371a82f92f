"""What the folders above a picture say: its class, and its split."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.wording import listing

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LAYOUT = "Put the pictures of each class into a folder of its name, or name a table of their paths and labels."


class Folder(NamedTuple):
    """`names` are the paths of its pictures, from `path` on."""

    path: Path
    names: list[str]

    def children(self) -> dict[str, "Folder"]:
        within = defaultdict(list)
        for name in self.names:
            child, _, rest = name.partition("/")
            if rest:
                within[child].append(rest)
        return {child: Folder(self.path / child, names) for child, names in within.items()}

    def has_classes(self) -> bool:
        """Whether most of its pictures lie in folders."""
        return 2 * sum("/" in name for name in self.names) > len(self.names)

    def unwrapped(self) -> "Folder":
        """A zip file usually holds one folder with all the rest."""
        children = list(self.children().values())
        return children[0].unwrapped() if len(children) == 1 and children[0].has_classes() else self


def split_folders(whole: Folder) -> dict[str, Folder]:
    """The folder of classes for each split. With no folders for splits, all are under "train"."""
    if not whole.names:
        raise DataError(f"{whole.path} holds no pictures.\n{_LAYOUT}")
    root = whole.unwrapped()
    children = root.children()
    named = {name: split for name in children if (split := _split_of(name))}
    # Beside `car` and `bus`, a folder `train` that holds pictures is a class.
    has_training = any(split == "train" and children[name].has_classes() for name, split in named.items())
    if not (has_training or 0 < len(named) == len(children)):
        if not root.has_classes():
            raise DataError(f"The pictures of {root.path} lie in no folders, so they have no labels.\n{_LAYOUT}")
        return {"train": root}
    labelled = {name: split for name, split in named.items() if children[name].has_classes()}
    if not labelled:
        raise DataError(f"The folders {listing(list(named))} of {root.path} hold no folders of classes.\n{_LAYOUT}")
    if len(set(labelled.values())) < len(labelled):
        raise DataError(
            f"{root.path} has several folders for one split: {listing(list(labelled))}.\n"
            "Name each that is meant, with data.path, data.validation_path and data.test_path."
        )
    if others := [name for name in children if name not in labelled]:
        warnings.warn(
            f"Of {root.path}, only {listing(list(labelled))} are read. {listing(others)} is no split with a folder "
            "for each class.",
            FineTuneWarning,
            stacklevel=2,
        )
    return {split: children[name].unwrapped() for name, split in labelled.items()}


def _split_of(name: str) -> str | None:
    splits = {_SPLIT_OF_WORD.get(word) for word in re.split("[^a-z]+|set|data|image|img", name.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None
