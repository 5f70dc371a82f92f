"""A tag for each word, scored and answered as spans."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_finetune.errors import DataError
from lightning_finetune.markup import table
from lightning_finetune.reading import lists
from lightning_finetune.reading.cells import is_number, tidy
from lightning_finetune.reading.spans import OUTSIDE, Span, bio_tags, has_outside, scheme_of, spans_of
from lightning_finetune.tasks import classes
from lightning_finetune.tasks.base import Estimator, Objection, Prediction, Task, ragged
from lightning_finetune.tasks.calibration import NO_CALIBRATION, Calibration, Learned, class_loss, fit_calibration
from lightning_finetune.tasks.labels import LabelColumn, LabelStyle, in_order, one_spelling
from lightning_finetune.tasks.linear import classifiers, strengths
from lightning_finetune.tasks.scores import Score, Tally, log_loss, softmax
from lightning_finetune.tasks.sections import (
    Pipeline,
    Sections,
    Tested,
    abstaining,
    counts_by_split,
    mistakes,
    note,
    per_label,
    reliability,
)
from lightning_finetune.wording import listing

if TYPE_CHECKING:
    from torch import Tensor

# The target of a token that the loss leaves out.
IGNORED = -100
# Raw text may be cut into words elsewhere, so a word's later tokens learn too. At full weight, those of URLs and the
# like would drown the first tokens, which give the answers.
_WEIGHT_OF_LATER_TOKENS = 0.05
# Most words are in no span. At full weight they teach a model to miss far more spans than it makes up.
_WEIGHT_OF_OUTSIDE = 0.5

_tidy_tag = lru_cache(maxsize=4096)(tidy)
_MOST_SPANS_SHOWN = 8

# For the model card: the same steps as in data/text/words.py.
_CARD_CODE = '''\
from bisect import bisect_left
from itertools import accumulate

from tokenizers import Regex, pre_tokenizers
from transformers import pipeline

model = pipeline("token-classification", $folder, device="cpu")
cutter = pre_tokenizers.Split(Regex(model.model.config.word_pattern), "removed", invert=True)


def tags_of(words):
    """A word gets the tag of its first token. A long text goes through the model in overlapping windows."""
    text, starts = " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]
    tokens = model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    cuts = [0, *(end for _, end in tokens["offset_mapping"][:-1]), len(text)]
    count, room = len(cuts) - 1, model.tokenizer.model_max_length - model.tokenizer.num_special_tokens_to_add()
    margin, tags = (room // 4 if count > room else 0), {}
    for own in range(0, count, room - 2 * margin):
        places = own - margin, own, own + room - 2 * margin, own + room - margin
        start, own_start, own_end, end = (cuts[min(max(place, 0), count)] for place in places)
        for token in model(text[start:end], ignore_labels=[]):
            at = bisect_left(starts, start + token["end"]) - 1
            if at >= 0 and own_start <= starts[at] < own_end and start + token["start"] < starts[at + 1] - 1:
                tags.setdefault(at, token["entity"])
    return [tags.get(at, "O") for at in range(len(words))]


def answer(text):
    words, spans, inside = cutter.pre_tokenize_str(text), [], None
    for (_, (start, end)), tag in zip(words, tags_of([word for word, _ in words])):
        if tag == inside:
            spans[-1].update(end=end, text=text[spans[-1]["start"] : end])
        elif tag != "O":
            spans.append({"label": tag[2:], "start": start, "end": end, "text": text[start:end]})
        inside = "I" + tag[1:]
    return $answer


print(answer($row))'''


def tags_in(cell: str) -> list[str]:
    """The tags of a cell that holds a list, or tags between spaces or commas."""
    items = lists.items_of(cell)
    return [_tidy_tag(tag) for tag in (cell.replace(",", " ").split() if items is None else items)]


def continuing(tag_ids: np.ndarray) -> np.ndarray:
    """For each tag, the one that goes on with it: I- for B-."""
    return tag_ids + (tag_ids > 0) * (tag_ids % 2)


def _spans_in_text(task: "Tagging", estimate: np.ndarray, row: Any) -> list[dict[str, Any]]:
    """`row` has the `text`, and the `starts` and `ends` of its words."""
    found = []
    for label, first, after in task.spans(estimate.argmax(1)):
        start, end = int(row.starts[first]), int(row.ends[after - 1])
        found.append({"label": label, "start": start, "end": end, "text": row.text[start:end]})
    return found


@dataclass(frozen=True)
class Tagging(Task):
    """`labels` are O, and then B- and I- of each kind of span. A row's target and estimate have a line per word."""

    score_names: Sequence[str] = ("span_f1", "loss")

    name = "tagging"
    meaning = "each word of a text has a tag"
    unit = "word"
    enough_steps = 600
    pipeline = Pipeline(
        None,
        "spans",
        _CARD_CODE,
        "token-classification",
        limits=[
            "The scores are those of the code above. The pipeline alone comes closest with "
            'aggregation_strategy="first", but it cuts words in its own way, and drops the end of a long text.'
        ],
        reference=_spans_in_text,
    )

    @property
    def kinds(self) -> list[str]:
        return [label.removeprefix("B-") for label in self.labels[1::2]]

    @classmethod
    def screen(cls, sample: Sequence[str]) -> Objection:
        def objection(cell: str) -> str | None:
            if lists.is_enclosed(cell) and lists.items_of(cell) is None:
                return f"the tags {cell.strip()!r:.40} are not a plain list with a tag for each word"
            tags = tags_in(cell)
            return None if tags and all(tags) else "a tag is blank"

        return objection

    @classmethod
    def style_of(cls, column: LabelColumn) -> LabelStyle:
        tags = column.mapped(tags_in).counts
        style = column.style.filled(runs_join=has_outside(tags))
        # Beside other punctuation, as in a file that teaches where it belongs, "?" is a tag.
        marks = ("-1", "-100") if tags.keys() & set(".,!;:") else ("?", "-1", "-100")
        return style.filled(unlabelled=[mark for mark in marks if style.runs_join and mark not in (style.names or ())])

    @classmethod
    def parts(cls, cell: str, style: LabelStyle) -> set[str]:
        return set(tags_in(cell))

    @classmethod
    def settle(cls, column: LabelColumn) -> Mapping[str, str]:
        tags_of_cell = {cell: tags_in(cell) for cell in column.counts}
        distinct = {tag for tags in tags_of_cell.values() for tag in tags}
        if all(map(is_number, distinct)) and not distinct <= {"0", "1"}:
            raise DataError(
                f"{column} has numbers for tags ({listing(in_order(distinct))}), which do not say where a span starts "
                "or which words are outside of one.\nGive their names in order: 'data.tag_names=[O,B-person,I-person]'."
            )
        scheme = scheme_of(distinct, runs_join=bool(column.style.runs_join), kinds=column.style.names or ())
        spans = {cell: spans_of(tags, scheme) for cell, tags in tags_of_cell.items()}
        usual = one_spelling(column.mapped(lambda cell: (span.label for span in spans[cell])))
        return {
            cell: json.dumps(bio_tags([span._replace(label=usual[span.label]) for span in spans[cell]], len(tags)))
            for cell, tags in tags_of_cell.items()
        }

    @classmethod
    def names_of(cls, labels: Iterable[str]) -> list[str]:
        return in_order(tag[2:] for label in labels for tag in json.loads(label) if tag != OUTSIDE)

    @classmethod
    def from_labels(cls, column: LabelColumn) -> "Tagging":
        return cls([OUTSIDE]).with_names(cls.names_of(column.counts))

    def stored_style(self, config: Mapping[str, Any]) -> LabelStyle:
        return super().stored_style(config).filled(names=self.kinds)

    def with_names(self, names: Sequence[str]) -> "Tagging":
        return replace(self, labels=[*self.labels, *(f"{position}-{kind}" for kind in names for position in "BI")])

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        id_of_tag = {tag: index for index, tag in enumerate(self.labels)}
        return ragged([np.array([id_of_tag[tag] for tag in json.loads(label)]) for label in labels])

    def span_counts(self, targets: np.ndarray) -> np.ndarray:
        """For each row, how many spans it has of each kind."""
        counts = [np.bincount(target, minlength=len(self.labels))[1::2] for target in targets]
        return np.array(counts, dtype=np.int64).reshape(len(targets), len(self.kinds))

    def require_learnable(self, targets: np.ndarray, column: LabelColumn) -> None:
        if not self.span_counts(targets).any():
            raise DataError(f"{column} has no tag but O. Name another one with data.label_column=NAME.")

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return classes.rarest_of_each_row(self.span_counts(targets) > 0)

    def check_splits(self, targets: Mapping[str, np.ndarray]) -> None:
        counts = {split: self.span_counts(each).sum(0) for split, each in targets.items()}
        classes.check_coverage(self.kinds, counts, unit="spans")

    def first_outputs(self, training_targets: np.ndarray) -> np.ndarray:
        return np.log(self.constant_estimate(training_targets))

    def loss_targets(self, targets: np.ndarray) -> np.ndarray:
        """For each word, the tag of its first token and that of its later tokens, which go on with the span.

        The latter are counted on from the last label, so that the loss can tell them apart.
        """
        return ragged([np.stack([target, continuing(target) + len(self.labels)], axis=1) for target in targets])

    def row_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        is_later = targets >= len(self.labels)
        is_first = (targets != IGNORED) & ~is_later
        tags = targets.where(~is_later, targets - len(self.labels))
        losses = cross_entropy(outputs.flatten(0, 1), tags.flatten(), ignore_index=IGNORED, reduction="none")
        weights = (is_first + _WEIGHT_OF_LATER_TOKENS * is_later) * (1 - (1 - _WEIGHT_OF_OUTSIDE) * (tags == 0))
        return (losses.view_as(targets) * weights).sum(dim=1) / is_first.sum(dim=1).clamp(min=1)

    def estimates(self, outputs: np.ndarray) -> np.ndarray:
        return ragged([softmax(words) for words in outputs])

    def calibrated(self, targets: np.ndarray, outputs: np.ndarray, learned: Learned) -> tuple["Tagging", Calibration]:
        """Only a factor. Offsets would change the likeliest tag, which is all that transformers' pipeline gives."""
        if len(targets) == 0 or type(self).estimates is not Tagging.estimates:
            return self, NO_CALIBRATION
        return self, fit_calibration(
            class_loss, np.concatenate(list(outputs)), np.concatenate(list(targets)), None, learned
        )

    def stacked(self, estimates: Sequence[Any]) -> np.ndarray:
        return ragged(estimates)

    def probabilities(self, estimates: Iterable[Any]) -> np.ndarray:
        return ragged(list(estimates))

    def spans(self, tag_ids: np.ndarray) -> list[Span]:
        return spans_of([self.labels[index] for index in tag_ids], self._scheme)

    @cached_property
    def _scheme(self) -> dict[str, tuple[str, str]]:
        return {tag: (tag[0], tag[2:]) for tag in self.labels}

    def answer(self, estimate: np.ndarray, row: Any) -> Prediction:
        return Prediction(_spans_in_text(self, estimate, row), float(estimate.max(1).min(initial=1)))

    def label_cell(self, label: str, target: np.ndarray, row: Any) -> str:
        return self.as_cell(_spans_in_text(self, target[:, None] == np.arange(len(self.labels)), row))

    def doubts(self, targets: np.ndarray, estimates: np.ndarray) -> np.ndarray:
        def doubt(tags: np.ndarray, lines: np.ndarray) -> float:
            if self.spans(tags) == self.spans(lines.argmax(1)):
                return 0.0
            return float(1 - lines[np.arange(len(tags)), tags].min())

        return np.array(list(map(doubt, targets, estimates)))

    def probability_columns(self) -> list[str]:
        return ["words", *super().probability_columns()]

    def probability_cells(self, estimate: np.ndarray, row: Any) -> list[str]:
        return list(map(self.as_cell, [row.words, *estimate.round(6).T.tolist()]))

    def tally(self, targets: np.ndarray, estimates: np.ndarray) -> Tally:
        """A span is right if its kind and both its ends are."""
        right, predicted, true = Counter[str](), Counter[str](), Counter[str]()
        for target, estimate in zip(targets, estimates, strict=True):
            wanted, found = set(self.spans(target)), set(self.spans(estimate.argmax(1)))
            for counts, spans in ((right, wanted & found), (predicted, found), (true, wanted)):
                counts.update(span.label for span in spans)
        return Tally(*(np.array([counts[kind] for kind in self.kinds]) for counts in (right, predicted, true)))

    def known_scores(self) -> Mapping[str, Score]:
        def loss(targets: np.ndarray, estimates: np.ndarray) -> float:
            return log_loss(np.concatenate(list(targets)), np.concatenate(list(estimates)))

        return {
            "span_f1": Score("span F1", lambda *pair: self.tally(*pair).micro_f1()),
            "loss": Score("log loss", loss, higher_is_better=False),
        }

    def complaint(self, estimates: np.ndarray) -> str | None:
        finds_any = any(estimate.argmax(1).any() for estimate in estimates)
        return None if finds_any else "The model finds no span in any test row."

    def constant_estimates(self, training_targets: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.repeated(self.constant_estimate(training_targets), targets)

    def constant_estimate(self, training_targets: np.ndarray) -> np.ndarray:
        counts = np.bincount(np.concatenate(list(training_targets)), minlength=len(self.labels)) + 1
        return counts / counts.sum()

    def repeated(self, estimate: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return ragged([np.tile(estimate, (len(target), 1)) for target in targets])

    def linear_models(self, features: Any, targets: np.ndarray, settings: Sequence[Any]) -> Iterator[Estimator]:
        """Here features are a matrix with a line per word, and the number of words in each row."""

        def by_row(model: Estimator) -> Estimator:
            return lambda other: ragged(np.split(model(other[0]), np.cumsum(other[1])[:-1]))

        unweighted = [{"C": strength} for strength in strengths(settings)]
        return map(by_row, classifiers(features[0], np.concatenate(list(targets)), len(self.labels), unweighted))

    def facts(self, targets: np.ndarray) -> dict[str, Any]:
        spans = dict(zip(self.kinds, self.span_counts(targets).sum(0).tolist(), strict=True))
        return {"classes": spans, "words": sum(map(len, targets))}

    def describe(self, targets: np.ndarray) -> str:
        return f"{self.span_counts(targets).sum():,} spans of {listing(self.kinds)}."

    def sections(self, tested: Tested) -> Sections:
        true = [set(self.spans(target)) for target in tested.targets]
        found = [set(self.spans(estimate.argmax(1))) for estimate in tested.estimates]
        faults = np.array([len(wanted ^ given) for wanted, given in zip(true, found, strict=True)])
        order = np.argsort(-faults, kind="stable")
        counts = counts_by_split("spans", tested, lambda targets: self.span_counts(targets).sum(0))
        tags, lines = np.concatenate(list(tested.targets)), np.concatenate(list(tested.estimates))

        def worded(at: int, spans: set[Span]) -> str:
            row, some = tested.understood(at), sorted(spans, key=lambda span: span.start)[:_MOST_SPANS_SHOWN]
            return "; ".join(
                f"{row.text[row.starts[start] : row.ends[end - 1]]:.80} ({label})" for label, start, end in some
            )

        def cells(at: int) -> list[Any]:
            return [tested.shown(at), worded(at, true[at] - found[at]), worded(at, found[at] - true[at])]

        return {
            "Kinds of span, the worst first": [
                *per_label("kind", self.kinds, self.tally(tested.targets, tested.estimates), counts),
                note("A span is right if its kind and both its ends are."),
            ],
            "What became of the true spans": [table(["", "spans"], _fates(true, found))],
            "Rows with the most mistakes": mistakes(
                ["row", "missed", "wrongly found"], order[faults[order] > 0], cells
            ),
            "Abstaining": abstaining(
                "share all right", self.confidences(tested.estimates, tested.understood), faults == 0
            ),
            "Probabilities": reliability("a word's likeliest tag", "words", lines.max(1), lines.argmax(1) == tags),
        }


def _fates(true: list[set[Span]], found: list[set[Span]]) -> list[list[str]]:
    fates = Counter(_fate(span, given) for wanted, given in zip(true, found, strict=True) for span in wanted)
    return [[fate, f"{count:,}"] for fate, count in fates.most_common()]


def _fate(span: Span, found: set[Span]) -> str:
    if span in found:
        return "found"
    if any((other.start, other.end) == (span.start, span.end) for other in found):
        return "found, as another kind"
    if any(other.start < span.end and span.start < other.end for other in found):
        return "found, with other ends"
    return "missed"
