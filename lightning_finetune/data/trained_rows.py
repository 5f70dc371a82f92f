"""The hashes of the rows that a model and its ancestors trained on, by which those rows stay out of its scores."""

import hashlib
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import COPY_AGAIN
from lightning_finetune.own_files import TRAINED_ROWS_FILE, atomic_path

_FORMAT_VERSION = 1


def row_hash(content: bytes) -> int:
    """A uint64 for what a row holds. Models store these, so it must never change."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


@dataclass(frozen=True)
class TrainedRows:
    # Sorted, so that they tell neither the order of the rows nor their labels.
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint64))
    # False where the model, or one that it started from, also trained on rows that are not known.
    is_complete: bool = True
    # The share of new rows that equal one of these by chance, as in a table of few values.
    chance: float = 0.0
    # How many rows of their training files the runs have held out. In a file that has grown, those are not new.
    held_out: int = 0

    @classmethod
    def of(cls, hashes: np.ndarray, *, repeat_by_chance: bool) -> "TrainedRows":
        distinct, counts = np.unique(hashes, return_counts=True)
        return cls(distinct, chance=float(counts[counts > 1].sum() / len(hashes)) if repeat_by_chance else 0.0)

    def joined(self, later: "TrainedRows") -> "TrainedRows":
        is_complete = self.is_complete and later.is_complete
        return replace(later, hashes=np.union1d(self.hashes, later.hashes), is_complete=is_complete)

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        return np.isin(hashes, self.hashes)

    def found_beyond_chance(self, hashes: np.ndarray) -> np.ndarray:
        """For each row whether it is one of these, and False for all if chance explains as many."""
        found = self.holds(hashes)
        variance = self.chance * (1 - self.chance) * (1 / len(hashes) + 1 / max(len(self.hashes), 1))
        return found & (found.mean() > self.chance + 4 * variance**0.5)

    def save(self, folder: Path) -> None:
        with atomic_path(folder / TRAINED_ROWS_FILE) as scratch:
            np.savez(
                scratch,
                format_version=_FORMAT_VERSION,
                is_complete=self.is_complete,
                chance=self.chance,
                held_out=self.held_out,
                hashes=self.hashes,
            )

    @classmethod
    def of_model_folder(cls, folder: Path) -> "TrainedRows":
        """The file of a table's model lies in its run's folder."""
        folder = folder.resolve()
        places = [folder, folder.parent] if folder.name == "model" else [folder]
        path = next((path for place in places if (path := place / TRAINED_ROWS_FILE).is_file()), None)
        if path is None:
            return UNKNOWN_ROWS
        try:
            with np.load(path, allow_pickle=False) as stored:
                if stored["format_version"] > _FORMAT_VERSION:
                    raise ConfigError(f"{path} was written by a newer lightning-finetune. Upgrade the package.")
                held_out = int(stored.get("held_out", 0))
                return cls(stored["hashes"], bool(stored["is_complete"]), float(stored["chance"]), held_out)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ConfigError(f"{path} is damaged.\n{COPY_AGAIN}") from error


NO_ROWS = TrainedRows()
UNKNOWN_ROWS = TrainedRows(is_complete=False)
