"""The DataModule of pictures."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_finetune.data.baselines import Baseline, Rows, linear_baseline
from lightning_finetune.data.batches import EvaluationLoader, Share, TrainingLoader
from lightning_finetune.data.holding_out import SPLITS
from lightning_finetune.data.image.copies import copy_keys
from lightning_finetune.data.image.decoding import pillow
from lightning_finetune.data.image.encoder import PATH_COLUMN, ImageEncoder, PictureRows
from lightning_finetune.data.image.files import ImageFile, ImageReader, folders_at, held_out, shown
from lightning_finetune.data.image.folders import Folder
from lightning_finetune.data.image.framing import Framing
from lightning_finetune.data.image.loading import EvaluationPictures, TrainingPictures, decoded_ahead
from lightning_finetune.data.labelled_rows import by_part, read_and_settle, split_of
from lightning_finetune.data.task import FileData, Source, Target
from lightning_finetune.errors import ConfigError
from lightning_finetune.reading.columns import as_list
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.labels import LabelStyle


@dataclass
class _RowsOfARun(PictureRows):
    """Test rows stay as raw as the exported file gets them. The others are framed, so that they make batches."""

    is_raw: np.ndarray
    framing: Framing | None = None

    def frame(self) -> Framing:
        if self.framing is None:
            raise ConfigError("A model of pictures starts with a Preprocess. Its maker must call data.frame_for(it).")
        return self.framing

    def pixels(self, row: int) -> np.ndarray:
        return super().pixels(row) if self.is_raw[row] else self.frame().framed(self.pictures[row].source)

    def size(self, row: int) -> tuple[int, int]:
        return super().size(row) if self.is_raw[row] else self.frame().resize


class ImageData(FileData):
    """Labelled pictures. The model gets uint8 pixels as [batch, height, width, 3], as its exported file does."""

    rows_are_hard_to_guess = True
    rows_are_costly = True
    can_cross_validate = True

    def __init__(self, *, image_column: str | int | None = None, augment: Sequence[str] = (), **options: Any) -> None:
        super().__init__(**options)
        if not self._paths:
            raise ConfigError("This experiment needs your pictures: data.path=FOLDER, with a folder for each class.")
        if self._task_class and self._task_class.unit != ImageEncoder.unit:
            raise ConfigError(f"data.task={self._task_class.name} is for texts. Use +experiment=bert_reviews.")
        pillow()
        self._reader = ImageReader(image_column, self._label_column, self._encoding, self._max_rows)
        self._augment = tuple(augment)

    def frame_for(self, preprocess: Any) -> None:
        """Have the workers resize to the size that this `Preprocess` would."""
        self._rows.framing = preprocess.framing()

    def read(self) -> dict[str, Source]:
        settled = read_and_settle(partial(self._read_each, self._places()), self._task_class, self._style)
        self.row_encoder = ImageEncoder(settled.files["train"].layout)
        self._pictures = [picture for file in settled.files.values() for picture in file.pictures]
        self._hashes = np.concatenate([file.hashes() for file in settled.files.values()])
        looks = np.frombuffer(b"".join(picture.look for picture in self._pictures), dtype=np.uint8)
        self._looks = looks.reshape(len(self._pictures), -1)
        sources = self._sources_of(settled)
        keys = np.split(
            copy_keys(self._hashes, self._looks), np.cumsum([len(each.labels) for each in sources.values()])
        )
        return {split: replace(source, keys=own) for (split, source), own in zip(sources.items(), keys, strict=False)}

    def _places(self) -> dict[str, Folder | Path]:
        """A path that is named for a split takes the place of that split's folder within data.path."""
        places: dict[str, list[Folder | Path]] = {split: [] for split in SPLITS}
        for part, path in self._paths.items():
            split, folders = split_of(part), folders_at(Path(path))
            places[split].append(Path(path) if folders is None else held_out(folders, split))
            for other, folder in folders.items() if folders and split == "train" else ():
                if other not in self._paths:
                    places[other].append(folder)
        return by_part(places)

    def _read_each(
        self, places: dict[str, Folder | Path], task: type[Task] | None, style: LabelStyle
    ) -> dict[str, ImageFile]:
        files: dict[str, ImageFile] = {}
        for part, place in places.items():
            first = files.get("train")
            adds_to = first if split_of(part) == "train" else None
            if isinstance(place, Folder):
                files[part] = self._reader.read_folder(place, first.task if first else task, style, adds_to)
            elif first:
                files[part] = self._reader.read_table(place, first.task, style, first.layout, adds_to=adds_to)
            else:
                times = as_list(self._time_column) if self._times_wanted(by_default=False) else None
                files[part] = self._reader.read_table(place, task, style, time_column=times)
        return files

    def encode(self) -> None:
        is_raw = np.isin(np.arange(len(self._pictures)), self.splits["test"])
        self.row_layout = self._rows = _RowsOfARun(self._pictures, is_raw)

    def inputs(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, self._rows.inputs(rows)))

    def inputs_of_each(self, groups: Sequence[np.ndarray]) -> Iterator[tuple[torch.Tensor, ...]]:
        return ((torch.from_numpy(pixels),) for pixels in decoded_ahead(groups, self._rows.pixels))

    def fingerprint(self) -> str:
        """Of the files' bytes, so that nothing is decoded for it."""
        digest = hashlib.sha256(repr((self.labels, self._rows.framing)).encode())
        for rows in (self.splits["train"], self.splits["validation"]):
            digest.update(self._hashes[rows].tobytes() + self.row_targets[rows].tobytes())
        return digest.hexdigest()

    def train_dataloader(self) -> TrainingLoader:
        loader = super().train_dataloader()
        if self.cached_vectors:
            return loader
        return TrainingPictures(**vars(loader), pixels=self.training_pixels, join=self._joined)

    def _evaluation_loader(self, rows: np.ndarray) -> EvaluationLoader:
        loader = super()._evaluation_loader(rows)
        if self._rows.is_raw[rows].any():
            loader.batch_size = loader.trainer.world_size  # They differ in size, so each process gets one at a time.
        return EvaluationPictures(**vars(loader), pixels=self._rows.pixels, join=self._joined)

    def training_pixels(self, epoch: int, row: int) -> np.ndarray:
        """They depend on nothing else but the seed: not on the batch, the device, or where the run was stopped."""
        random = np.random.default_rng([self._seed, epoch, row, 1])
        return self._rows.frame().augmented(self._pictures[row].source, self._augment, random)

    def _joined(self, share: Share, pixels: np.ndarray) -> tuple[Any, ...]:
        targets = self._loss_targets(share.rows, ())
        return torch.from_numpy(pixels), Target(*map(torch.tensor, (targets, share.weights, share.rows)))

    def linear_baseline_maker(self) -> tuple[str, Callable[[Rows], Baseline]] | None:
        if not self.learning_task.has_linear_models():
            return None
        return "pixels", lambda rows: linear_baseline(rows, self._scaled_looks, [{"C": 0.1}, {"C": 1}])

    def _scaled_looks(self, rows: np.ndarray) -> np.ndarray:
        return self._looks[rows].astype(np.float32) / 255 - 0.5

    def describe(self, row: int) -> str:
        return shown(self._pictures[row])

    def row_cells(self, row: int) -> dict[str, str]:
        return {PATH_COLUMN: self._pictures[row].source}

    def raw_row(self, row: int) -> Any:
        return self._pictures[row].source if self._rows.is_raw[row] else self._rows.pixels(row)

    def facts(self) -> dict[str, Any]:
        framing = self._rows.framing
        return {"image_size": list(framing.crop)} if framing else {}
