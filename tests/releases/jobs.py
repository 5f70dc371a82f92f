"""The jobs whose files each release leaves in a folder here. Paths are relative to that folder."""

import os
import signal

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from lightning_finetune import FineTuneModule, Penalty, Regularize, Unfreeze

# Within the second epoch, so that the rest of a run needs the order of its rows and the best weights so far.
STOP_AT_STEP = 6

_COMMON = [
    "trainer.accelerator=cpu",
    "precision=32",
    "trainer.max_epochs=3",
    "optimizer.lr=1e-2",
    "logger=none",
    "+callbacks.stop._target_=tests.releases.jobs.Stop",
]
_TEXTS = [*_COMMON, "data.path=reviews.csv", "data.batch_size=20"]
# A later release may draw an encoder's dropout masks in another way.
_ENCODER = [*_TEXTS, "model.dropout=0"]
_BERT = ["+experiment=bert_reviews", *_COMMON, "data.batch_size=20", "model.dropout=0", "model.name=bert"]
JOBS = {
    "text": [
        "+experiment=bert_reviews",
        *_ENCODER,
        "model.name=bert",
        "+unfreeze.words.pattern=encoder.embeddings.*",
        "+unfreeze.words.epoch=1",
    ],
    "lora": ["+experiment=bert_reviews_lora", *_ENCODER, "model.name=bert", "model.lora_rank=1"],
    "archive": ["+experiment=torchscript_reviews", *_ENCODER, "model.name=text/finished/model"],
    "lstm": ["+experiment=lstm_reviews", *_TEXTS, "model.embedding_size=4", "model.hidden_size=4"],
    "table": [
        "+experiment=deepfm_criteo",
        *_COMMON,
        "data.path=orders.csv",
        "data.label_column=returned",
        "data.sparse_columns=[customer]",
        "data.dense_columns=[price]",
        "data.batch_size=20",
        "model.embedding_size=4",
        "model.hidden_sizes=[4]",
    ],
    "native": [*_BERT, "data.path=reviews.csv", "export.formats=[torchscript,onnx_int8,huggingface]"],
    "pairs": [*_BERT, "data.path=pairs.csv"],
    "label_lists": [*_BERT, "data.path=label_lists.csv"],
    "prices": [*_BERT, "data.path=prices.csv", "export.formats=[onnx]"],
    "tags": [*_BERT, "data.path=tags.conll", "data.max_length=24", "export.formats=[torchscript,huggingface]"],
}
ROWS_OF_MODEL_FOLDER = {
    "text": "reviews.csv",
    "table": "orders.csv",
    "native": "reviews.csv",
    "pairs": "pairs.csv",
    "label_lists": "label_lists.csv",
    "prices": "prices.csv",
    "tags": "tags.conll",
}


def answers_file(job, format_name):
    """`answers.csv` is from the first format of a folder."""
    return f"{job}/answers.{format_name}.csv" if format_name else f"{job}/answers.csv"


class Stop(Callback):
    """Reads the environment, so that the stopped and the resumed run have the same config."""

    def on_train_batch_start(self, trainer, *_):
        if os.environ.get("STOP") and trainer.global_step == STOP_AT_STEP:
            os.kill(os.getpid(), signal.SIGTERM)


def fit_with_the_callbacks(epochs, checkpoint=None):
    """A user's own Trainer."""
    torch.manual_seed(0)
    module = FineTuneModule(
        nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)),
        nn.CrossEntropyLoss(),
        learning_rates={"0.*": 1e-2, "2.*": 1e-1},
    )
    batches = [(torch.randn(5, 3), torch.randint(2, (5,))) for _ in range(3)]
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[Unfreeze({"0.*": 2}), Regularize({"2.weight": Penalty(l2=0.1)})],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(module, loader, ckpt_path=checkpoint, weights_only=True)
    return trainer
