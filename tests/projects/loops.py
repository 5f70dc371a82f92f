"""The training loops of other public packages. Each function returns a model and its training."""

import accelerate
import diffusers
import ignite.engine
import ignite.handlers
import ignite.metrics
import skorch
import stable_baselines3 as sb3
import timm
import timm.data
import timm.loss
import timm.optim
import timm.scheduler
import timm.task
import timm.utils
import torch
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner, TensorCategory, TensorImage, accuracy
from fastai.callback import schedule  # noqa: F401 - it adds `fit_one_cycle` to Learner
from fastai.vision.learner import create_head
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests.projects.faults import detached, plant, under_no_grad


def rows(count, *shape):
    features = torch.randn(count, *shape)
    return features, features.flatten(1)[:, :3].argmax(1)


def loader(count, *shape, shuffle=True):
    return DataLoader(TensorDataset(*rows(count, *shape)), batch_size=16, shuffle=shuffle)


def mlp(outputs, *last):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, outputs), *last)


def _agent(kind, game, steps, part, fault, **settings):
    agent = kind("MlpPolicy", game, batch_size=16, policy_kwargs={"net_arch": [16, 16]}, seed=0, **settings)
    if fault:
        plant(fault, agent.policy.get_submodule(part))
    return agent.policy, lambda: agent.learn(steps)


def stable_baselines3_ppo(fault):
    """It plays with the weights that it trains. The fault: the body of the critic is detached."""
    return _agent(sb3.PPO, "CartPole-v1", 128, "mlp_extractor.value_net", fault and detached, n_steps=64, n_epochs=4)


def stable_baselines3_dqn(fault):
    """With a target network that is not yet updated. The fault: the first layer runs under no_grad."""
    return _agent(sb3.DQN, "CartPole-v1", 220, "q_net.q_net.0", fault and under_no_grad)


def stable_baselines3_sac(fault):
    """With three optimizers, one of them on a bare tensor. The fault: the body of the actor is detached."""
    return _agent(sb3.SAC, "Pendulum-v1", 130, "actor.latent_pi", fault and detached)


def skorch_classifier(fault):
    """It takes the logarithm of the model's softmax. The fault: cross-entropy as its criterion."""
    model, data = mlp(3, nn.Softmax(-1)), rows(320, 8)
    criterion = nn.CrossEntropyLoss if fault else nn.NLLLoss
    net = skorch.NeuralNetClassifier(
        model, criterion=criterion, max_epochs=2, batch_size=16, iterator_train__shuffle=True, verbose=0
    )
    return model, lambda: net.fit(*(part.numpy() for part in data))


def skorch_regressor(fault):
    """With LBFGS, which calls a closure. The fault: a column of outputs against a row of targets."""
    model, features = mlp(1), torch.randn(160, 8)
    net = skorch.NeuralNetRegressor(
        model, optimizer=torch.optim.LBFGS, optimizer__max_iter=3, max_epochs=2, batch_size=16, verbose=0
    )
    return model, lambda: net.fit(features.numpy(), features.sum(1, keepdim=not fault).numpy())


class Recurrent(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 8, batch_first=batch_first), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


def ignite_trainer(fault):
    """It scores the training rows too, as in its tutorial. The fault: a GRU without `batch_first`."""
    model, training, held_out = Recurrent(batch_first=not fault), loader(320, 5, 8), loader(48, 5, 8, shuffle=False)
    optimizer = torch.optim.RMSprop(model.parameters())
    trainer = ignite.engine.create_supervised_trainer(
        model, optimizer, nn.CrossEntropyLoss(), gradient_accumulation_steps=2
    )
    evaluator = ignite.engine.create_supervised_evaluator(model, {"loss": ignite.metrics.Loss(nn.CrossEntropyLoss())})
    rates = ignite.handlers.PiecewiseLinear(optimizer, "lr", [(0, 0.0), (4, 0.01), (40, 0.0)])
    trainer.add_event_handler(ignite.engine.Events.ITERATION_STARTED, rates)
    for scored in (training, held_out):
        trainer.add_event_handler(ignite.engine.Events.EPOCH_COMPLETED, lambda _, data: evaluator.run(data), scored)
    return model, lambda: trainer.run(training, max_epochs=2)


def fastai_learner(fault):
    """With an optimizer and tensor classes that are not torch's. The fault: a ReLU on the logits."""
    body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    model = nn.Sequential(body, create_head(8, 3, lin_ftrs=[16]), nn.ReLU() if fault else nn.Identity())
    pairs = [(TensorImage(x), TensorCategory(y)) for x, y in zip(*rows(288, 3, 6, 6), strict=True)]
    loaders = DataLoaders.from_dsets(pairs[:256], pairs[256:], bs=16, num_workers=0)
    learner = Learner(loaders, model, CrossEntropyLossFlat(), metrics=accuracy)
    return model, lambda: learner.fit_one_cycle(2)


def diffusers_denoiser(fault):
    """The loop of its manual, on accelerate, with an average of the weights. The fault: no `zero_grad`."""
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(4, layers_per_block=1, norm_num_groups=2, **blocks)

    def train():
        accelerator, noising = accelerate.Accelerator(cpu=True), diffusers.DDPMScheduler()
        optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
        rates, average = get_cosine_schedule_with_warmup(optimizer, 4, 24), EMAModel(unet.parameters())
        model, optimizer, images, rates = accelerator.prepare(unet, optimizer, loader(24 * 16, 3, 4, 4), rates)
        for clean, _ in images:
            noise, times = torch.randn_like(clean), torch.randint(1000, (len(clean),))
            with accelerator.accumulate(model):
                guess = model(noising.add_noise(clean, noise, times), times).sample
                accelerator.backward(functional.mse_loss(guess, noise))
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                rates.step()
                if not fault:
                    optimizer.zero_grad()
            average.step(model.parameters())

    return unet, train


def timm_distillation(fault):
    """With a teacher, mixup, a loss scaler and an average of the weights. The fault: a softmax in the student."""
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
    student, teacher = (timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.1, **sizes) for _ in range(2))
    if fault:
        student.head = nn.Sequential(student.head, nn.Softmax(-1))
    task = timm.task.LogitDistillationTask(student, teacher, timm.loss.SoftTargetCrossEntropy(), verbose=False)

    def train():
        optimizer = timm.optim.create_optimizer_v2(student, "lamb", lr=1e-3, weight_decay=0.05, layer_decay=0.8)
        rates = timm.scheduler.CosineLRScheduler(optimizer, 24, warmup_t=4, t_in_epochs=False)
        mix, scaler = timm.data.Mixup(num_classes=3), timm.utils.NativeScaler("cpu")
        task.setup_ema()
        for step, batch in enumerate(loader(24 * 16, 3, 8, 8), start=1):
            scaler(task(*mix(*batch))["loss"], optimizer, clip_grad=1.0, parameters=student.parameters())
            optimizer.zero_grad()
            task.update_ema(step)
            rates.step_update(step)

    return student, train
