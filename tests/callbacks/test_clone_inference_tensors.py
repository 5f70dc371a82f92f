from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from lightning_finetune import CloneInferenceTensors, FineTuneModule, FineTuneWarning, GradientCollector, GradientError
from tests.training import (
    MOMENTUM,
    SIZE,
    Own,
    Through,
    assert_same,
    by_hand,
    examples,
    fit,
    linear,
    loss_of,
    make_trainer,
    network,
    no_warning,
    serve,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning_finetune.FineTuneWarning",
    # To report one of these, the process that hands out the tests would import Lightning.
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
)


def test_it_says_once_what_it_repaired():
    with torch.inference_mode():
        model, batches = network(), examples()
    callback = CloneInferenceTensors()
    with pytest.warns(FineTuneWarning, match="'net.body.weight' and 5 more") as caught:
        fit(Own(model), batches, callback)
    assert sum(warning.category is FineTuneWarning for warning in caught) == 1
    assert callback.repaired[-3:] == ["net.head.bias", "batch[0]", "batch[1]"]
    assert_same(model, by_hand(network(), examples()), 0)


def test_batches_are_repaired_after_a_datamodule_has_changed_them():
    class Data(LightningDataModule):
        def train_dataloader(self):
            return serve(examples())

        @torch.inference_mode()
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * 1, batch[1]

    model = network()
    make_trainer(CloneInferenceTensors()).fit(Own(model), Data())
    assert_same(model, by_hand(network(), examples()), 0)


def test_a_cache_that_validate_fills_is_normal_from_the_start():
    table, callback = cache(lambda: torch.ones(SIZE)), CloneInferenceTensors()
    trainer = make_trainer(callback)
    trainer.validate(Own(network(lambda: Through(lambda self, x: x * table()))), serve(examples()), verbose=False)
    assert not table().is_inference()
    assert callback.repaired == []
    assert trainer.validate_loop.inference_mode


def in_place(context, self, x):
    with context():
        features = self.frozen(x)
    features[:, 0] = x[:, 1]
    features.mul_(2)
    return features + x


def as_view(context, self, x):
    with context():
        features = self.frozen(x)
    return x @ features[:SIZE].T


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(gain)
        return x * gain

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def into_custom_function(context, self, x):
    return Product.apply(x, context()(self.frozen)(x))


def into_checkpoint(context, self, x):
    return checkpoint(torch.mul, x, context()(self.frozen)(x)[:], use_reentrant=False)


def into_inplace_activation(context, self, x):
    return x + nn.functional.relu(context()(self.frozen)(x), inplace=True)


def with_frozen(function, context, frozen=linear):
    return network(
        lambda: Through(lambda *args: function(context, *args), frozen=frozen().requires_grad_(False).eval())
    )


@pytest.mark.parametrize(
    "function", [in_place, as_view, into_custom_function, into_checkpoint, into_inplace_activation]
)
def test_the_output_of_a_frozen_part_in_every_step(function):
    model = with_frozen(function, torch.inference_mode)
    fit(Own(model), examples(15), CloneInferenceTensors(), GradientCollector())
    assert_same(model, by_hand(with_frozen(function, torch.no_grad), examples(15)))


def test_evaluation_may_write_to_what_inference_mode_made():
    model = with_frozen(into_inplace_activation, torch.inference_mode)
    model.body = nn.ReLU(inplace=True)
    reference = with_frozen(into_inplace_activation, torch.no_grad)
    reference.body = nn.ReLU()
    batches = torch.inference_mode()(examples)()
    outputs = make_trainer().predict(FineTuneModule(model, cross_entropy), serve(batches))
    torch.testing.assert_close(outputs, [reference(features) for features, _ in examples()])


def test_inference_mode_beside_the_graph_is_no_repair():
    def measure(self, x):
        with torch.inference_mode():
            size = x.norm()
        self.size = (size * 2).item()
        return x

    with no_warning():
        fit(Own(network(lambda: Through(measure))), examples(), CloneInferenceTensors(), validate=True)


def test_a_frozen_transformer_keeps_its_fast_path():
    def attend(context, self, x):
        with context():
            features = self.frozen(x.repeat(1, 2)[None])
        return x * features[0, :, :SIZE]

    def layer():
        return nn.TransformerEncoderLayer(2 * SIZE, 2, 8, batch_first=True)

    model = with_frozen(attend, torch.inference_mode, layer)
    fit(Own(model), examples(), CloneInferenceTensors(), GradientCollector())
    assert_same(model, by_hand(with_frozen(attend, torch.no_grad, layer), examples()), 0)
    assert "forward" not in vars(model.middle.frozen)


def test_one_that_first_arises_late_names_the_option_that_repairs_it():
    def late(self, x):
        self.calls += 1
        with torch.inference_mode(self.calls == 12):
            gain = torch.ones(SIZE)
        return x * gain

    with pytest.raises(GradientError, match=r"(?s)'net.middle'.*every_step=True"):
        fit(Own(network(lambda: Through(late, calls=0))), examples(15), CloneInferenceTensors())
    model = network(lambda: Through(late, calls=0))
    fit(Own(model), examples(15), CloneInferenceTensors(every_step=True))
    assert_same(model, by_hand(network(nn.Identity), examples(15)))


@pytest.mark.parametrize(
    "kinds",
    [[CloneInferenceTensors], [CloneInferenceTensors, GradientCollector], [GradientCollector, CloneInferenceTensors]],
)
def test_it_does_not_hide_a_trainable_part_in_inference_mode(kinds):
    model = network(lambda: Through(lambda self, x: torch.inference_mode()(self.part)(x), part=linear()))
    with pytest.raises(GradientError, match=r"'net.middle.part' ran under torch.inference_mode"):
        fit(Own(model), examples(), *(kind() for kind in kinds))
    whole = Own(network())
    whole.training_step = torch.inference_mode()(lambda batch: loss_of(whole.net, batch))
    with pytest.raises(GradientError, match=r"ran under torch.inference_mode"):
        fit(whole, examples(), *(kind() for kind in kinds))


def test_a_clone_of_a_cached_weight_is_refused():
    model = network(lambda: Through(lambda self, x: x + self.table, part=linear()))
    with torch.inference_mode():
        model.middle.table = model.middle.part(torch.ones(SIZE))
    with pytest.raises(GradientError, match=r"(?s)'middle.part.weight'.*'middle.table'"):
        fit(FineTuneModule(model, cross_entropy), examples())


def test_a_clone_of_a_weight_cached_in_a_closure_is_refused():
    table = cache(lambda part: part(torch.ones(SIZE)))
    model = network(lambda: Through(lambda self, x: x * table(self.part), part=linear()))
    with torch.inference_mode():
        table(model.middle.part)
    with pytest.raises(GradientError, match=r"(?s)'middle.part.weight'.*an earlier call"):
        fit(FineTuneModule(model, cross_entropy), examples())


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_layers_that_derive_their_weight(normalize):
    def build():
        return network(lambda: normalize(linear()))

    model = torch.inference_mode()(build)()
    fit(FineTuneModule(model, cross_entropy, optimizer=MOMENTUM), examples(), validate=True)
    assert_same(model, by_hand(build(), examples()))


def test_resuming_loads_into_repaired_weights_and_says_nothing_again(tmp_path):
    build, saver = torch.inference_mode()(network), ModelCheckpoint(tmp_path)
    fit(Own(build()), examples(), CloneInferenceTensors(), saver, enable_checkpointing=True, max_epochs=1)
    model, callback = build(), CloneInferenceTensors()
    with no_warning():
        fit(Own(model), examples(), callback, ckpt_path=saver.best_model_path)
    assert len(callback.repaired) == 4
    assert_same(model, by_hand(network(), examples()), 0)


KINDS = ["linear", "tied", "norm", "lstm", "buffer", "attribute", "nested", "unused"]
LEAVES = st.tuples(st.sampled_from(KINDS), st.booleans(), st.booleans())
TREES = st.recursive(LEAVES, lambda children: st.lists(children, min_size=1, max_size=3), max_leaves=6)


def grow(tree, faulty, linears):
    if isinstance(tree, list):
        return nn.Sequential(*(grow(child, faulty, linears) for child in tree), nn.Tanh())
    kind, frozen, inference = tree
    with torch.inference_mode(faulty and inference):
        gain = torch.rand(SIZE) + 0.5
        module = {
            "norm": lambda: nn.BatchNorm1d(SIZE),
            "lstm": lambda: Through(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(SIZE, SIZE)),
            "buffer": lambda: Through(lambda self, x: x * self.gain, gain=nn.Buffer(gain)),
            "attribute": lambda: Through(lambda self, x: x * self.gain, gain=gain),
            "nested": lambda: Through(lambda self, x: x * self.kept["a"][0][1], kept={"a": [(None, gain)]}),
            "unused": lambda: Through(lambda self, x: x, spare=linear()),
        }.get(kind, linear)().requires_grad_(not frozen)
    if kind in ("linear", "tied"):
        if kind == "tied" and linears:
            module.weight = linears[0].weight
        linears.append(module)
    return module


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(tree=TREES, wrapped=st.booleans(), validate_first=st.booleans())
def test_random_trees_train_like_the_hand_written_loop(tree, wrapped, validate_first):
    model, reference = (network(lambda faulty=faulty: grow(tree, faulty, [])) for faulty in (True, False))
    if wrapped:
        module = FineTuneModule(model, cross_entropy, optimizer=MOMENTUM)
        for part in reference.modules():
            if isinstance(part, nn.BatchNorm1d) and not part.weight.requires_grad:
                part.eval()
    else:
        module = Own(model)
    callbacks = [] if wrapped else [GradientCollector(), CloneInferenceTensors()]
    if validate_first:
        make_trainer(*callbacks).validate(module, serve(examples(1)), verbose=False)
    fit(module, examples(2), *callbacks)
    assert_same(model, by_hand(reference, examples(2)))
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
