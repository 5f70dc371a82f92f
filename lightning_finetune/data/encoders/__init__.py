"""What goes into a model, for training and prediction alike. Nothing here needs torch."""

from lightning_finetune.data.encoders.base import Encoded, Encoder
from lightning_finetune.data.encoders.table import TableEncoder
from lightning_finetune.data.encoders.text import PairEncoder, TextEncoder
from lightning_finetune.data.encoders.words import WordsEncoder

ENCODERS: dict[str, type[Encoder]] = {
    kind.name: kind for kind in (TextEncoder, PairEncoder, WordsEncoder, TableEncoder)
}

__all__ = ["ENCODERS", "Encoded", "Encoder", "PairEncoder", "TableEncoder", "TextEncoder", "WordsEncoder"]
