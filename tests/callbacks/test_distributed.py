"""The callbacks under DDP and FSDP2 on two gloo processes, each compared with a hand-written loop in one."""

import json

import pytest

from tests.forks import run_ranks

pytestmark = pytest.mark.slow

UNDER_BOTH = [
    "unfreezing",
    "unfreezing_resumed",
    "unfreezing_by_another_callback",
    "nan_on_one_rank",
    "penalty_norm_and_clipping",
    "fused_clipping_in_each_precision",
    "overflow_on_one_rank",
    "unused_parts",
    "inference_tensors",
    "cut_off_part",
    "own_loss_weighs_each_label_alike",
]
SCENARIOS = {
    "ddp": [
        *UNDER_BOTH,
        "part_used_by_one_rank",
        "drifting_replicas",
        "no_barrier_in_a_step",
        "watch_in_a_plain_loop",
        "an_export_that_outlasts_the_timeout",
    ],
    "fsdp2": [*UNDER_BOTH, "unfreezing_shards_that_compute_in_bf16", "an_rnn_that_moves_its_weights"],
}


def launch(strategy, folder, scenarios):
    return run_ranks("tests.callbacks.on_two_ranks", strategy, folder, *scenarios, logs=folder)


@pytest.mark.parametrize("strategy", SCENARIOS)
def test_scenarios(strategy, tmp_path):
    """One pair of processes runs them all, because starting it takes longer than they do."""
    for rank, (status, log) in enumerate(launch(strategy, tmp_path, SCENARIOS[strategy])):
        assert status == 0, log
        failures = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert list(failures) == SCENARIOS[strategy]
        assert not any(failures.values()), f"rank {rank}\n" + "\n".join(filter(None, failures.values()))


@pytest.mark.parametrize("strategy", SCENARIOS)
def test_an_error_on_one_rank_ends_both(strategy, tmp_path):
    (first_status, _), (second_status, second_log) = launch(strategy, tmp_path, ["crash_on_one_rank"])
    assert first_status != 0
    assert second_status != 0
    assert "'net.middle.rows[0]' keeps a view" in second_log
