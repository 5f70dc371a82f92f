"""Scenarios that test_distributed.py runs in two processes: `python -m ... STRATEGY FOLDER [SCENARIO ...]`."""

import json
import os
import sys
import time
import traceback
from collections import OrderedDict
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from lightning_finetune import (
    CloneInferenceTensors,
    Export,
    FineTuneModule,
    GradientCollector,
    GradientError,
    Penalty,
    Regularize,
    Unfreeze,
    watch,
)
from tests.training import (
    ADAM,
    FUSED,
    MOMENTUM,
    SIZE,
    Manual,
    Own,
    Through,
    assert_same,
    by_hand,
    examples,
    fit,
    linear,
    loss_of,
    network,
    no_warning,
    with_nan,
)

STRATEGY, FOLDER = sys.argv[1], Path(sys.argv[2])
RANK = int(os.environ["LOCAL_RANK"])


class Sharding:
    policy = MixedPrecisionPolicy()

    def configure_model(self):
        if STRATEGY == "fsdp2":
            model = next(self.children())
            for part in (model.body, model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"], mp_policy=self.policy)


class OwnModule(Sharding, Own):
    pass


class ManualModule(Sharding, Manual):
    pass


class Wrapped(Sharding, FineTuneModule):
    pass


def fit_halves(module, batches, *callbacks, one_file=False, **options):
    """Each process gets half of the rows of each batch."""
    halves = [(features.chunk(2)[RANK], labels.chunk(2)[RANK]) for features, labels in batches]
    sharded = ModelParallelStrategy(2, 1, save_distributed_checkpoint=not one_file)
    strategy = "ddp" if STRATEGY == "ddp" else sharded
    return fit(module, halves, *callbacks, strategy=strategy, devices=2, use_distributed_sampler=False, **options)


def thaw_body(model, epoch):
    model.body.requires_grad_(epoch >= 1)


def unfreezing():
    model = network()
    fit_halves(OwnModule(model), examples(), Unfreeze({"net.body.*": 1}), validate=True)
    assert_same(model, by_hand(network(), examples(), each_epoch=thaw_body))


def unfreezing_shards_that_compute_in_bf16():
    module = OwnModule(network())
    module.policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fit_halves(module, examples(), Unfreeze({"net.body.*": 1}))
    assert_same(module.net, by_hand(network(), examples(), each_epoch=thaw_body), 0.01)


def unfreezing_resumed():
    def build():
        return network(lambda: Through(lambda self, x: x.tanh(), unused=linear()))

    reference = by_hand(build(), examples(), ADAM, epochs=3, each_epoch=thaw_body)
    for one_file in (False, True) if STRATEGY == "fsdp2" else (True,):
        folder = FOLDER / f"one_file_{one_file}"
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        module = Wrapped(build(), cross_entropy, optimizer=ADAM)
        fit_halves(module, examples(), Unfreeze({"body.*": 1}), saver, enable_checkpointing=True, one_file=one_file)
        for epoch in (0, 1):
            module = Wrapped(build(), cross_entropy, optimizer=ADAM)
            path = folder / f"epoch={epoch}.ckpt"
            fit_halves(module, examples(), Unfreeze({"body.*": 1}), max_epochs=3, ckpt_path=path, one_file=one_file)
            assert_same(module.model, reference)


def unfreezing_by_another_callback():
    model = network()
    thaw = LambdaCallback(on_train_epoch_start=lambda trainer, _: thaw_body(model, trainer.current_epoch))
    fit_halves(OwnModule(model), examples(), thaw, GradientCollector())
    assert_same(model, by_hand(network(), examples(), each_epoch=thaw_body))


def nan_on_one_rank():
    model, collector = network(), GradientCollector()
    fit_halves(OwnModule(model), with_nan(examples(), 1), collector)
    assert collector.skipped_steps == 2
    assert_same(model, by_hand(network(), examples()[:1] + examples()[2:]))
    with pytest.raises(GradientError, match=r"batch\[0\] holds NaN. \[rank 1\]"):
        fit_halves(OwnModule(network()), with_nan(examples(), 1), GradientCollector(on_nonfinite="raise"))


def penalty_norm_and_clipping():
    def extra(model):
        return 0.02 * model.body.weight.abs().sum() + 0.1 * model.body.weight.square().sum()

    model, collector = network(), GradientCollector()
    penalty = Regularize({"net.body.weight": Penalty(l1=0.02, l2=0.1)})
    fit_halves(OwnModule(model), examples(), collector, penalty, gradient_clip_val=0.1, accumulate_grad_batches=2)
    reference = by_hand(network(), examples(), extra=extra, clip=0.1, accumulate=2)
    assert_same(model, reference)
    torch.testing.assert_close(Penalty(l1=0.02, l2=0.1)(model.body.weight), extra(reference))

    fit_halves(OwnModule(network()), examples(1), collector, penalty, max_epochs=1)
    gradients = [weight.grad for weight in by_hand(network(), examples(1), extra=extra, epochs=1).parameters()]
    assert collector.last_norm == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=1e-5)


def fused_clipping_in_each_precision():
    reference = by_hand(network(), examples(), FUSED, clip=0.1)
    for precision, tolerance in (("32", 1e-5), ("bf16-mixed", 0.01)):
        model = network()
        fit_halves(
            Wrapped(model, cross_entropy, optimizer=FUSED), examples(), gradient_clip_val=0.1, precision=precision
        )
        assert_same(model, reference, tolerance)


def overflow_on_one_rank():
    for optimizer in (FUSED, MOMENTUM):
        steps = []

        def overflow_once(module, x, steps=steps):
            steps.append(None)
            x = x.tanh()
            if len(steps) == 2 and RANK == 1:
                x.register_hook(lambda gradient: gradient * torch.inf)
            return x

        model, collector = network(lambda: Through(overflow_once)), GradientCollector()
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
        with no_warning():
            module = Wrapped(model, cross_entropy, optimizer=optimizer)
            fit_halves(module, examples(), collector, gradient_clip_val=0.1, plugins=[plugin], max_epochs=1)
        assert (plugin.scaler.get_scale(), collector.skipped_steps) == (32.0, 0)
        assert_same(model, by_hand(network(), examples()[:1] + examples()[2:], optimizer, clip=0.1, epochs=1), 2e-3)


def unused_parts():
    def middle():
        return Through(lambda self, x: (x.tanh(), self.pooler(x))[0], pooler=linear(), never_called=linear())

    def decaying(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.5)

    for kind, accumulate in ((OwnModule, 1), (OwnModule, 2), (ManualModule, 1)):
        model = network(middle)
        with no_warning():
            fit_halves(kind(model, decaying), examples(), GradientCollector(), accumulate_grad_batches=accumulate)
        assert_same(model, by_hand(network(middle), examples(), decaying, accumulate=accumulate))


def part_used_by_one_rank():
    def on_rank_one(self, x):
        return self.expert(x) if RANK else x

    def on_second_half(self, x):
        return torch.cat([x.chunk(2)[0], self.expert(x.chunk(2)[1])])

    model = network(lambda: Through(on_rank_one, expert=linear()))
    with no_warning():
        fit_halves(OwnModule(model), examples(), GradientCollector())
    assert_same(model, by_hand(network(lambda: Through(on_second_half, expert=linear())), examples()))


def cut_off_part():
    def middle():
        return Through(lambda self, x: x + (self.part(x).detach() if RANK or STRATEGY == "fsdp2" else x), part=linear())

    with pytest.raises(GradientError, match=r"(?s)'net.middle.part.weight' and 1 more.*detach"):
        fit_halves(OwnModule(network(middle)), examples(), GradientCollector())


def inference_tensors():
    with torch.inference_mode():
        model, batches = network(), examples()
    fit_halves(OwnModule(model), batches, CloneInferenceTensors())
    assert_same(model, by_hand(network(), examples()))


def drifting_replicas():
    def add_own_noise(trainer, module, *args):
        module.net.head.bias.data += 0.01 * RANK

    noise = LambdaCallback(on_train_batch_end=add_own_noise)
    with pytest.raises(GradientError, match=r"copies of 'net.head.bias' have drifted apart"):
        fit_halves(OwnModule(network()), examples(), GradientCollector(), noise)


def own_loss_weighs_each_label_alike():
    class Counting(torch.nn.Sequential):
        def forward(self, x, labels=None, num_items_in_batch=None):
            logits = super().forward(x)
            return logits if labels is None else cross_entropy(logits, labels, reduction="sum") / num_items_in_batch

    class ByName(Wrapped):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return {"x": batch[0], "labels": batch[1]}

    batches = examples()
    for index, (_, labels) in enumerate(batches):
        labels[:index] = -100
    model = Counting(OrderedDict(network().named_children()))
    with no_warning():
        fit_halves(ByName(model, optimizer=MOMENTUM), batches, accumulate_grad_batches=2)
    joined = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in (batches[:2], batches[2:])]
    assert_same(model, by_hand(network(), joined))


def watch_in_a_plain_loop():
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", rank=RANK, world_size=2)

    def train(watching, *, middle=torch.nn.Tanh, averages=True):
        model = network(middle)
        optimizer = MOMENTUM(model.parameters())
        with watching(model):
            wrapper = DistributedDataParallel(model, find_unused_parameters=middle is not torch.nn.Tanh)
            for index, (features, labels) in enumerate(examples(8)):
                with nullcontext() if index % 2 and averages else wrapper.no_sync():
                    loss_of(wrapper, (features.chunk(2)[RANK], labels.chunk(2)[RANK])).backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return model

    with no_warning():
        assert_same(train(watch), train(nullcontext), 0)
    with pytest.raises(GradientError, match=r"(?s)no_sync.*drifted-replicas"):
        train(watch, averages=False)
    with pytest.raises(GradientError, match=r"(?s)'body.weight' and 1 more.*detach"):
        train(watch, middle=lambda: Through(lambda self, x: x.detach()))


def no_barrier_in_a_step():
    with mock.patch.object(torch.distributed, "barrier", wraps=torch.distributed.barrier) as barrier:
        counts = []
        count = LambdaCallback(on_train_batch_start=lambda *_: counts.append(barrier.call_count))
        fit_halves(Wrapped(network(), cross_entropy), examples(), count, max_epochs=1)
    assert len(counts) == 4 and len(set(counts)) == 1


def flatten_as_on_cuda(rnn):
    """cuDNN's version points each weight at a copy of it. It passes over shards, which have no address."""
    with torch.no_grad():
        for weight in rnn.parameters():
            if weight.data_ptr():
                weight.set_(weight.clone())


def an_rnn_that_moves_its_weights():
    def recur(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x[None])[0][0]

    def build():
        return network(lambda: Through(recur, rnn=torch.nn.GRU(SIZE, SIZE)))

    model, reference = build(), by_hand(build(), examples())
    with mock.patch.object(torch.nn.RNNBase, "flatten_parameters", flatten_as_on_cuda):
        fit_halves(OwnModule(model), examples(), GradientCollector())
    assert_same(model, reference)


def an_export_that_outlasts_the_timeout():
    class Slow(Export):
        def on_train_batch_end(self, *_):
            """No trial."""

        def on_fit_end(self, trainer, pl_module):
            torch.distributed.barrier()
            torch.distributed.group.WORLD.set_timeout(timedelta(seconds=2))
            try:
                super().on_fit_end(trainer, pl_module)
            finally:
                torch.distributed.group.WORLD.set_timeout(torch.distributed.default_pg_timeout)

    export = Slow(FOLDER / "model.pt", examples()[0][:1])
    with mock.patch("lightning_finetune.callbacks.export.export_checked", lambda *_: time.sleep(2.5) or "the report"):
        fit_halves(Wrapped(network(), cross_entropy), examples(1), export, max_epochs=1)
    assert export.report == "the report"


def crash_on_one_rank():
    """Ends the process on purpose."""

    def middle():
        return Through(lambda self, x: x * self.rows[0] if RANK else x)

    model = network(middle)
    model.middle.rows = list(model.head.weight)
    fit_halves(OwnModule(model), examples(), GradientCollector())


if __name__ == "__main__":
    if sys.argv[3:] == ["crash_on_one_rank"]:
        crash_on_one_rank()
    failures = {}
    for name in sys.argv[3:]:
        try:
            globals()[name]()
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        (FOLDER / f"rank{RANK}.json").write_text(json.dumps(failures))
