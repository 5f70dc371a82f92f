"""Runs a job here, or in one process per device.

Lightning's own launcher starts the whole command again in each process, so each would run a whole sweep.
These processes get one job's settings instead, and the environment that torchrun would give them.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import FrameType
from typing import NamedTuple
from unittest import mock

import torch

from lightning_finetune import console
from lightning_finetune.errors import ConfigError
from lightning_finetune.report.sweep import JobSummary, with_summary
from lightning_finetune.run.machine.busy_cores import sharing_busy_cores
from lightning_finetune.run.machine.cluster import ClusterTask, find_cluster_task, launched_as_rank
from lightning_finetune.run.machine.devices import Hardware, choose_hardware
from lightning_finetune.run.machine.meeting import agree, connect, withdraw
from lightning_finetune.run.machine.signals import handling_stop_signals
from lightning_finetune.run.settings import Settings

# After one process has failed, the others get this long to end by themselves.
_GRACE_SECONDS = 10


class Ending(NamedTuple):
    """How a job ended, or one of its processes."""

    status: int = 0
    message: str = ""
    summary: JobSummary | None = None


class _Place(NamedTuple):
    """One process's view of the job, and what torchrun would tell it."""

    hardware: Hardware
    variables: dict[str, str]


def launch(settings: Settings) -> Ending:
    # A dry run on one of the nodes that are started by hand needs no other.
    if task := find_cluster_task(1 if settings.dry_run else settings.machine.num_nodes):
        return _run_as_task(settings, task)
    hardware = choose_hardware(settings.machine)
    if not hardware.is_distributed or launched_as_rank() or settings.dry_run:
        return run_here(settings, hardware)
    count = len(hardware.devices)
    places = [_place(hardware, rank, rank, count, is_even=True) for rank in range(count)]
    return _run_in_processes(settings, places, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())})


def run_here(settings: Settings, hardware: Hardware, job: int = 0) -> Ending:
    from lightning_finetune.run.job import run

    connect(hardware, job)
    with sharing_busy_cores():
        return Ending(summary=run(settings, hardware))


def _run_as_task(settings: Settings, task: ClusterTask) -> Ending:
    if task.rank == 0:
        console.say(f"Joining {task.count} tasks ({task.launcher}) into one job, at {task.address}:{task.port}.")
    try:
        hardware = choose_hardware(settings.machine, task)
    except ConfigError as error:
        withdraw(task, error)
        raise
    if settings.dry_run and not launched_as_rank():
        hardware = replace(hardware, devices=hardware.devices[:1])
    job, counts = agree(task, settings.shared_by_tasks(), hardware)
    is_even, meeting = len(set(counts)) == 1, {"MASTER_ADDR": task.address, "MASTER_PORT": str(task.port)}
    if launched_as_rank() or max(counts) == 1:
        place = _place(hardware, task.local_rank if launched_as_rank() else 0, task.rank, task.count, is_even=is_even)
        # The next job of a sweep must find the cluster's own variables again.
        with mock.patch.dict(os.environ, meeting | place.variables):
            return run_here(settings, place.hardware, job)
    first, count = sum(counts[: task.rank]), sum(counts)
    places = [_place(hardware, local, first + local, count, is_even=is_even) for local in range(counts[task.rank])]
    # As under torchrun, the store is not the first process's but its launcher's.
    return _run_in_processes(settings, places, meeting | {"TORCHELASTIC_USE_AGENT_STORE": "True"}, job)


def _place(hardware: Hardware, local_rank: int, rank: int, count: int, *, is_even: bool) -> _Place:
    if not is_even:  # Lightning needs equally many devices on each node, so it is told that each device is a node.
        hardware, local_rank = replace(hardware, devices=[hardware.devices[local_rank]], nodes=count), 0
    per_node = len(hardware.devices)
    numbers = {"RANK": rank, "WORLD_SIZE": count, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": per_node}
    numbers |= dict.fromkeys(("NODE_RANK", "GROUP_RANK"), rank // per_node)
    return _Place(hardware, {name: str(number) for name, number in numbers.items()})


def _run_in_processes(settings: Settings, places: list[_Place], meeting: dict[str, str], job: int = 0) -> Ending:
    threads = max(1, torch.get_num_threads() // len(places))
    shared = {"OMP_NUM_THREADS": str(threads), **os.environ, **meeting, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="lightning-finetune-") as folder:
        command = [sys.executable, "-m", "lightning_finetune.commands.device_process", folder]
        # A worker ends when its input closes, so none outlives this process, however that ends.
        workers = [subprocess.Popen(command, env=shared | place.variables, stdin=subprocess.PIPE) for place in places]
        for worker, place in zip(workers, places, strict=True):
            assert worker.stdin is not None
            with suppress(OSError):  # It has ended already, as its status will say.
                # Not in a file, since the settings may hold a key.
                worker.stdin.write(json.dumps([settings.config, asdict(place.hardware), job]).encode() + b"\n")
                worker.stdin.flush()
        status, stopped_by = _wait_for(workers)
        endings = [with_summary(Ending, path) for path in sorted(Path(folder).glob("ending-*.json"))]
    # The failure of one process breaks the others' connections, so a named cause stands for them all.
    failures = [each for each in endings if each.message]
    named = [each for each in failures if not each.message.startswith("Traceback")]
    messages = [*dict.fromkeys(each.message for each in named or ([] if stopped_by or status < 0 else failures))]
    if status < 0 and not stopped_by:
        messages.append(f"A training process was ended by {signal.Signals(-status).name}. Continue with resume=true.")
        status = 128 - status
    for message in messages:
        console.say(message)
    if stopped_by:
        sys.exit(128 + stopped_by)
    if status:
        return Ending(named[0].status if named else status, message="\n".join(messages))
    return endings[0]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _wait_for(workers: list["subprocess.Popen[bytes]"]) -> tuple[int, int]:
    """The status of the first worker to fail, and the stop signal that this process got. Each is 0 for none."""
    status = stopped_by = 0
    deadline = float("inf")

    def pass_on(number: int, frame: FrameType | None) -> None:
        nonlocal stopped_by
        stopped_by = number
        if sys.platform == "win32":
            return  # The console has told them, and the only signal that could be sent there kills.
        for worker in workers:
            worker.send_signal(number)

    try:
        with handling_stop_signals(pass_on):
            while time.monotonic() < deadline:
                statuses = [worker.poll() for worker in workers]
                if not status and any(statuses):
                    status, deadline = min(filter(None, statuses)), time.monotonic() + _GRACE_SECONDS
                if None not in statuses:
                    break
                time.sleep(0.05)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    return status, stopped_by
