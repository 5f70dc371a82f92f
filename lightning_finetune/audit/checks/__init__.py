"""Small separate checks for faults that train on without a word. A new one is a file in a room, and a line in `ALL`."""

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.data.class_order import ClassOrder
from lightning_finetune.audit.checks.data.input_statistics import InputStatistics
from lightning_finetune.audit.checks.data.validation_leak import ValidationLeak
from lightning_finetune.audit.checks.data.workers_repeat import WorkersRepeat
from lightning_finetune.audit.checks.loss.broadcast import Broadcast
from lightning_finetune.audit.checks.loss.end_token_masked import EndTokenMasked
from lightning_finetune.audit.checks.loss.kl_div_input import KlDivInput
from lightning_finetune.audit.checks.loss.label_range import LabelRange
from lightning_finetune.audit.checks.loss.language_model_targets import DecoderFedSource, UnshiftedLabels
from lightning_finetune.audit.checks.loss.no_labels import NoLabels
from lightning_finetune.audit.checks.loss.padding_in_loss import PaddingInLoss
from lightning_finetune.audit.checks.loss.probabilities_as_logits import ProbabilitiesAsLogits
from lightning_finetune.audit.checks.loss.relu_on_logits import ReluOnLogits
from lightning_finetune.audit.checks.loss.shifted_twice import ShiftedTwice
from lightning_finetune.audit.checks.model.in_place import InPlace
from lightning_finetune.audit.checks.model.modes_in_validation import ModesInValidation
from lightning_finetune.audit.checks.model.padding_masks import MaskInverted, PaddingUnmasked
from lightning_finetune.audit.checks.model.rnn_in_fp16 import RnnInFp16
from lightning_finetune.audit.checks.model.rows_mix import RowsMix
from lightning_finetune.audit.checks.model.training_in_eval import TrainingInEval
from lightning_finetune.audit.checks.updates.clip_before_unscale import ClipBeforeUnscale
from lightning_finetune.audit.checks.updates.drifted_replicas import DriftedReplicas
from lightning_finetune.audit.checks.updates.half_weights import HalfWeights
from lightning_finetune.audit.checks.updates.idle_rate import IdleRate
from lightning_finetune.audit.checks.updates.never_zeroed import NeverZeroed
from lightning_finetune.audit.checks.updates.non_finite import NonFinite
from lightning_finetune.audit.checks.updates.plateau_direction import PlateauDirection
from lightning_finetune.audit.checks.updates.schedule_not_stepped import ScheduleNotStepped
from lightning_finetune.audit.checks.updates.unapplied_gradients import UnappliedGradients
from lightning_finetune.audit.findings import NO_GRADIENT, NOT_IN_OPTIMIZER, NOTHING_CHECKED, STALE_TENSOR

ALL: list[type[Check]] = [
    Broadcast,
    ClassOrder,
    ClipBeforeUnscale,
    DecoderFedSource,
    DriftedReplicas,
    EndTokenMasked,
    HalfWeights,
    IdleRate,
    InPlace,
    InputStatistics,
    KlDivInput,
    LabelRange,
    MaskInverted,
    ModesInValidation,
    NeverZeroed,
    NoLabels,
    NonFinite,
    PaddingInLoss,
    PaddingUnmasked,
    PlateauDirection,
    ProbabilitiesAsLogits,
    ReluOnLogits,
    RnnInFp16,
    RowsMix,
    ScheduleNotStepped,
    ShiftedTwice,
    TrainingInEval,
    UnappliedGradients,
    UnshiftedLabels,
    ValidationLeak,
    WorkersRepeat,
]
NAMES = sorted([NO_GRADIENT, NOT_IN_OPTIMIZER, NOTHING_CHECKED, STALE_TENSOR, *(check.name for check in ALL)])
