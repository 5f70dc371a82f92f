import copy
import warnings
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence
from torchmetrics.classification import MulticlassAccuracy

from lightning_finetune import (
    ConfigError,
    DataError,
    FineTuneModule,
    FineTuneWarning,
    GradientCollector,
    load_torchscript,
)
from lightning_finetune.torchscript import access
from tests.training import (
    MOMENTUM,
    SIZE,
    Through,
    assert_same,
    by_hand,
    examples,
    fit,
    linear,
    make_trainer,
    network,
    no_warning,
    serve,
)


class Target(NamedTuple):
    labels: torch.Tensor
    weight: torch.Tensor


def test_any_target_reaches_the_loss_and_nothing_warns():
    model = network().eval()
    batches = [{"input": features, "labels": Target(labels, torch.ones(()))} for features, labels in examples()]
    module = FineTuneModule(model, lambda out, to: cross_entropy(out, to.labels) * to.weight, optimizer=MOMENTUM)
    trainer = make_trainer()
    with no_warning(Warning):
        warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|GPU available)")
        trainer.fit(module, serve(batches), serve(batches))
    assert_same(model, by_hand(network(), examples()), 0)
    assert set(trainer.callback_metrics) == {"train/loss", "train/grad_norm", "val/loss"}


def test_losses_and_metrics_count_each_row_once():
    model, batches = network(), [*examples(2), *examples(1, rows=2)]
    module = FineTuneModule(model, cross_entropy, metrics={"accuracy": MulticlassAccuracy(2, average="micro")})
    features, labels = (torch.cat(column) for column in zip(*batches, strict=True))
    expected = {"loss": cross_entropy(model(features), labels), "accuracy": (model(features).argmax(1) == labels)}
    trainer = make_trainer()
    for stage, run in (("val", trainer.validate), ("test", trainer.test), ("val", trainer.validate)):
        (scores,) = run(module, serve(batches), verbose=False)
        assert scores == pytest.approx({f"{stage}/{name}": x.float().mean().item() for name, x in expected.items()})
    for inputs in (batches, [features], [(features,)], [{"input": features}]):
        torch.testing.assert_close(torch.cat(trainer.predict(module, serve(inputs))), model(features))


def test_rates_by_pattern_and_decay_off_biases_and_norms():
    def settings(**options):
        model = network(lambda: nn.Sequential(nn.LayerNorm((2, 2)), linear().requires_grad_(False)))
        optimizer = partial(torch.optim.AdamW, lr=0.5, weight_decay=0.1)
        rates = {"head.bias": 3, "head.*": 2}
        module = FineTuneModule(model, cross_entropy, optimizer=optimizer, learning_rates=rates, **options)
        names = {parameter: name for name, parameter in model.named_parameters()}
        groups = module.configure_optimizers().param_groups
        return {names[weight]: (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}

    assert settings() == {
        "body.weight": (0.5, 0.1),
        "body.bias": (0.5, 0),
        "middle.0.weight": (0.5, 0),
        "middle.0.bias": (0.5, 0),
        "head.weight": (2, 0.1),
        "head.bias": (3, 0),
    }
    assert {decay for _, decay in settings(decay_biases_and_norms=True).values()} == {0.1}


def test_schedulers_step_with_the_optimizer_or_on_the_validation_loss():
    schedulers = torch.optim.lr_scheduler
    for scheduler, steps in ((partial(schedulers.ExponentialLR, gamma=0.5), 4), (schedulers.ReduceLROnPlateau, 2)):
        module = FineTuneModule(network(), cross_entropy, scheduler=scheduler)
        trainer = fit(module, examples(), accumulate_grad_batches=2, validate=True)
        assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == steps


@pytest.mark.parametrize("manage", [True, False])
def test_modes(manage):
    seen = []

    def spy():
        return Through(lambda self, x: seen.append(self.training) or x)

    model = network(lambda: nn.Sequential(spy(), nn.Sequential(linear().requires_grad_(False), spy()), linear()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in eval mode at the start")
        fit(FineTuneModule(model.eval(), cross_entropy, manage_modes=manage), examples(1))
    assert seen == [manage, False] * 2


def test_a_frozen_network_in_the_loss_stays_in_eval_mode():
    class Perceptual(nn.BatchNorm1d):
        def forward(self, output, target):
            return cross_entropy(super().forward(output), target)

    loss = Perceptual(2).requires_grad_(False).eval()
    fit(FineTuneModule(network(), loss), examples(), validate=True)
    assert loss.num_batches_tracked == 0


def test_fitting_without_validation_data_is_quiet_and_validation_works_afterwards():
    module, trainer = FineTuneModule(network(), cross_entropy), make_trainer()
    with no_warning(Warning):
        warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|GPU available)")
        trainer.fit(module, serve(examples()))
    assert "validation_step" not in vars(module)
    assert "val/loss" in trainer.validate(module, serve(examples()), verbose=False)[0]


def test_several_loaders_are_scored_apart():
    module = FineTuneModule(network(), cross_entropy, metrics={"accuracy": MulticlassAccuracy(2, average="micro")})
    loaders = [serve(examples()), serve(examples(1, rows=5))]
    trainer = make_trainer()
    alone = [trainer.test(module, loader, verbose=False)[0] for loader in loaders]
    assert alone[0]["test/accuracy"] != alone[1]["test/accuracy"]
    for _ in range(2):
        for index, scores in enumerate(trainer.test(module, loaders, verbose=False)):
            assert scores == {f"{name}/dataloader_idx_{index}": value for name, value in alone[index].items()}


def test_a_plateau_scheduler_waits_for_validation():
    module = FineTuneModule(network(), cross_entropy, scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)
    trainer = fit(module, examples(), validate=True, check_val_every_n_epoch=2, max_epochs=4)
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 2


def test_the_default_optimizer_on_a_weight_with_gaps_in_memory():
    def build():
        model = network()
        model.head.weight = nn.Parameter(torch.randn(2, 2 * SIZE)[:, ::2])
        return model

    model = build()
    fit(FineTuneModule(model, cross_entropy, decay_biases_and_norms=True), examples())
    assert_same(model, by_hand(build(), examples(), partial(torch.optim.AdamW, lr=5e-5)), 1e-6)


def test_the_trainers_own_callback_is_kept_and_none_is_added_twice():
    collector, module = GradientCollector(on_nonfinite="raise"), FineTuneModule(network(), cross_entropy)
    trainer = fit(module, examples(), collector)
    trainer.validate(module, serve(examples()), verbose=False)
    assert [type(callback).__name__ for callback in trainer.callbacks] == ["GradientCollector", "CloneInferenceTensors"]
    assert trainer.callbacks[0] is collector


def test_the_parameters_of_the_loss_are_trained():
    class Tempered(nn.Linear):
        def forward(self, output, target):
            return cross_entropy(super().forward(output), target)

    loss = Tempered(2, 2)
    before = loss.weight.clone()
    fit(FineTuneModule(network(), loss), examples())
    assert not torch.equal(loss.weight, before)


def test_mistakes_are_named_together():
    with pytest.raises(ConfigError, match=r"(?s)loss must be.*optimizer must be.*metrics must.*'head.\*' needs"):
        optimizer = MOMENTUM(network().parameters())
        FineTuneModule(network(), nn.MSELoss, optimizer=optimizer, metrics={"a": len}, learning_rates={"head.*": -1})
    with pytest.raises(ConfigError, match=r"(?s)learning_rates: the pattern 'haed.\*'.*head.bias"):
        fit(FineTuneModule(network(), cross_entropy, learning_rates={"haed.*": 1}), examples())
    with pytest.raises(ConfigError, match="no trainable parameter"):
        fit(FineTuneModule(network().requires_grad_(False), cross_entropy), examples())
    with pytest.raises(DataError, match="no target"):
        fit(FineTuneModule(network(), cross_entropy), [torch.ones(2, SIZE)])


def bert(tmp_path):
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    parts = {"encoder": BertModel(config), "head": nn.Linear(8, 2)}
    return Through(lambda self, ids: self.head(self.encoder(ids, ids > 0).last_hidden_state[:, 0]), **parts)


def lora(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = bert(tmp_path)
    model.encoder = get_peft_model(model.encoder, LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1))
    return model


def packed_lstm(tmp_path):
    def classify(self, ids):
        packed = pack_padded_sequence(self.table(ids), (ids > 0).sum(1), batch_first=True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][-1])

    return Through(classify, table=nn.Embedding(9, 4), lstm=nn.LSTM(4, 4, 2, dropout=0.2), head=nn.Linear(4, 2))


def archive_under_a_head(tmp_path):
    encoder = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
    access.save(access.script(encoder), str(tmp_path / "encoder.pt"))
    return nn.Sequential(load_torchscript(tmp_path / "encoder.pt"), nn.Linear(4, 2))


@pytest.mark.slow
@pytest.mark.parametrize("build", [bert, lora, packed_lstm, archive_under_a_head])
def test_real_models_train_quietly_and_bit_for_bit_as_without_the_callbacks(build, tmp_path):
    class Bare(FineTuneModule):
        def configure_callbacks(self):
            return []

    ids = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0], [7, 8, 2, 0]])
    batches = [(ids.roll(shift, 0), torch.tensor([0, 1, 1])) for shift in range(3)]
    results = []
    for kind in (FineTuneModule, Bare):
        torch.manual_seed(0)
        model = build(tmp_path)
        start = copy.deepcopy(model.state_dict())
        with no_warning():
            fit(kind(model, cross_entropy), batches, validate=True, gradient_clip_val=0.1)
        assert any(not torch.equal(value, start[name]) for name, value in model.state_dict().items())
        results.append((model, torch.get_rng_state()))
    assert_same(results[0][0], results[1][0], 0)
    assert torch.equal(results[0][1], results[1][1])


def test_the_default_optimizer_trains_a_sparse_embedding_like_a_dense_one():
    batches = [(torch.tensor([0, 2, 2, 1, 2, 0]), labels) for _, labels in examples()]
    tables = []
    for sparse in (True, False):
        torch.manual_seed(0)
        tables.append(nn.Embedding(4, 2, sparse=sparse))
        start = tables[-1].weight.clone()
        fit(FineTuneModule(tables[-1], cross_entropy), batches)
    assert not tables[0].weight.equal(start)
    assert_same(*tables, 1e-7)


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_loss_per_row_is_refused(stage):
    module = FineTuneModule(network(), nn.CrossEntropyLoss(reduction="none"))
    with pytest.raises(ConfigError, match=r"one number.*shape \[6\]"):
        getattr(make_trainer(), stage)(module, serve(examples()))


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_predict_leaves_out_a_target_and_never_an_input():
    (x, labels), mask = examples()[0], torch.rand(6, SIZE).round()
    module = FineTuneModule(Masked(SIZE, 2), cross_entropy)
    trainer = fit(module, [(x, mask, labels)])
    with no_warning():
        answers = trainer.predict(module, serve([(x, mask, labels), (x, mask), (x, labels), (x,)]))
    torch.testing.assert_close(answers, [module(x, mask)] * 2 + [module(x)] * 2)


class NeedsItsTarget(nn.Linear):
    def forward(self, x, y):
        logits = super().forward(x)
        return None if y is None else cross_entropy(logits, y), logits


class TakesItsTarget(NeedsItsTarget):
    def forward(self, x, y=None):
        return super().forward(x, y)


@pytest.mark.parametrize("kind", [NeedsItsTarget, TakesItsTarget])
def test_predict_leaves_out_the_models_own_loss(kind):
    module, (x, labels) = FineTuneModule(kind(SIZE, 2)), examples()[0]
    answers = fit(module, examples()).predict(module, serve([(x, labels), {"x": x, "y": labels}]))
    torch.testing.assert_close(answers, [module(x, labels)[1]] * 2)


def test_predict_does_not_guess_whether_an_item_is_a_target():
    (x, labels), mask = examples()[0], torch.rand(6, SIZE).round()
    module = FineTuneModule(Masked(SIZE, 2), cross_entropy)
    for last in (mask, labels):
        with pytest.raises(DataError, match=r"(?s)a target or an optional input.*mapping"):
            make_trainer().predict(module, serve([(x, last)]))
    torch.testing.assert_close(make_trainer().predict(module, serve([{"x": x, "mask": mask}])), [module(x, mask)])


def test_load_from_checkpoint_restores_the_weights_or_says_what_to_pass(tmp_path):
    module, path = FineTuneModule(network(), cross_entropy, optimizer=MOMENTUM), tmp_path / "last.ckpt"
    fit(module, examples()).save_checkpoint(path)
    load = partial(FineTuneModule.load_from_checkpoint, path, weights_only=True)
    assert_same(load(model=network(), loss=cross_entropy), module, 0)
    with pytest.raises(ConfigError, match=r"(?s)model is missing.*model=model, loss=loss"):
        load()
    with pytest.raises(ConfigError, match="trained with a loss, but was loaded with none"):
        fit(load(model=network()), examples())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_in_half_precision_train_and_load_in_fp32(dtype, tmp_path):
    batches = [(x.to(dtype), labels) for x, labels in examples()]
    module = FineTuneModule(network().to(dtype), cross_entropy, optimizer=MOMENTUM)
    with pytest.warns(FineTuneWarning, match="now in float32: 'body.weight' and 3 more came in b?float16"):
        fit(module, batches).save_checkpoint(tmp_path / "last.ckpt")
    reference = by_hand(network().to(dtype).float(), [(x.float(), labels) for x, labels in batches])
    assert_same(module.model, reference, 0)
    loaded = FineTuneModule.load_from_checkpoint(tmp_path / "last.ckpt", model=network().to(dtype), weights_only=True)
    assert_same(loaded.model, reference, 0)


@pytest.mark.parametrize("by_the_trainer", [True, False])
def test_a_widened_model_can_go_back_to_half_precision(by_the_trainer, tmp_path):
    batches, path = [(x.bfloat16(), labels) for x, labels in examples()], tmp_path / "last.ckpt"
    module = FineTuneModule(network().bfloat16(), cross_entropy)
    with pytest.warns(FineTuneWarning, match="now in float32"):
        fit(module, batches).save_checkpoint(path)
    for each in (module, FineTuneModule.load_from_checkpoint(path, model=network(), weights_only=True)):
        trainer = make_trainer(precision="bf16-true" if by_the_trainer else "32-true")
        answers = trainer.predict(each if by_the_trainer else each.bfloat16(), serve(batches))
        torch.testing.assert_close(answers, [module(x) for x, _ in batches])


def test_half_precision_stays_where_it_is_asked_for_or_frozen():
    module = FineTuneModule(network().bfloat16(), cross_entropy)
    with pytest.warns(FineTuneWarning, match="of the updates of AdamW were lost"):
        fit(module, examples(), precision="bf16-true")
    assert module.model.head.weight.dtype == torch.bfloat16

    model = network()
    model.body.bfloat16().requires_grad_(False)
    with no_warning():
        fit(FineTuneModule(model, cross_entropy), examples(), precision="bf16-mixed")
    assert model.body.weight.dtype == torch.bfloat16
