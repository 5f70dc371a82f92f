import os
import subprocess
import sys
import threading

import pytest
import torch

from lightning_finetune.run.machine import busy_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long a thread queued")


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_idle_threads_are_held_from_a_busy_look_to_a_free_one(monkeypatch):
    before, is_holding = threading.active_count(), []

    def shares(ended):
        for share in [0.0, 0.2, 0.5, 0.9, 0.2, 0.05, 0.2, 0.5]:
            yield share
            is_holding.append(threading.active_count() > before + 1)

    monkeypatch.setattr(busy_cores, "_queueing_shares", shares)
    with busy_cores.sharing_busy_cores():
        pass
    assert is_holding == [False, False, True, True, True, False, False, True]
    assert threading.active_count() == before


def test_idle_threads_change_no_result_and_draw_no_random_number():
    def compute():
        torch.manual_seed(0)
        rows = torch.randn(600, 400)
        return (rows.T @ rows).sum()

    alone = compute()
    state = torch.get_rng_state()
    with busy_cores._more_threads_than_cores():
        assert torch.get_rng_state().equal(state) and compute().equal(alone)


def test_a_wait_policy_of_the_user_is_left_alone(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    before = threading.active_count()
    with busy_cores.sharing_busy_cores():
        assert threading.active_count() == before


def test_the_kernel_counts_the_wait_for_a_shared_core():
    if not busy_cores._seconds_queued():
        pytest.skip("this kernel does not count")
    cores, this_thread = os.sched_getaffinity(0), str(threading.get_native_id())
    before = busy_cores._seconds_queued()[this_thread]
    os.sched_setaffinity(0, [min(cores)])
    try:
        with subprocess.Popen([sys.executable, "-c", "sum(range(10**7))"]) as rival:
            while rival.poll() is None:
                pass
    finally:
        os.sched_setaffinity(0, cores)
    assert busy_cores._seconds_queued()[this_thread] > before
