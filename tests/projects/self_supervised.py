"""lightly ships heads, losses and utilities, and leaves the LightningModule that joins them to its users."""

import copy

import torch
from lightly import loss
from lightly.models import modules, utils
from pytorch_lightning import LightningModule
from torch import nn

WIDTH = 16


class Method(LightningModule):
    """A batch is two views of the same images."""

    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, WIDTH, 3, bias=False), nn.BatchNorm2d(WIDTH), nn.ReLU()]
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, images):
        return self.head(self.backbone(images))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class WithTeacher(Method):
    def add_teacher(self, *, frozen):
        self.teacher = copy.deepcopy(nn.Sequential(self.backbone, self.head))
        if frozen:
            utils.deactivate_requires_grad(self.teacher)

    def targets(self, views):
        utils.update_momentum(nn.Sequential(self.backbone, self.head), self.teacher, m=0.9)
        return [self.teacher(view).detach() for view in views]


class SimCLR(Method):
    def __init__(self):
        super().__init__()
        self.head, self.criterion = modules.SimCLRProjectionHead(WIDTH, WIDTH, 8), loss.NTXentLoss()

    def training_step(self, views):
        return self.criterion(*map(self, views))


class SimSiam(Method):
    def __init__(self):
        super().__init__()
        self.head = modules.SimSiamProjectionHead(WIDTH, WIDTH, 8)
        self.predictor, self.criterion = modules.SimSiamPredictionHead(8, 4, 8), loss.NegativeCosineSimilarity()

    def training_step(self, views):
        first, second = map(self, views)
        pairs = ((first, second), (second, first))
        return sum(self.criterion(self.predictor(one), other.detach()) for one, other in pairs) / 2


class MoCo(WithTeacher):
    def __init__(self):
        super().__init__()
        self.head = modules.MoCoProjectionHead(WIDTH, WIDTH, 8)
        self.criterion = loss.NTXentLoss(memory_bank_size=(32, 8))
        self.add_teacher(frozen=True)

    def training_step(self, views):
        return self.criterion(self(views[0]), *self.targets(views[1:]))


class BYOL(WithTeacher):
    """Its teacher is not frozen, as in many projects."""

    def __init__(self):
        super().__init__()
        self.head = modules.BYOLProjectionHead(WIDTH, WIDTH, 8)
        self.predictor, self.criterion = modules.BYOLPredictionHead(8, WIDTH, 8), loss.NegativeCosineSimilarity()
        self.add_teacher(frozen=False)

    def training_step(self, views):
        pairs = zip(views, reversed(self.targets(views)), strict=True)
        return sum(self.criterion(self.predictor(self(view)), target) for view, target in pairs) / 2


class DINO(WithTeacher):
    def __init__(self):
        super().__init__()
        self.head = modules.DINOProjectionHead(WIDTH, WIDTH, 8, 12, freeze_last_layer=1)
        teacher_head = modules.DINOProjectionHead(WIDTH, WIDTH, 8, 12)
        self.teacher = nn.Sequential(copy.deepcopy(self.backbone), teacher_head)
        utils.deactivate_requires_grad(self.teacher)
        self.criterion = loss.DINOLoss(output_dim=12, warmup_teacher_temp_epochs=1)

    def training_step(self, views):
        return self.criterion(self.targets(views), list(map(self, views)), epoch=self.current_epoch)

    def on_after_backward(self):
        self.head.cancel_last_layer_gradients(self.current_epoch)


class SwaV(Method):
    def __init__(self):
        super().__init__()
        self.head = modules.SwaVProjectionHead(WIDTH, WIDTH, 8)
        self.prototypes, self.criterion = modules.SwaVPrototypes(8, 6, n_steps_frozen_prototypes=3), loss.SwaVLoss()

    def training_step(self, views):
        self.prototypes.normalize()
        scores = [self.prototypes(nn.functional.normalize(self(view)), self.global_step) for view in views]
        return self.criterion(scores, [])
