"""Well-known ways to train that look like faults from close up. Each ends as without us, and with no warning."""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from torch import distributions, nn
from torch.nn import functional
from torch.nn.functional import cross_entropy, mse_loss, softplus

from lightning_finetune import CloneInferenceTensors, FineTuneModule, GradientCollector
from tests.training import (
    ADAM,
    MOMENTUM,
    SIZE,
    Own,
    Stepping,
    Through,
    assert_same,
    assert_trains_as_without_us,
    examples,
    fit,
    linear,
    loss_of,
    network,
    no_warning,
)


def focal(self, x, labels):
    losses = cross_entropy(self.net(x), labels, reduction="none")
    return ((1 - (-losses).exp().detach()) ** 2 * losses).mean()


def dice(self, x, labels):
    shares, truth = self.net(x).softmax(1), functional.one_hot(labels, 2)
    return 1 - (2 * (shares * truth).sum(0) / (shares + truth).sum(0)).mean()


def mixup(self, x, labels):
    order, share = torch.randperm(len(x)), torch.rand(len(x), 1)
    truth = functional.one_hot(labels, 2)
    return cross_entropy(self.net(share * x + (1 - share) * x[order]), share * truth + (1 - share) * truth[order])


def supervised_contrast(self, x, labels):
    points = functional.normalize(self.net.body(x))
    scores = points @ points.T
    scores = scores - scores.max(1, keepdim=True).values.detach()
    same = labels.view(-1, 1).eq(labels).float()
    return -((same * scores.log_softmax(1)).sum(1) / same.sum(1)).mean()


def pairwise_ranking(self, x, labels):
    scores, labels = self.net(x)[:, 0], labels.float()
    order = (labels.view(-1, 1) - labels).sign()
    return softplus(-order * (scores.view(-1, 1) - scores)).mean()


def survival(self, x, labels):
    risks, times = self.net(x)[:, 0], x[:, 0]
    at_risk = (times[None] >= times[:, None]).float()
    return -((risks - (risks.exp() * at_risk).sum(1).log()) * labels).mean()


def distances_by_norms(self, x, labels):
    points = self.net.body(x)
    distances = points.square().sum(1, keepdim=True) - 2 * points @ x.T + x.square().sum(1)
    return cross_entropy(-distances, torch.arange(len(x)))


def pseudo_labels(self, x, labels):
    with torch.no_grad():
        certainty, guesses = self.net(x).softmax(1).max(1)
    return (cross_entropy(self.net(x + 0.1), guesses, reduction="none") * (certainty > 0.5)).mean()


def adversarial_examples(self, x, labels):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(cross_entropy(self.net(x), labels), x)
    return cross_entropy(self.net((x + 0.1 * slope.sign()).detach()), labels)


def variational(self, x, labels):
    posterior = distributions.Normal(self.net.body(x), self.scales.exp())
    divergence = distributions.kl_divergence(posterior, distributions.Normal(0, 1))
    return mse_loss(self.other(posterior.rsample()), x) + divergence.mean()


def quantized(self, x, labels):
    points = self.net.body(x)
    codes = self.codebook(torch.cdist(points, self.codebook.weight).argmin(1))
    commitment = mse_loss(codes, points.detach()) + mse_loss(points, codes.detach())
    return mse_loss(self.other(points + (codes - points).detach()), x) + commitment


def quantized_by_running_means(self, x, labels):
    points = self.net.body(x)
    choices = functional.one_hot(torch.cdist(points, self.codebook.weight).argmin(1), 4).float()
    codes = choices @ self.codebook.weight
    self.codebook.weight.data.lerp_(choices.T @ points.detach() / (choices.sum(0)[:, None] + 1), 0.1)
    return mse_loss(self.other(points + (codes - points).detach()), x) + mse_loss(points, codes.detach())


def actor_and_critic(self, x, labels):
    policy = distributions.Categorical(self.net(x).softmax(1))
    actions, values = policy.sample(), self.other(x)[:, 0]
    advantages = (actions == labels).float() - values
    return (advantages.square() - policy.log_prob(actions) * advantages.detach()).mean()


def experts(self, x, labels):
    shares, chosen = self.net(x).softmax(1).max(1)
    mixed = torch.zeros_like(x)
    for index in chosen.unique().tolist():
        rows = chosen == index
        mixed[rows] += shares[rows, None] * (self.other, self.net.body)[index](x[rows])
    return cross_entropy(mixed, labels)


def probe_beside_pretraining(self, x, labels):
    features = self.net.body(x)
    return mse_loss(self.other(features), x) + cross_entropy(self.net.head(features.detach()), labels)


def learned_task_weights(self, x, labels):
    losses = torch.stack([cross_entropy(self.net(x), labels), mse_loss(self.other(x), x)])
    return (losses * (-self.scales[:2]).exp()).sum() + self.scales.sum()


def learned_prior(self, x, labels):
    """The prior's parameters meet no data, as in a Bayesian layer."""
    divergence = ((self.net.head.weight / self.scales.exp()).square() / 2 + self.scales).sum()
    return cross_entropy(self.net(x), labels) + 0.01 * divergence


def truncated_in_time(self, x, labels):
    state = getattr(self, "state", torch.zeros_like(x))
    state = (self.net.body(x) + self.other(state)).tanh()
    self.state = state.detach()
    return cross_entropy(self.net.head(state), labels)


def inner_loop(self, x, labels):
    weights = dict(self.net.named_parameters())
    slopes = torch.autograd.grad(cross_entropy(self.net(x[:3]), labels[:3]), weights.values(), create_graph=True)
    adapted = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
    return cross_entropy(torch.func.functional_call(self.net, adapted, x[3:]), labels[3:])


def layer_drop(self, x, labels):
    return cross_entropy(self.net(x + self.other(x) if torch.rand(()) < 0.5 else x), labels)


def skipped_batches(self, x, labels):
    return cross_entropy(self.net(x), labels) if labels[0] else None


def learned_inputs(self, x, labels):
    """No batch goes into the loss, as in a physics-informed network."""
    points = torch.rand(6, SIZE, requires_grad=True)
    (slope,) = torch.autograd.grad(self.net(points).sum(), points, create_graph=True)
    return (slope - points).square().mean() + self.net(torch.zeros(1, SIZE)).square().mean()


STEPS = [
    focal,
    dice,
    mixup,
    supervised_contrast,
    pairwise_ranking,
    survival,
    distances_by_norms,
    pseudo_labels,
    adversarial_examples,
    variational,
    quantized,
    quantized_by_running_means,
    actor_and_critic,
    experts,
    probe_beside_pretraining,
    learned_task_weights,
    learned_prior,
    truncated_in_time,
    inner_loop,
    layer_drop,
    skipped_batches,
    learned_inputs,
]


@pytest.mark.parametrize("step", STEPS)
def test_a_loss(step):
    def build():
        scales = nn.Parameter(torch.zeros(SIZE))
        return Stepping(network(), step, other=linear(), codebook=nn.Embedding(4, SIZE), scales=scales)

    assert_trains_as_without_us(build, examples())


class TwoPlayers(Own):
    def __init__(self):
        super().__init__(network())
        self.generator = linear()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return ADAM(self.generator.parameters()), ADAM(self.net.parameters())

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


class Toggling(TwoPlayers):
    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            with self.toggled_optimizer(optimizer):
                fake = self.generator(torch.randn_like(batch[0]))
                self.descend(optimizer, (softplus(sign * self.net(fake)) + softplus(-self.net(batch[0]))).mean())


class Wasserstein(TwoPlayers):
    def training_step(self, batch, batch_idx):
        generator, critic = self.optimizers()
        fake = self.generator(torch.randn_like(batch[0]))
        between = (fake.detach() + batch[0]).div(2).requires_grad_()
        (slope,) = torch.autograd.grad(self.net(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        self.descend(critic, self.net(fake.detach()).mean() - self.net(batch[0]).mean() + penalty)
        if batch_idx % 3 == 2:
            self.descend(generator, -self.net(fake).mean())


class ZeroingAfterwards(TwoPlayers):
    def training_step(self, batch):
        generator, critic = self.optimizers()
        self.manual_backward(-self.net(self.generator(batch[0])).mean())
        generator.step()
        self.zero_grad()
        self.manual_backward(softplus(self.net(self.generator(batch[0]).detach())).mean())
        critic.step()
        self.zero_grad(set_to_none=False)


class DeterministicPolicy(TwoPlayers):
    def __init__(self):
        super().__init__()
        self.targets = copy.deepcopy(nn.Sequential(self.generator, self.net))

    def training_step(self, batch):
        actor, critic = self.optimizers()
        with torch.no_grad():
            returns = batch[1] + 0.9 * self.targets(batch[0])[:, 0]
        self.descend(critic, mse_loss(self.net(batch[0])[:, 0], returns))
        self.descend(actor, -self.net(self.generator(batch[0])).mean())
        pairs = zip(self.targets.parameters(), [*self.generator.parameters(), *self.net.parameters()], strict=True)
        for slow, fast in pairs:
            slow.data.copy_(0.99 * slow.data + 0.01 * fast.data)


class TargetNetwork(Own):
    def __init__(self):
        super().__init__(network())
        self.target_net = nn.Sequential(linear(), nn.Tanh(), nn.Linear(SIZE, 2))

    def training_step(self, batch):
        with torch.no_grad():
            returns = batch[1] + 0.9 * self.target_net(batch[0]).amax(1)
        if self.global_step % 1000 == 999:
            self.target_net.load_state_dict(self.net.state_dict())
        return mse_loss(self.net(batch[0]).gather(1, batch[1][:, None]).squeeze(1), returns)

    def configure_optimizers(self):
        return ADAM(self.net.parameters())


class SharpnessAware(Own):
    def __init__(self):
        super().__init__(network())
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        self.manual_backward(loss_of(self.net, batch))
        climbs = {weight: 0.05 * weight.grad for weight in self.parameters()}
        for weight, climb in climbs.items():
            weight.data += climb
        optimizer.zero_grad()
        self.manual_backward(loss_of(self.net, batch))
        for weight, climb in climbs.items():
            weight.data -= climb
        optimizer.step()
        optimizer.zero_grad()


class AccumulatingByHand(SharpnessAware):
    def training_step(self, batch, batch_idx):
        self.manual_backward(loss_of(self.net, batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Closure(SharpnessAware):
    def training_step(self, batch):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := loss_of(self.net, batch))
            return loss

        self.optimizers().step(closure=closure)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)


def quasi_newton():
    return Own(network(), partial(torch.optim.LBFGS, lr=0.1, max_iter=3))


@pytest.mark.parametrize(
    "build",
    [
        Toggling,
        Wasserstein,
        ZeroingAfterwards,
        DeterministicPolicy,
        TargetNetwork,
        SharpnessAware,
        AccumulatingByHand,
        Closure,
        quasi_newton,
    ],
)
def test_a_way_to_step(build):
    assert_trains_as_without_us(build, examples())


class WithBackbone(Own):
    @property
    def backbone(self):
        return self.net.body


TOOLS = {
    "moving average": lambda: callbacks.EMAWeightAveraging(decay=0.9),
    "backbone finetuning": lambda: callbacks.BackboneFinetuning(1),
    "growing accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 1, 1: 3}),
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
}


@pytest.mark.parametrize("name", TOOLS)
def test_a_callback_of_lightning(name):
    watched, stock = WithBackbone(network()), WithBackbone(network())
    with no_warning():
        fit(watched, examples(), GradientCollector(), CloneInferenceTensors(), TOOLS[name](), validate=True)
    fit(stock, examples(), TOOLS[name](), validate=True)
    assert_same(watched, stock, 0)


def residual(self, x):
    return x + self.dropout(self.part(x))


def test_a_compiled_layer_compiles_no_more_often_and_in_one_piece():
    def graphs_of(wrap):
        torch.compiler.reset()
        graphs, model = [], network(lambda: Through(residual, part=linear(), dropout=nn.Dropout()))
        model.middle.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        fit(wrap(model), examples(), validate=True, inference_mode=False, max_epochs=4)
        return len(graphs), model

    with no_warning():
        count, watched = graphs_of(partial(FineTuneModule, loss=cross_entropy, optimizer=MOMENTUM))
    stock_count, stock = graphs_of(Own)
    assert count == stock_count > 0
    assert_same(watched, stock, 0)
