"""Two real processes on gloo: an unpadded model under DDP and FSDP2 gets the stock model's one-process gradients."""

import datetime
import os
import warnings

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

from lightning_finetune import FineTuneWarning
from lightning_finetune.unpadding import is_unpadded, linear, unpad
from tests.forks import assert_ranks_pass
from tests.unpadding.tiny import MASKS, batch_of, tiny_model, tokens_computed


def shard(model):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for part in (*model.bert.encoder.layer, model.bert, model):
        fully_shard(part, mesh=mesh)
    return model


def compare_on_rank(rank):
    warnings.simplefilter("error", FineTuneWarning)
    linear._FEWEST_MULTIPLICATIONS = 1  # Where the processor suits oneDNN, these tiny layers use it too.
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", rank=rank, world_size=2, timeout=timeout)
    whole = batch_of(MASKS["right"] + MASKS["left"])
    part = {name: each.chunk(2)[rank] for name, each in whole.items()}
    stock = tiny_model()
    stock(**whole).logits.sin().mean().backward()

    # Unpadded after sharding, a model checks itself inside its first call, as every model does on a GPU.
    for wrapped in (
        torch.nn.parallel.DistributedDataParallel(unpad(tiny_model())),
        shard(unpad(tiny_model())),
        unpad(shard(tiny_model())),
    ):
        assert is_unpadded(wrapped)
        for _ in range(2):
            wrapped.zero_grad()
            wrapped(**part).logits.sin().mean().backward()
            for ours, theirs in zip(wrapped.parameters(), stock.parameters(), strict=True):
                gradient = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
                torch.testing.assert_close(gradient, theirs.grad, atol=1e-4, rtol=1e-4)
        with torch.no_grad():
            assert tokens_computed(wrapped, part) < part["input_ids"].numel()
    distributed.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp2(tmp_path):
    assert_ranks_pass("tests.unpadding.test_distributed", logs=tmp_path)


if __name__ == "__main__":
    compare_on_rank(int(os.environ["LOCAL_RANK"]))
