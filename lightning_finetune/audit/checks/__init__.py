"""Small separate checks for faults that train on without a word. A new one is a file in a room, and a line in `ALL`."""

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.loss.broadcast import Broadcast
from lightning_finetune.audit.checks.loss.label_range import LabelRange
from lightning_finetune.audit.checks.loss.language_model_targets import DecoderFedSource, UnshiftedLabels
from lightning_finetune.audit.checks.loss.probabilities_as_logits import ProbabilitiesAsLogits
from lightning_finetune.audit.checks.model.in_place import InPlace
from lightning_finetune.audit.checks.model.modes_in_validation import ModesInValidation
from lightning_finetune.audit.checks.model.rnn_in_fp16 import RnnInFp16
from lightning_finetune.audit.checks.updates.drifted_replicas import DriftedReplicas
from lightning_finetune.audit.checks.updates.half_weights import HalfWeights
from lightning_finetune.audit.checks.updates.idle_rate import IdleRate
from lightning_finetune.audit.checks.updates.never_zeroed import NeverZeroed
from lightning_finetune.audit.checks.updates.non_finite import NonFinite
from lightning_finetune.audit.checks.updates.unapplied_gradients import UnappliedGradients
from lightning_finetune.audit.findings import NO_GRADIENT, NOT_IN_OPTIMIZER, NOTHING_CHECKED, STALE_TENSOR

ALL: list[type[Check]] = [
    Broadcast,
    DecoderFedSource,
    DriftedReplicas,
    HalfWeights,
    IdleRate,
    InPlace,
    LabelRange,
    ModesInValidation,
    NeverZeroed,
    NonFinite,
    ProbabilitiesAsLogits,
    RnnInFp16,
    UnappliedGradients,
    UnshiftedLabels,
]
NAMES = sorted([NO_GRADIENT, NOT_IN_OPTIMIZER, NOTHING_CHECKED, STALE_TENSOR, *(check.name for check in ALL)])
