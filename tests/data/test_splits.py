import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_finetune.data.splits import latest_rows, split_rows

FRACTIONS = (0.8, 0.1, 0.1)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 25)), max_size=60),
    fractions=st.sampled_from([FRACTIONS, (0.9, 0.1, 0), (0.9, 0, 0.1), (0.1, 0.45, 0.45), (1,), (0.98, 0.01, 0.01)]),
    seed=st.integers(0, 99),
)
def test_what_every_split_keeps(rows, fractions, seed):
    labels, groups = np.array(rows, dtype=int).reshape(-1, 2).T
    parts = split_rows(labels, fractions, seed=seed, groups=groups)
    assert sorted(np.concatenate(parts)) == list(range(len(rows)))
    assert all((np.diff(part) > 0).all() for part in parts)
    assert sum(len(set(groups[part])) for part in parts) == len(set(groups))
    assert set(labels[parts[0]]) == set(labels)
    has_spare_groups = len(set(groups)) >= max(len(set(labels)), 1) + len(fractions) - 1
    for part, fraction in zip(parts, fractions, strict=True):
        if has_spare_groups or not fraction:
            assert bool(len(part)) == bool(fraction)


def test_each_class_is_shared_out_to_the_row():
    labels = np.random.default_rng(0).choice(5, 5003, p=[0.02, 0.03, 0.07, 0.2, 0.68])
    for part, fraction in zip(split_rows(labels, FRACTIONS, seed=0), FRACTIONS, strict=True):
        assert np.abs(np.bincount(labels[part]) - fraction * np.bincount(labels)).max() <= 2


def test_many_tiny_classes_still_fill_the_parts():
    sizes = [len(part) for part in split_rows(np.arange(3000) // 3, FRACTIONS, seed=0)]
    assert sizes == pytest.approx([2400, 300, 300], abs=2)


def test_the_seed_alone_decides():
    labels, groups = np.arange(600) % 3, np.arange(600) // 2
    first, again, other = (split_rows(labels, FRACTIONS, seed=seed, groups=groups)[2] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert len(np.intersect1d(first, other)) < len(first) / 2


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "sizes", [[400, 200, 200, 200, 200, 200] + [4] * 120 + [1] * 20, [100] * 20, [1500] + [1] * 500]
)
def test_sizes_stay_near_the_fractions_with_huge_groups(seed, sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.random.default_rng(seed).choice(3, len(sizes), p=[0.1, 0.2, 0.7])[groups]
    parts = split_rows(labels, FRACTIONS, seed=seed, groups=groups)
    assert [len(part) / len(groups) for part in parts] == pytest.approx(FRACTIONS, abs=0.02)


@pytest.mark.parametrize("seed", range(10))
def test_huge_groups_leave_training_most_of_the_small_ones(seed):
    groups = np.repeat(np.arange(130), [200] * 10 + [2] * 120)
    labels = np.array([0] * 7 + [1, 1, 2] + [0, 0, 0, 1, 2, 3] * 20)[groups]
    parts = split_rows(labels, FRACTIONS, seed=seed, groups=groups)
    assert [len(part) for part in parts] == pytest.approx([1792, 224, 224], abs=4)
    assert len(set(groups[parts[0]])) > 100
    assert [np.bincount(labels[part]).argmax() for part in parts] == [0, 0, 0]


@pytest.mark.parametrize("fractions", [(), (0, 1), (1.1, -0.1), (1, float("nan"))])
def test_wrong_fractions(fractions):
    with pytest.raises(ValueError, match="fraction"):
        split_rows([0, 1], fractions, seed=0)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=60), pins=st.integers(0, 26)
)
def test_rows_that_must_train_do(rows, pins):
    labels, groups = np.array(rows).T
    parts = split_rows(labels, FRACTIONS, seed=0, groups=groups, for_training=groups < pins)
    assert sorted(np.concatenate(parts)) == list(range(len(rows)))
    assert (groups[np.concatenate(parts[1:])] >= pins).all() and set(labels[parts[0]]) == set(labels)


def test_a_new_class_beside_pinned_ones_is_shared_out_as_usual():
    labels = np.repeat([0, 1, 2], [500, 500, 100])
    parts = split_rows(labels, FRACTIONS, seed=0, for_training=(labels < 2) & (np.arange(1100) % 5 > 0))
    assert [np.bincount(labels[part]).tolist() for part in parts] == [[400, 400, 80], [50, 50, 10], [50, 50, 10]]


def test_equal_times_stay_together():
    times = np.array([3, 1, np.nan, 3, 2, 3, 1, 4])
    assert [times[latest_rows(times, count)].tolist() for count in (0, 0.1, 3, 99)] == [
        [],
        [4],
        [3, 3, 3, 4],
        [3, 3, 2, 3, 4],
    ]
