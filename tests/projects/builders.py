"""Small models of public packages, each fitted through its own package's interface.

`PROJECTS[name].fit(callbacks)` returns the trained LightningModule. With the same callbacks it gives the same weights.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
PAST, HORIZON = 12, 4


@dataclass(frozen=True)
class Project:
    build_and_fit: Callable
    part: str
    """A part that the loss needs, in which a test can plant a fault."""

    def fit(self, callbacks=()):
        for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric", "darts"):
            logging.getLogger(name).setLevel(logging.ERROR)
        torch.manual_seed(0)
        return self.build_and_fit(list(callbacks))


def waves(count=3, length=72, seed=0):
    """A table of noisy sine waves, with a row for each series and time."""
    noise = np.random.default_rng(seed).normal(0, 0.1, (count, length))
    values = 3 + np.sin(np.arange(length) / 3 + np.arange(count)[:, None]) + noise
    series, times = np.indices(values.shape)
    return pd.DataFrame({"unique_id": series.ravel().astype(str), "ds": times.ravel(), "y": values.ravel()})


def from_darts(name, callbacks, **settings):
    import darts.models

    series, held_out = (
        [darts.TimeSeries.from_values(rows.y.to_numpy(np.float32)) for _, rows in table.groupby("unique_id")]
        for table in (waves(), waves(seed=1))
    )
    lengths = {"input_chunk_length": PAST, "output_chunk_length": HORIZON}
    if name == "RNNModel":
        lengths = {"input_chunk_length": PAST, "training_length": PAST + HORIZON}
    options = {**QUIET, "callbacks": callbacks, "limit_train_batches": 7, "limit_val_batches": 2}
    model = getattr(darts.models, name)(
        **lengths, **settings, n_epochs=2, batch_size=16, random_state=0, pl_trainer_kwargs=options
    )
    return model.fit(series, val_series=held_out).model


def from_neuralforecast(name, callbacks, **settings):
    import neuralforecast.models

    if name == "DeepAR":  # its default loss is one object for all models, and keeps the graph of a fit that failed
        settings["loss"] = neuralforecast.losses.pytorch.DistributionLoss("StudentT", level=[80, 90])
    model = getattr(neuralforecast.models, name)(
        **{"h": HORIZON, "input_size": PAST, "windows_batch_size": 16, "max_steps": 14, "val_check_steps": 7}
        | settings,
        **QUIET,
        callbacks=callbacks,
    )
    forecaster = neuralforecast.NeuralForecast([model], freq=1)
    forecaster.models = [model]  # it would fit a copy, with copies of the callbacks
    forecaster.fit(waves(), val_size=HORIZON)
    return forecaster.models[0]


def from_pytorch_forecasting(name, callbacks, *, with_covariates=True, **settings):
    import pytorch_forecasting
    from lightning.pytorch import Trainer

    covariates = {"static_categoricals": ["unique_id"], "time_varying_known_reals": ["ds"]} if with_covariates else {}
    windows = pytorch_forecasting.TimeSeriesDataSet(
        waves(),
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=PAST,
        max_prediction_length=HORIZON,
        time_varying_unknown_reals=["y"],
        **covariates,
    )
    model = getattr(pytorch_forecasting, name).from_dataset(windows, **settings)
    trainer = Trainer(max_epochs=2, limit_train_batches=7, limit_val_batches=2, callbacks=callbacks, **QUIET)
    held_out = pytorch_forecasting.TimeSeriesDataSet.from_dataset(windows, waves(seed=1))
    trainer.fit(model, windows.to_dataloader(batch_size=16), held_out.to_dataloader(train=False, batch_size=16))
    return model


def from_lightly(name, callbacks):
    from pytorch_lightning import Trainer

    from tests.projects import self_supervised

    model = getattr(self_supervised, name)()
    views = torch.randn(7 * 8, 1, 3, 8, 8) + 0.3 * torch.randn(7 * 8, 2, 3, 8, 8)
    loader = torch.utils.data.DataLoader([tuple(pair) for pair in views], batch_size=8)
    Trainer(max_epochs=2, callbacks=callbacks, **QUIET).fit(model, loader)
    return model


def _table(package, builder, **models):
    return {
        f"{package}-{name}": Project(partial(builder, name, **settings), part)
        for name, (part, settings) in models.items()
    }


PROJECTS = {
    **_table(
        "darts",
        from_darts,
        NBEATSModel=("stacks.0.blocks.0.fc_stack.0", {"num_stacks": 2, "num_layers": 2, "layer_widths": 16}),
        RNNModel=("rnn", {"model": "LSTM", "hidden_dim": 8, "n_rnn_layers": 2, "dropout": 0.1}),
        TCNModel=("res_blocks.0", {"weight_norm": True}),
        TFTModel=("lstm_encoder", {"hidden_size": 8, "add_relative_index": True}),
        TiDEModel=("encoders", {"hidden_size": 16, "use_reversible_instance_norm": True}),
    ),
    **_table(
        "neuralforecast",
        from_neuralforecast,
        NHITS=("blocks.0.layers.0", {"mlp_units": 3 * [[16, 16]]}),
        LSTM=("hist_encoder", {"encoder_hidden_size": 8, "decoder_hidden_size": 8}),
        PatchTST=("model.backbone.W_P", {"hidden_size": 8, "n_heads": 2, "linear_hidden_size": 16, "patch_len": 4}),
        DeepAR=("hist_encoder", {"lstm_hidden_size": 8, "trajectory_samples": 4}),
    ),
    **_table(
        "pytorch_forecasting",
        from_pytorch_forecasting,
        TemporalFusionTransformer=("lstm_encoder", {"hidden_size": 8, "attention_head_size": 2}),
        DeepAR=("rnn", {"hidden_size": 8}),
        NBeats=("net_blocks.0.fc", {"with_covariates": False, "widths": [8, 16]}),
        NHiTS=("model.blocks.0.layers", {"hidden_size": 16}),
    ),
    **_table(
        "lightly",
        from_lightly,
        SimCLR=("backbone", {}),
        SimSiam=("backbone", {}),
        MoCo=("backbone", {}),
        BYOL=("backbone", {}),
        DINO=("backbone", {}),
        SwaV=("backbone", {}),
    ),
}
