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
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_finetune import console
from lightning_finetune.run.busy_cores import sharing_busy_cores
from lightning_finetune.run.cluster import ClusterTask, find_cluster_task, launched_as_rank, require_variables
from lightning_finetune.run.devices import Hardware, choose_hardware
from lightning_finetune.run.settings import Settings
from lightning_finetune.run.signals import handling_stop_signals

# After one process has failed, the others get this long to end by themselves.
_GRACE_SECONDS = 10


class Outcome(NamedTuple):
    status: int = 0
    summary: dict[str, Any] | None = None
    message: str = ""


def launch(settings: Settings) -> Outcome:
    task = find_cluster_task()
    hardware = choose_hardware(settings, task)
    if task is not None:
        return _run_as_task(settings, hardware, task)
    if hardware.is_distributed and not launched_as_rank() and not settings["dry_run"]:
        return _run_in_processes(settings, hardware, _meeting_place(hardware))
    return run_here(settings, hardware)


def run_here(settings: Settings, hardware: Hardware) -> Outcome:
    from lightning_finetune.run.job import run

    with sharing_busy_cores():
        return Outcome(summary=run(settings, hardware))


def _run_as_task(settings: Settings, hardware: Hardware, task: ClusterTask) -> Outcome:
    place = {"MASTER_ADDR": task.address, "MASTER_PORT": str(task.port), "NODE_RANK": str(task.rank)}
    if task.rank == 0:
        console.say(f"Joining {task.count} tasks ({task.launcher}) into one job, at {task.address}:{task.port}.")
    if settings["dry_run"]:
        hardware = replace(hardware, devices=hardware.devices[:1])
    if len(hardware.devices) > 1:
        return _run_in_processes(settings, hardware, place)
    with _with_variables(_rank_variables(hardware, place)[0]):
        return run_here(settings, hardware)


@contextmanager
def _with_variables(variables: dict[str, str]) -> Iterator[None]:
    """The next job of a sweep must find the cluster's own variables again."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _run_in_processes(settings: Settings, hardware: Hardware, place: dict[str, str]) -> Outcome:
    threads = max(1, torch.get_num_threads() // len(hardware.devices))
    shared = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="lightning-finetune-") as folder:
        job = {"settings": settings, "hardware": asdict(hardware)}
        (Path(folder) / "job.json").write_text(json.dumps(job), encoding="utf-8")
        command = [sys.executable, "-m", "lightning_finetune.commands.device_process", folder]
        # A worker ends when its input closes, so none outlives this process, however that ends.
        workers = [
            subprocess.Popen(command, env=shared | variables, stdin=subprocess.PIPE)
            for variables in _rank_variables(hardware, place)
        ]
        status, stopped_by = _wait_for(workers)
        outcomes = [Outcome(*json.loads(path.read_bytes())) for path in sorted(Path(folder).glob("outcome-*.json"))]
    # The failure of one process breaks the others' connections, so a named cause stands for them all.
    failures = [each for each in outcomes if each.message]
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
        return Outcome(named[0].status if named else status, message="\n".join(messages))
    return outcomes[0]


def _meeting_place(hardware: Hardware) -> dict[str, str]:
    names = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
    if hardware.nodes > 1:
        require_variables(names, f"trainer.num_nodes={hardware.nodes}")
        return {name: os.environ[name] for name in names}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return dict(zip(names, ("127.0.0.1", str(probe.getsockname()[1]), "0"), strict=True))


def _rank_variables(hardware: Hardware, place: dict[str, str]) -> list[dict[str, str]]:
    """What torchrun would tell each process of this node."""
    per_node = len(hardware.devices)
    shared = place | {
        "WORLD_SIZE": str(per_node * hardware.nodes),
        "LOCAL_WORLD_SIZE": str(per_node),
        "GROUP_RANK": place["NODE_RANK"],
    }
    first_rank = int(place["NODE_RANK"]) * per_node
    return [shared | {"RANK": str(first_rank + local), "LOCAL_RANK": str(local)} for local in range(per_node)]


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
