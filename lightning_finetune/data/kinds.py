"""The kinds of input. Each has a folder here, whose DataModule a config names. Nothing in this list needs torch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_finetune.data.encoder import Encoder
from lightning_finetune.data.image.encoder import ImageEncoder
from lightning_finetune.data.image.files import read_images_to_score
from lightning_finetune.data.image.tables import holds_pictures
from lightning_finetune.data.labelled_rows import FileToScore, LabelledRows
from lightning_finetune.data.table.encoder import FEATURES_FILE, TableEncoder
from lightning_finetune.data.table.files import read_table_to_score
from lightning_finetune.data.text.encoder import PairEncoder, TextEncoder
from lightning_finetune.data.text.files import read_texts_to_score
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.labels import LabelStyle


class Kind(NamedTuple):
    name: str
    encoders: tuple[type[Encoder], ...]
    # What they may write into a model folder, beside config.json.
    files: tuple[str, ...]
    # Reads a labelled file by what training settled: the encoder, the task, config.json and the style of the labels.
    read_to_score: Callable[[FileToScore, Any, type[Task], Mapping[str, Any], LabelStyle], LabelledRows]
    # Whether a file or a folder is plainly of this kind.
    is_in: Callable[[Path], bool] = lambda path: False


KINDS = (
    Kind(
        "text", (TextEncoder, PairEncoder, WordsEncoder), ("tokenizer.json", "serving.properties"), read_texts_to_score
    ),
    Kind("table", (TableEncoder,), (FEATURES_FILE,), read_table_to_score),
    Kind("image", (ImageEncoder,), (), read_images_to_score, holds_pictures),
)
# By the value of "inputs" in config.json.
KIND_AND_ENCODER = {encoder.name: (kind, encoder) for kind in KINDS for encoder in kind.encoders}


def kind_of(path: Path) -> Kind:
    """Texts, unless it shows another kind."""
    return next((kind for kind in KINDS if kind.is_in(path)), KINDS[0])
