"""How much of a score is the luck of its rows, by drawing them again."""

import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from lightning_finetune.tasks.base import Task, are_finite
from lightning_finetune.tasks.classification import Classification
from lightning_finetune.tasks.scores import Tally
from lightning_finetune.tasks.tagging import Tagging

# The headline score of the rows at these places.
Scorer = Callable[[np.ndarray], float | None]

_DRAWS = 1000
# Of more rows a draw takes this many, and the spread is scaled to all.
_MOST_ROWS_PER_DRAW = 5000
_DRAWS_OF_A_LEAD = 300
# Fewer rows could all fall to one side by chance. More no longer narrow the margin.
_FEWEST_DIFFERING, _MOST_DIFFERING = 6, 200


class Lead(NamedTuple):
    """How much better one model's headline score is than another's, and how much of that could be chance."""

    value: float
    margin: float

    @property
    def outcome(self) -> str:
        return "ties" if abs(self.value) <= self.margin else "beats" if self.value > 0 else "loses"


def intervals(task: Task, targets: np.ndarray, estimates: np.ndarray) -> dict[str, list[float] | None]:
    """The 95% interval of the headline score, under its name."""
    name, rows = task.score_names[0], len(targets)
    value = task.score(targets, estimates)[name]
    if value is None or rows < 2 or not len(draws := _draws(_scorer(task, targets, estimates), rows)):
        return {name: None}
    if value == 1 and task.scores[name].higher_is_better:
        # No draw has a mistake. This is the lowest rate of right answers that could well give none.
        return {name: [0.025 ** (1 / rows), 1.0]}
    ends = (value + _spread(draws, rows, [0.025, 0.975])).clip(min(draws.min(), value), max(draws.max(), value))
    return {name: ends.tolist()}


def is_surely_worse(task: Task, targets: np.ndarray, estimates: np.ndarray, *, than: np.ndarray) -> bool:
    """Whether the headline score is behind on these rows by more than chance would put it, 19 times in 20."""
    if not are_finite(estimates):
        return True
    count, random = len(targets), np.random.default_rng(0)
    scorer = _scorer(task, np.concatenate([targets, targets]), np.concatenate([estimates, than]))
    sign = 1 if task.scores[task.score_names[0]].higher_is_better else -1

    def fall(is_swapped: np.ndarray) -> float:
        """If the two are equally good, it makes no difference which of them answered a row."""
        new, old = (scorer(np.arange(count) + count * second) for second in (is_swapped, ~is_swapped))
        return 0.0 if new is None or old is None else sign * (old - new)

    seen = fall(np.zeros(count, dtype=bool))
    return bool(np.mean([fall(random.random(count) < 0.5) >= seen for _ in range(_DRAWS)]) < 0.05)


def lead(targets: np.ndarray, ours: tuple[Task, np.ndarray], theirs: tuple[Task, np.ndarray]) -> Lead | None:
    """A paired test at 95%: each draw scores both on the same rows. Each has its estimates, and its own choices."""
    from scipy import stats

    task, count = ours[0], len(targets)
    sign = 1 if task.scores[task.score_names[0]].higher_is_better else -1
    scorers = [_scorer(each, targets, estimates) for each, estimates in (ours, theirs)]

    def difference(rows: np.ndarray) -> float | None:
        first, second = (scorer(rows) for scorer in scorers)
        return None if first is None or second is None else sign * (first - second)

    if (value := difference(np.arange(count))) is None:
        return None
    # Only the rows on which they differ tell them apart, so those count as the sample of Student's t.
    single_rows = np.random.default_rng(0).permutation(count)[:_MOST_ROWS_PER_DRAW, None]
    found = len(list(islice((rows for rows in single_rows if difference(rows) != 0), _MOST_DIFFERING)))
    differing = found * count / len(single_rows)
    if differing < _FEWEST_DIFFERING or len(draws := _draws(difference, count, _DRAWS_OF_A_LEAD)) < 2:
        return Lead(value, math.inf)
    deviation = draws.std() * math.sqrt(len(single_rows) / count * differing / (differing - 1))
    return Lead(value, float(stats.t.ppf(0.975, differing - 1) * deviation))


def _draws(scorer: Scorer, rows: int, count: int = _DRAWS) -> np.ndarray:
    random = np.random.default_rng(0)
    values = (scorer(random.integers(rows, size=min(rows, _MOST_ROWS_PER_DRAW))) for _ in range(count))
    return np.array([value for value in values if value is not None])


def _spread(draws: np.ndarray, rows: int, shares: list[float]) -> np.ndarray:
    """Around the median, since a mean over rare classes is not the same in a draw as in all rows."""
    return (np.quantile(draws, shares) - np.median(draws)) * np.sqrt(min(rows, _MOST_ROWS_PER_DRAW) / rows)


def _scorer(task: Task, targets: np.ndarray, estimates: np.ndarray) -> Scorer:
    """Where finding the answers is most of a score's cost, that is done once for all draws."""
    name = task.score_names[0]
    if isinstance(task, Tagging) and name == "span_f1":
        per_row = np.array([task.tally(targets[at : at + 1], estimates[at : at + 1]) for at in range(len(targets))])
        return lambda rows: Tally(*per_row[rows].sum(0)).micro_f1()
    if isinstance(task, Classification) and name == "macro_f1":
        predicted = task.decisions(estimates)
        return lambda rows: task.tally_of_answers(targets[rows], predicted[rows]).macro_f1()
    measure = task.scores[name].measure
    return lambda rows: measure(targets[rows], estimates[rows])
