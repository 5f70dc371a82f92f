"""`watch` around loops that tell it nothing: each ends with the weights that it has unwatched."""

import copy
import io
import pickle
import pickletools
import zipfile
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.overrides import TorchFunctionMode, has_torch_function

from lightning_finetune import (
    ConfigError,
    DataError,
    Export,
    FineTuneWarning,
    GradientCollector,
    GradientError,
    collect_gradients,
    watch,
)
from lightning_finetune.torchscript import access
from tests.training import (
    ADAM,
    FUSED,
    MOMENTUM,
    SIZE,
    Own,
    Through,
    assert_same,
    examples,
    fit,
    line_of,
    linear,
    loss_of,
    network,
    no_warning,
    with_nan,
)

BATCHES = examples(6)


def sound(self, x):
    return self.dropout(x.tanh())


def cut(self, x):
    return x.detach()


def own_hook(*_):
    pass


def model_with(function):
    return network(lambda: Through(function, dropout=nn.Dropout(0.1), pooler=linear()))


def evaluate(model, batches=BATCHES, *, training=False, grad=False):
    model.train(training)
    with torch.set_grad_enabled(grad):
        total = sum(loss_of(model, batch).item() for batch in batches)
    model.train()
    return total


def steps(model, loss=loss_of, batches=BATCHES, optimizer=MOMENTUM, after_step=lambda: None):
    optimizer = optimizer(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        after_step()


def accumulating(model):
    optimizer = ADAM(model.parameters())
    for index, batch in enumerate(BATCHES * 2):
        (loss_of(model, batch) / 3).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def scaled(model, optimizer=MOMENTUM):
    """Its first steps overflow."""
    optimizer, scaler = optimizer(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for batch in BATCHES * 2:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**20


def two_optimizers(model):
    optimizers = [MOMENTUM(model.head.parameters()), ADAM(model[:2].parameters())]
    for batch in BATCHES:
        loss_of(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def quasi_newton(model):
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, BATCHES[0])).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)


def with_no_optimizer(model):
    for batch in BATCHES:
        loss_of(model, batch).backward()
        for weight in model.parameters():
            if weight.grad is not None:
                weight.data -= 0.1 * weight.grad
        model.zero_grad()


def by_parts(model):
    steps(model, lambda model, batch: cross_entropy(model.head(model.middle(model.body(batch[0]))), batch[1]))


def evaluating(model, grad=False):
    evaluate(model, BATCHES * 2, grad=grad)
    steps(model, after_step=lambda: evaluate(model, examples(2, rows=7), grad=grad))


def logging_every_weight(model):
    steps(model, after_step=lambda: [weight.norm().item() for weight in model.parameters()])


def under_other_modes(model):
    class Passing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    def loss(model, batch):
        with torch.device("cpu"), Passing():
            return loss_of(model, batch)

    steps(model, loss)


def in_fabric(model):
    fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    wrapped, optimizer = fabric.setup(model, MOMENTUM(model.parameters()))
    for batch in BATCHES:
        optimizer.zero_grad()
        fabric.backward(loss_of(wrapped, batch))
        optimizer.step()


def in_accelerate(model):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    wrapped, optimizer = accelerator.prepare(model, MOMENTUM(model.parameters()))
    for batch in BATCHES:
        with accelerator.accumulate(wrapped):
            accelerator.backward(loss_of(wrapped, batch))
            optimizer.step()
            optimizer.zero_grad()


LOOPS = {
    "plain": steps,
    "accumulation": accumulating,
    "scaler": scaled,
    "scaler, fused": partial(scaled, optimizer=FUSED),
    "two optimizers": two_optimizers,
    "LBFGS": quasi_newton,
    "no optimizer": with_no_optimizer,
    "by parts": by_parts,
    "validation": evaluating,
    "validation with gradients": partial(evaluating, grad=True),
    "logging": logging_every_weight,
    "other modes": under_other_modes,
    "Fabric": in_fabric,
    "accelerate": in_accelerate,
    "Lightning": lambda model: fit(Own(model), BATCHES),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_sound_loop_is_unchanged_and_a_cut_in_it_is_named(name):
    with no_warning(), watch(watched := model_with(sound)) as session:
        LOOPS[name](watched)
    LOOPS[name](stock := model_with(sound))
    assert_same(watched, stock, 0)
    assert session.findings == [] and session.steps > 0

    said = rf"(?s)^'body.weight' and 1 more.*{line_of(cut, 'detach')}.*ignore=\[\"body.\*\"\]"
    with pytest.raises(GradientError, match=said) as error, watch(faulty := model_with(cut)):
        LOOPS[name](faulty)
    assert "GradientCollector" not in str(error.value) and "Unfreeze" not in str(error.value)
    assert not has_torch_function((torch.ones(1),))
    assert not any(part._forward_pre_hooks or part._forward_hooks for part in faulty.modules())


def test_a_default_device_stays_in_force():
    torch.set_default_device("cpu")
    try:
        with no_warning(), watch(model := network()):
            steps(model, batches=BATCHES[:1])
            torch.set_default_device("meta")
        assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)


def test_a_cut_stops_the_twentieth_step_unless_it_is_allowed():
    with pytest.raises(GradientError, match="no-gradient"), watch(model := model_with(cut)) as session:
        steps(model, batches=BATCHES * 5)
    (finding,) = session.findings
    assert (session.steps, finding.check, finding.file) == (19, "no-gradient", __file__)
    assert finding.line == cut.__code__.co_firstlineno + 1
    for options in ({"ignore": ["body.*"]}, {"skip": "no-gradient"}):
        with no_warning(), watch(model := model_with(cut), **options):
            steps(model)


def test_with_warnings_alone_every_fault_is_listed():
    with pytest.warns(FineTuneWarning) as said, watch(model := model_with(cut), on_fault="warn") as session:
        steps(model, lambda model, batch: cross_entropy(model(batch[0]).softmax(1), batch[1]))
    assert [finding.check for finding in session.findings] == ["softmax-twice", "no-gradient"]
    assert [finding.message for finding in session.findings] == [str(each.message) for each in said]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"skip": ["softmax-twise"]}, "Did you mean 'softmax-twice'"),
        ({"ignore": "body"}, r"Did you mean 'body.\*'"),
        ({"on_fault": "skip"}, "on_fault"),
        ({"model": print}, "torch.nn.Module"),
    ],
)
def test_bad_arguments(options, said):
    with pytest.raises(ConfigError, match=said), watch(**{"model": network()} | options):
        pass


@pytest.mark.parametrize("block", [lambda model: None, evaluate, lambda model: steps(copy.deepcopy(model))])
def test_a_block_that_does_not_train_the_model_says_so(block):
    with pytest.warns(FineTuneWarning, match="Nothing was checked"), watch(model := network()):
        block(model)


def detached_fake(fake):
    return fake.detach()


@pytest.mark.parametrize("keep", [lambda fake: fake, detached_fake])
def test_a_generator_whose_output_outlives_the_step_of_its_critic(keep):
    models = nn.ModuleDict({"generator": linear(), "critic": network()})
    optimizers = {name: ADAM(model.parameters()) for name, model in models.items()}

    def descend(name, loss):
        optimizers[name].zero_grad()
        loss.mean().backward()
        optimizers[name].step()

    expected = pytest.raises(GradientError, match=rf"(?s)'generator.weight'.*{line_of(detached_fake, '.detach')}")
    with no_warning(), expected if keep is detached_fake else nullcontext(), watch(dict(models)):
        for real, _ in BATCHES:
            fake = models.generator.fake = keep(models.generator(torch.randn_like(real)))
            descend("critic", softplus(models.critic(fake.detach())) + softplus(-models.critic(real)))
            descend("generator", softplus(-models.critic(fake)))


def frozen_encoder(model, batch):
    with torch.no_grad():
        features = model.body(batch[0])
    return cross_entropy(model.head(features), batch[1])


def pseudo_labels(model, batch):
    with torch.no_grad():
        labels = model(batch[0]).argmax(1)
    return cross_entropy(model(batch[0]), labels)


def test_a_call_without_gradients_is_a_validation_only_if_it_is_scored():
    with no_warning(), watch(model := model_with(sound)):
        steps(model, pseudo_labels)
    with pytest.raises(GradientError, match=line_of(frozen_encoder, "no_grad")), watch(model):
        steps(model, frozen_encoder)
    with pytest.warns(FineTuneWarning, match="train-mode-in-validation"), watch(model):
        steps(model, pseudo_labels)
        evaluate(model, examples(2, rows=7), training=True)


def test_objectives_that_are_picked_by_chance():
    tasks = [loss_of, frozen_encoder, lambda model, batch: cross_entropy(model(batch[0].detach()), batch[1])]
    with no_warning(), watch(model := network()):
        steps(model, lambda model, batch: tasks[torch.randint(3, ())](model, batch), BATCHES * 5)


def test_a_loss_on_a_subclass_of_tensor_is_checked():
    class Tagged(torch.Tensor):
        pass

    with pytest.raises(GradientError, match="softmax-twice"), watch(model := network()):
        steps(model, lambda model, batch: cross_entropy(model(batch[0]).softmax(1).as_subclass(Tagged), batch[1]))


def test_an_optimizer_that_holds_a_replaced_layer():
    model = network()
    optimizer = MOMENTUM(model.head.parameters())
    model.head = nn.Linear(SIZE, 2)
    with pytest.raises(GradientError, match="holds no trainable weight"), watch(model):
        steps(model, optimizer=lambda _: optimizer)


@pytest.mark.parametrize(("index", "said"), [(1, r"(?s)step 1 is NaN.*began in the data"), (-1, "has left NaN")])
def test_a_nan_that_reaches_the_weights(index, said):
    with pytest.raises(GradientError, match=said), watch(model := network()):
        steps(model, batches=with_nan(BATCHES * 5, index))


def masked():
    """One mask trains, as the transitions of a CRF do, and the others do not."""
    mask = torch.tensor([-torch.inf, *[0.0] * (SIZE - 1)])
    masks = {"learned": nn.Parameter(mask.clone()), "fixed": nn.Parameter(mask.clone(), False), "kept": nn.Buffer(mask)}
    return Through(lambda self, x: x * (x + self.learned + self.fixed + self.kept).softmax(1), **masks)


def test_a_mask_of_minus_infinity_is_no_fault_and_hides_none():
    with no_warning():
        with watch(model := network(masked)):
            steps(model, batches=BATCHES * 5)
        fit(Own(network(masked)), BATCHES, GradientCollector())
    with pytest.raises(GradientError, match="has left NaN or an infinity in 'middle"), watch(model):
        steps(model, batches=BATCHES * 5)
        model.middle.learned.data[1] = -torch.inf
    model = nn.Sequential(network(masked), Through(lambda _, x: (x - x).sqrt()))
    with pytest.raises(GradientError, match="began in the backward pass"), watch(model):
        steps(model)


def test_an_error_of_torch_in_a_step_that_is_not_watched_gets_its_cause():
    with pytest.raises(DataError, match="got the label 7"), watch(model := network()) as session:
        steps(model, batches=[*BATCHES * 5, (BATCHES[0][0], torch.full((6,), 7))])
    assert [finding.check for finding in session.findings] == ["label-range"]


def test_later_steps_are_not_watched():
    """tests/devices/test_step.py counts their waits for a device."""
    watched = []
    with watch(model := model_with(sound)):
        steps(model, batches=examples(60), after_step=lambda: watched.append(has_torch_function((torch.ones(1),))))
    assert watched[0] and not any(watched[40:])


def test_copies_of_the_model_have_its_own_hooks_alone():
    model = network()
    model.register_forward_hook(own_hook, with_kwargs=True)
    tables = [name for name in vars(model) if name.startswith("_forward_")]
    before = {name: list(getattr(model, name)) for name in tables}
    with watch(model):
        steps(model)
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with watch(other := network()):
        steps(other)
        scripted = access.script(other)
    for each in (model, *copies):
        assert {name: list(getattr(each, name)) for name in tables} == before
        assert not any(vars(getattr(each, name)) for name in tables)
    assert torch.equal(scripted(BATCHES[0][0]), other(BATCHES[0][0]))


def test_a_model_that_is_saved_in_the_block_needs_nothing_of_this_package():
    file = io.BytesIO()
    model = network()
    model.head.frozen = nn.MultiheadAttention(4, 1).eval().requires_grad_(False)
    with watch(model):
        steps(model, batches=BATCHES[:1])
        torch.save(model, file)
    with zipfile.ZipFile(file) as archive:
        words = [word for _, word, _ in pickletools.genops(archive.read("archive/data.pkl"))]
    assert not any("lightning_finetune" in str(word) for word in words)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(BATCHES[0][0]), model(BATCHES[0][0]))


@pytest.mark.parametrize("way", ["wrapper", "in place", "inside the block"])
def test_a_compiled_model(way):
    def train(watching):
        torch.compiler.reset()
        graphs, model = [], network(lambda: Through(sound, dropout=nn.Dropout(0.1)))
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        compiled = model if way == "in place" else torch.compile(model, **options)
        if way == "in place":
            model.compile(**options)
        with watching(model if way == "inside the block" else compiled):
            steps(compiled)
            evaluate(compiled, examples(2))
        return len(graphs), model

    with no_warning():
        count, watched = train(watch)
    stock_count, stock = train(nullcontext)
    assert_same(watched, stock, 0)
    assert count <= stock_count + (way == "inside the block")


def test_a_forward_that_the_loop_has_wrapped_stays_wrapped():
    model = nn.Sequential(nn.MultiheadAttention(4, 1).eval())
    with watch(model, skip="nothing-checked"):
        model[0].forward = wrapped = torch.autocast("cpu")(model[0].forward)
    assert model[0].forward is wrapped


@pytest.mark.slow
@pytest.mark.parametrize("given", ["wrapper", "model"])
def test_a_cut_in_compiled_code_gets_a_warning(given):
    torch.compiler.reset()
    compiled = torch.compile(model := network(lambda: Through(cut)), backend="aot_eager")
    said = r"(?s)'body.weight' and 1 more.*without torch.compile"
    with pytest.warns(FineTuneWarning, match=said), watch(compiled if given == "wrapper" else model):
        steps(compiled)


@pytest.mark.parametrize("is_own_teacher", [False, True])
def test_a_teacher_keeps_its_fused_kernels(is_own_teacher):
    def train(watching):
        torch.manual_seed(0)
        student, other = (nn.Sequential(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)) for _ in range(2))
        teacher = student if is_own_teacher else other

        def loss(student, x):
            with torch.no_grad():
                target = teacher.eval()(x)
            return (student.train()(x) - target).square().mean()

        with watching(student):
            steps(student, loss, torch.randn(3, 4, 9, 64))
        assert not any("forward" in vars(part) for part in teacher.modules())
        return student

    with no_warning():
        assert_same(train(watch), train(nullcontext), 0)


def test_collect_gradients_has_the_same_checks():
    def step(**options):
        with collect_gradients(model := network(), **options) as collector:
            collector.backward(cross_entropy(model(BATCHES[0][0]).softmax(1), BATCHES[0][1]))
        return collector

    with pytest.raises(GradientError, match="softmax-twice"):
        step()
    assert step(skip=["softmax-twice"]).findings == []


def test_a_callback_in_another_trainer_names_watch():
    handler = pytest.importorskip("transformers.trainer_callback").CallbackHandler
    for callback in (GradientCollector(), Export("model.pt")):
        assert not hasattr(callback, "on_init_end")
        with pytest.raises(ConfigError, match=r"watch\(model\)"):
            handler([callback], None, None, None, None).on_init_end(None, None, None)
        with pytest.raises(ConfigError, match=r"watch\(model\)"):
            Fabric(accelerator="cpu", callbacks=[callback]).setup(network())


def test_frozen_weights_may_be_of_any_type():
    packed = nn.Parameter(torch.zeros(2, dtype=torch.float8_e4m3fn), False)
    with no_warning(), watch(model := network(lambda: Through(lambda _, x: x, packed=packed))) as session:
        steps(model)
    assert session.findings == []
