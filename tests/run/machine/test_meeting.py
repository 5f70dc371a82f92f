"""How a cluster's tasks meet. Each is a thread here, with a connection of its own on loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.plain_settings import settings_of
from lightning_finetune import ConfigError
from lightning_finetune.commands.launch import _place
from lightning_finetune.run.machine import meeting
from lightning_finetune.run.machine.cluster import WAIT_VARIABLE, ClusterTask
from lightning_finetune.run.machine.devices import Hardware
from tests.forks import free_port


@pytest.fixture
def tasks(monkeypatch):
    """Calls `action(task)` for each (rank, count), and returns the results, or the errors as text."""
    monkeypatch.setattr(meeting, "_stores", {})
    monkeypatch.setenv(WAIT_VARIABLE, "10")
    port = free_port()

    def run(action, places=((0, 2), (1, 2))):
        def outcome(place):
            try:
                return action(ClusterTask("srun", *place, "127.0.0.1", port))
            except ConfigError as error:
                return str(error)

        with ThreadPoolExecutor(len(places)) as pool:
            return list(pool.map(outcome, places))

    return run


def agree(task, accelerator="cpu", **overrides):
    shared = settings_of("lstm_reviews", overrides).shared_by_tasks()
    return meeting.agree(task, shared, Hardware(accelerator, list(range(task.rank + 1)), task.count, "ddp"))


def test_each_job_gets_a_number_and_all_counts_of_devices(tasks):
    def two_jobs(task):
        own = {"output_dir": f"at {task.rank}", "trainer.devices": [task.rank]}
        return [agree(task, seed=seed, **own) for seed in range(2)]

    assert tasks(two_jobs) == 2 * [[(0, [1, 2]), (1, [1, 2])]]


def test_all_tasks_name_the_settings_that_differ_and_meet_again(tasks):
    def two_jobs(task):
        with pytest.raises(ConfigError, match=r"differ in trainer\.accelerator, optimizer\.lr, but"):
            agree(task, ["cpu", "cuda"][task.rank], seed=1, **{"optimizer.lr": task.rank + 1})
        return agree(task)

    assert tasks(two_jobs) == 2 * [(1, [1, 2])]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_task_that_cannot_start_tells_the_other(tasks, failing):
    said = tasks(lambda task: meeting.withdraw(task, ConfigError("No file.")) if task.rank == failing else agree(task))
    assert said[1 - failing] == f"Task {failing} cannot start: No file."


@pytest.mark.parametrize(
    ("places", "cause"),
    [([(0, 2), (1, 3)], "one expects 2 tasks, and another 3"), ([(0, 3), (1, 3), (1, 3)], "their ranks are 0, 1, 1")],
)
def test_tasks_that_count_differently_all_say_so(tasks, places, cause):
    assert [cause in said for said in tasks(agree, places)] == len(places) * [True]


def test_a_task_that_never_comes_is_named_and_waited_for_once(tasks, monkeypatch):
    monkeypatch.setenv(WAIT_VARIABLE, "1")

    def two_jobs(task):
        with pytest.raises(ConfigError, match=f"(?s)ranks are missing: 1.*{WAIT_VARIABLE}") as first:
            agree(task)
        with pytest.raises(ConfigError) as second:
            agree(task)
        return first.value is second.value

    assert tasks(two_jobs, [(0, 2)]) == [True]


def test_a_mesh_that_cannot_connect_names_the_variable(tasks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    for said in tasks(lambda process: meeting._store_for_a_group(process, 0)):
        assert "no-such-card" in said and "set GLOO_SOCKET_IFNAME" in said


@pytest.mark.parametrize(
    ("count", "is_even", "devices", "nodes", "local_rank", "node"),
    [(4, True, [5, 7], 2, 1, 1), (5, False, [7], 5, 0, 3)],
)
def test_a_process_keeps_its_gpu_whatever_the_other_nodes_have(count, is_even, devices, nodes, local_rank, node):
    hardware, variables = _place(Hardware("cuda", [5, 7], 2, "ddp"), 1, 3, count, is_even=is_even)
    assert hardware == Hardware("cuda", devices, nodes, "ddp")
    assert [int(variables[name]) for name in ("RANK", "LOCAL_RANK", "GROUP_RANK")] == [3, local_rank, node]
