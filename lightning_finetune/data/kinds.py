"""What goes into a model, for training and prediction alike. Nothing here needs torch."""

from lightning_finetune.data.encoder import Encoder
from lightning_finetune.data.table.encoder import TableEncoder
from lightning_finetune.data.text.encoder import PairEncoder, TextEncoder
from lightning_finetune.data.text.words import WordsEncoder

ENCODERS: dict[str, type[Encoder]] = {
    kind.name: kind for kind in (TextEncoder, PairEncoder, WordsEncoder, TableEncoder)
}
