"""Splits by time, and seeded, stratified ones that keep copies on one side."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

# This many of the largest groups are placed one by one; the others are dealt out in bulk.
_MAX_LARGE_GROUPS = 5_000
_MAX_SWAPPED_GROUPS = 30
_UNPLACED = -1


def latest_rows(times: np.ndarray, count: float) -> np.ndarray:
    """For each row, whether it is among the latest `count` or so. None is if all have one time.

    Rows of equal time stay together, and a row with no time is never among them.
    """
    values, sizes = np.unique(times[~np.isnan(times)], return_counts=True)
    if len(values) < 2 or count == 0:
        return np.zeros(len(times), dtype=bool)
    from_here_on = sizes[::-1].cumsum()[::-1]
    return times >= values[1 + np.abs(from_here_on[1:] - count).argmin()]


def split_rows(
    label_ids: Sequence[int] | np.ndarray,
    fractions: Sequence[float],
    *,
    seed: int,
    groups: Sequence[int] | np.ndarray | None = None,
    for_training: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Sorted row numbers for each fraction, with each class shared out in those proportions.

    The first part is for training and gets every class. Rows with one key in `groups` stay in one part. A part whose
    fraction is above 0 is empty only if training needs every group that it could have. `for_training` says for each
    row whether it must be in the first part.
    """
    shares = np.asarray(fractions, dtype=float)
    if not (len(shares) and np.isfinite(shares).all() and shares[0] > 0 and (shares >= 0).all()):
        raise ValueError(f"The first fraction must be above 0 and no other below 0, not {list(fractions)}.")
    if groups is not None and len(groups) != len(label_ids):
        raise ValueError(f"There are {len(label_ids)} labels but {len(groups)} group keys.")
    if not len(label_ids):
        return [np.empty(0, dtype=np.int64) for _ in shares]

    class_of_row = np.unique(label_ids, return_inverse=True)[1]
    group_of_row = np.arange(len(class_of_row)) if groups is None else np.unique(groups, return_inverse=True)[1]
    # Numbering the groups at random is the shuffle: from here on, they are taken in order.
    rng = np.random.default_rng(seed)
    group_of_row = rng.permutation(int(group_of_row.max()) + 1)[group_of_row]

    placement = _Placement(class_of_row, group_of_row, shares / shares.sum())
    if for_training is not None:
        placement.pin_to_training(group_of_row[for_training])
    placement.reserve_each_class_for_training()
    placement.place_large_groups(rng)
    placement.deal_out_the_rest()
    placement.fill_empty_parts()
    part_of_row = placement.part_of_group[group_of_row]
    return [np.flatnonzero(part_of_row == part) for part in range(len(shares))]


def split_into_folds(label_ids: np.ndarray, count: int, *, seed: int, groups: np.ndarray | None) -> list[np.ndarray]:
    """Sorted row numbers for at most `count` parts, none empty. Each class is dealt out group by group, in turn."""
    group_of_row = np.arange(len(label_ids)) if groups is None else groups
    _, first, group_of_row, sizes = np.unique(group_of_row, return_index=True, return_inverse=True, return_counts=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), -sizes, label_ids[first]))
    fold_of_row = (order.argsort() % count)[group_of_row]
    return [np.flatnonzero(fold_of_row == fold) for fold in range(min(count, len(first)))]


class _Placement:
    """The part of each group, and the room in rows that each part has left for each class."""

    def __init__(self, class_of_row: np.ndarray, group_of_row: np.ndarray, shares: np.ndarray) -> None:
        class_sizes = np.bincount(class_of_row)
        self.shares = shares
        self.sizes = np.bincount(group_of_row)
        self.part_of_group = np.full(len(self.sizes), _UNPLACED, dtype=np.int16)
        self.is_pinned = np.zeros(len(self.sizes), dtype=bool)
        self.room = np.outer(class_sizes, shares)
        self.total_room = len(class_of_row) * shares
        # One text can occur with several labels. A cell is the rows of one class in one group; cells are by group.
        cells, self.cell_sizes = np.unique(group_of_row * len(class_sizes) + class_of_row, return_counts=True)
        self.cell_groups, self.cell_classes = np.divmod(cells, len(class_sizes))

    def pin_to_training(self, groups: np.ndarray) -> None:
        self.is_pinned[groups] = True
        self.part_of_group[groups] = 0
        taken = np.bincount(self.cell_classes, self.cell_sizes * self.is_pinned[self.cell_groups], len(self.room))
        self.room[:, 0] -= taken
        self.total_room[0] -= taken.sum()

    def reserve_each_class_for_training(self) -> None:
        # A random group each, unless it would overfill training: a stable sort puts those last, smallest first.
        excess = np.maximum(self.sizes[self.cell_groups] - self.total_room[0], 0)
        cells = np.lexsort((excess, self.cell_classes))
        first_of_class = np.searchsorted(self.cell_classes[cells], np.arange(len(self.room)))
        is_covered = np.zeros(len(self.room), dtype=bool)
        is_covered[self.cell_classes[self.is_pinned[self.cell_groups]]] = True
        for cell in cells[first_of_class]:
            if not is_covered[self.cell_classes[cell]]:
                group = self.cell_groups[cell]
                self._place(group, 0)
                is_covered[self.cell_classes[self._cells_of(group)]] = True

    def place_large_groups(self, rng: np.random.Generator) -> None:
        """Largest first, each in a random part that it fits, so that the small ones can even out the sizes."""
        candidates = np.flatnonzero((self.sizes > 1) & (self.part_of_group == _UNPLACED))
        largest = candidates[np.argsort(-self.sizes[candidates], kind="stable")[:_MAX_LARGE_GROUPS]]
        # A score would mean little if one text made up most of its rows.
        size_limit = self.shares * self.sizes.sum() / 4
        size_limit[0] = np.inf
        for group in largest:
            cells, size = self._cells_of(group), self.sizes[group]
            class_room = self.cell_sizes[cells] @ self.room[self.cell_classes[cells]] / size
            has_room = self.total_room >= size
            fits = has_room & (class_room >= self.cell_sizes[cells].max()) & (size_limit >= size)
            if fits.any():
                weights = class_room * fits
                part = rng.choice(len(weights), p=weights / weights.sum())
            elif has_room.any():
                part = int(np.where(has_room, class_room, -np.inf).argmax())
            else:
                part = int(np.where(self.shares > 0, self.total_room, -np.inf).argmax())
            self._place(group, part)
        huge = largest[self.sizes[largest] > size_limit[self.shares > 0].min()]
        self._swap_for_a_better_fit(huge[:_MAX_SWAPPED_GROUPS])

    def deal_out_the_rest(self) -> None:
        """Cut each class's groups into runs that match the room; what rounding leaves over passes to the next class."""
        groups = np.flatnonzero(self.part_of_group == _UNPLACED)
        classes = self.cell_classes[np.searchsorted(self.cell_groups, groups)]
        by_class = groups[np.argsort(classes, kind="stable")]
        runs = np.split(by_class, np.cumsum(np.bincount(classes, minlength=len(self.room)))[:-1])
        targets = self._targets(np.bincount(classes, weights=self.sizes[groups], minlength=len(self.room)))
        carried = np.zeros(len(self.shares))
        for label in sorted(np.unique(classes), key=lambda label: len(runs[label])):
            sizes = self.sizes[runs[label]]
            carried += targets[label]
            wanted = np.maximum(carried, 0) * (self.shares > 0) + 1e-9 * self.shares
            bounds = np.cumsum(wanted) / wanted.sum() * sizes.sum()
            parts = np.searchsorted(bounds, np.cumsum(sizes) - sizes / 2)
            self.part_of_group[runs[label]] = parts
            carried -= np.bincount(parts, weights=sizes, minlength=len(self.shares))

    def fill_empty_parts(self) -> None:
        for part in np.flatnonzero(self.shares > 0):
            group_counts = np.bincount(self.part_of_group, minlength=len(self.shares))
            if group_counts[part]:
                continue
            in_training = self.part_of_group[self.cell_groups] == 0
            training_groups_of_class = np.bincount(self.cell_classes[in_training], minlength=len(self.room))
            can_move = (group_counts[self.part_of_group] > 1) & ~self.is_pinned
            can_move[self.cell_groups[in_training & (training_groups_of_class[self.cell_classes] == 1)]] = False
            if can_move.any():
                self.part_of_group[np.where(can_move, self.sizes, np.inf).argmin()] = part

    def _swap_for_a_better_fit(self, groups: np.ndarray) -> None:
        """The last huge group to be placed gets whatever room is left, even if a rare class then fills a small part."""
        misfit = self._misfit()
        for one, other in combinations(groups, 2):
            self._swap(one, other)
            if (after := self._misfit()) < misfit - 1e-6:
                misfit = after
            else:
                self._swap(one, other)

    def _misfit(self) -> float:
        squares = (self.room**2).sum(axis=0) + 2 * self.total_room**2
        return float((squares / np.maximum(self.shares, 1e-9)).sum())

    def _swap(self, one: int, other: int) -> None:
        parts = self.part_of_group[[one, other]]
        self._place(one, parts[1])
        self._place(other, parts[0])

    def _targets(self, rows_of_class: np.ndarray) -> np.ndarray:
        """The room, scaled in turns until each class adds up to its remaining rows, and each part to its room."""
        floor = 1e-6 * self.shares
        targets = np.maximum(self.room, floor)
        for _ in range(20):
            targets *= np.maximum(self.total_room, floor) / np.maximum(targets.sum(axis=0), 1e-30)
            targets *= (rows_of_class / np.maximum(targets.sum(axis=1), 1e-30))[:, None]
        return targets

    def _cells_of(self, group: int) -> slice:
        return slice(*np.searchsorted(self.cell_groups, [group, group + 1]))

    def _place(self, group: int, part: int) -> None:
        cells = self._cells_of(group)
        for changed, sign in ((self.part_of_group[group], 1), (part, -1)):
            if changed != _UNPLACED:
                self.room[self.cell_classes[cells], changed] += sign * self.cell_sizes[cells]
                self.total_room[changed] += sign * self.sizes[group]
        self.part_of_group[group] = part
