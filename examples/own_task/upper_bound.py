"""A task of your own is one class and one config. From this folder:

PYTHONPATH=. lightning-finetune --config-dir conf +experiment=upper_bound data.path=tickets.csv
"""

from dataclasses import dataclass

import numpy as np

from lightning_finetune.tasks import Regression, Score


@dataclass(frozen=True)
class UpperBound(Regression):
    """A number that the true one stays under in nine rows of ten, such as the hours that a ticket will take."""

    score_names: tuple = ("loss", "covered")
    share: float = 0.9

    name = "upper_bound"

    def pinball(self, errors):
        return errors.clip(min=0) * (1 - self.share) - errors.clip(max=0) * self.share

    def row_losses(self, outputs, targets):
        return self.pinball(outputs[:, 0] - targets)

    def known_scores(self):
        def loss(targets, estimates):
            return float(self.pinball(estimates - targets).mean() / self.deviation)

        return {
            "loss": Score("pinball loss", loss, higher_is_better=False),
            "covered": Score("covered", lambda targets, estimates: float(np.mean(targets <= estimates))),
        }
