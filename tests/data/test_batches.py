import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_finetune.data.batches import TrainingPlan

small = st.integers(1, 5)


def plan_of(count, batch_size, accumulation, grouped, seed=0):
    random = np.random.default_rng(0)
    weights, lengths = random.uniform(1, 5, 2 * count), random.integers(1, 200, 2 * count)
    return TrainingPlan(np.arange(count) * 2, weights, batch_size, accumulation, seed, lengths if grouped else None)


@settings(deadline=None, derandomize=True)
@given(count=st.integers(1, 60), batch_size=small, accumulation=small, world_size=small, grouped=st.booleans())
def test_any_layout_gives_each_step_the_weighted_mean_of_the_same_rows(
    count, batch_size, accumulation, world_size, grouped
):
    plan, whole = (
        plan_of(count, batch_size, accumulation, grouped),
        plan_of(count, batch_size * accumulation, 1, grouped),
    )
    assert -(-len(plan) // accumulation) == len(whole)
    assert sorted(row for step in range(len(whole)) for row in whole.batch(3, step)) == list(plan.rows)

    for step in range(len(whole)):
        weight_of_row = np.zeros(2 * count)
        for index in range(step * accumulation, min((step + 1) * accumulation, len(plan))):
            for rank in range(world_size):
                share = plan.share(3, index, rank, world_size)
                assert len(share.rows) > 0
                # DDP averages over the processes, and Lightning divides by the accumulation.
                np.add.at(weight_of_row, share.rows, share.weights / world_size / accumulation)
        rows, expected = whole.batch(3, step), np.zeros(2 * count)
        expected[rows] = plan.row_weights[rows] / plan.row_weights[rows].sum()
        assert weight_of_row == pytest.approx(expected, abs=1e-6)


def test_the_order_changes_with_the_epoch_and_the_seed_alone():
    plan = plan_of(100, 10, 1, grouped=False)
    first = plan.batch(0, 0).tolist()
    assert plan.batch(1, 0).tolist() != first != plan_of(100, 10, 1, grouped=False, seed=1).batch(0, 0).tolist()
    assert plan.batch(0, 0).tolist() == first


def test_grouping_by_length_cuts_the_padding_and_keeps_the_steps_shuffled():
    plan = plan_of(3200, 32, 1, grouped=True)
    widths = np.array([plan.lengths[plan.batch(0, index)].max() for index in range(len(plan))])
    assert widths.sum() * 32 < 1.05 * plan.lengths[plan.rows].sum()
    assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.3
