"""An archive under Lightning, on several processes, and through export_model."""

import os
import runpy
import sys
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as distributed
from torch import nn
from torch.utils.data import DataLoader

from lightning_finetune import FineTuneModule, Unfreeze, export_model, load_torchscript
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.archive_modes import set_dropout
from tests.forks import assert_ranks_pass
from tests.torchscript.archives import (
    WAYS,
    Convolutional,
    NewHead,
    Recurrent,
    Shared,
    assert_same_state,
    batches,
    save,
    seeded,
    train,
)


def fit(model, folder, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[Unfreeze({"encoder.body.*": 1})],
        logger=False,
        enable_progress_bar=False,
        default_root_dir=folder,
        **options,
    )
    module = FineTuneModule(model, nn.functional.cross_entropy, optimizer=partial(torch.optim.SGD, lr=0.1))
    loader = DataLoader(batches(), batch_size=None)
    trainer.validate(module, loader, verbose=False)
    torch.manual_seed(1)
    trainer.fit(module, loader, loader)
    return torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["state_dict"]


@pytest.mark.parametrize("way", WAYS)
def test_lightning_unfreezes_trains_and_saves_it_like_the_python_model(way, tmp_path):
    twin = seeded(Convolutional)
    archive = load_torchscript(save(twin, way, tmp_path / "model.pt"))
    saved, expected = (fit(seeded(NewHead, each), tmp_path / type(each).__name__) for each in (archive, twin))
    torch.testing.assert_close(dict(saved), dict(expected), rtol=0, atol=0)


class FirstToken(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, input_ids):
        return self.bert(input_ids, (input_ids != 0).long()).last_hidden_state[:, 0]


@pytest.mark.slow
def test_an_exported_bert_is_fine_tuned_and_exported_three_times(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=8,
        attention_probs_dropout_prob=0.0,  # A trace in eval mode loses this rate.
    )
    twin = model = FirstToken(seeded(lambda: transformers.BertModel(config, add_pooling_layer=False)))
    data = [(torch.tensor([[1, 5, 7, 2], [1, 9, 0, 0]]), torch.tensor([0, 1]))] * 3
    for _ in range(3):
        export_model(model, tmp_path / "model.pt", (torch.tensor([[1, 2, 3], [4, 5, 0]]),))
        model = train(load_torchscript(tmp_path / "model.pt"), data)
        torch.testing.assert_close(dict(model.named_parameters()), dict(train(twin, data).named_parameters()))
    # What C++ and Java load has its dropout back too.
    plain, input_ids = access.load(tmp_path / "model.pt"), data[0][0]
    assert torch.equal(plain(input_ids), plain(input_ids))
    assert not torch.equal(plain.train()(input_ids), plain(input_ids))


@pytest.mark.slow
def test_the_example_learns_what_a_head_alone_cannot(tmp_path, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torchscript_new_head.py"))["main"](tmp_path)
    assert float(capsys.readouterr().out.split()[-1]) > 0.9


def under_new_head(path):
    model = seeded(NewHead, load_torchscript(path))
    set_dropout(model, 0)
    for part in model.modules():
        # Each rank would normalize by its own rows.
        part.train(not hasattr(part, "running_mean"))
    model.train = lambda mode=True: model
    return model


def train_on_one_rank(rank, paths):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    own_rows = [(inputs[rank::2], target[rank::2]) for inputs, target in batches()]
    for path in paths:
        expected = train(under_new_head(path))

        replica = nn.parallel.DistributedDataParallel(under_new_head(path))
        assert_same_state(train(replica, own_rows).module, expected, 1e-5)

        for shard_archive_apart in (False, True):
            sharded = under_new_head(path)
            if shard_archive_apart:
                fully_shard(sharded.encoder, mesh=mesh)
            train(fully_shard(sharded, mesh=mesh), own_rows)
            for parameter, whole in zip(sharded.parameters(), expected.parameters(), strict=True):
                assert parameter.to_local().numel() < whole.numel()
                torch.testing.assert_close(parameter.full_tensor(), whole, rtol=0, atol=1e-5)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp2_give_the_weights_of_one_process(tmp_path):
    paths = [
        save(make(), way, tmp_path / f"{make.__name__}-{way}.pt") for make in (Recurrent, Shared) for way in WAYS[:2]
    ]
    assert_ranks_pass("tests.torchscript.test_archive_training", *paths, logs=tmp_path)


if __name__ == "__main__":
    train_on_one_rank(int(os.environ["LOCAL_RANK"]), sys.argv[1:])
