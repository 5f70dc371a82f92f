"""Where the processes of a job first hear of each other: a store at MASTER_ADDR:MASTER_PORT.

A collective call waits for half an hour, and cannot say for whom. So none is made until all have met here and agree.
"""

import atexit
import hashlib
import json
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_finetune import console
from lightning_finetune.errors import ConfigError
from lightning_finetune.run.machine import cluster
from lightning_finetune.run.machine.cluster import ClusterTask
from lightning_finetune.run.machine.devices import Hardware

_SECONDS_IN_SILENCE = 20
_SECONDS_TO_CONNECT = 30
_SECONDS_BETWEEN_LOOKS = 0.02

# By thread, which a fork does not keep, and address.
# A meeting that failed stays failed, or each job of a sweep would wait again.
_stores: dict[tuple[int, str, int], dist.Store | ConfigError] = {}


def agree(task: ClusterTask, shared: Mapping[str, Any], hardware: Hardware) -> tuple[int, list[int]]:
    """Wait for the other tasks. Returns the job's number, and how many devices each task has.

    `shared` has the values that must be the same in all, by dotted key.
    """
    shared = {**shared, "trainer.accelerator": hardware.accelerator, "trainer.devices": None}
    # A value may be a secret, and the store answers anybody.
    digests = {key: hashlib.sha256(repr(value).encode()).hexdigest()[:16] for key, value in shared.items()}
    own = {"settings": digests, "devices": len(hardware.devices)}
    job, notes = _meet(task, "tasks", own, cluster.seconds_to_wait())
    for rank, note in enumerate(notes):
        if "error" in note:
            raise ConfigError(f"Task {rank} cannot start: {note['error']}")
    first = notes[0]["settings"]
    for rank, other in enumerate(note["settings"] for note in notes):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            raise ConfigError(
                f"Tasks 0 and {rank} differ in {', '.join(keys)}, but they would train one model.\n"
                "Run the same command in all, on the same kind of device. A sweeper must draw the same jobs in each."
            )
    return job, [note["devices"] for note in notes]


def withdraw(task: ClusterTask, error: ConfigError) -> None:
    """Tell the other tasks why this one cannot start, if they come soon."""
    with suppress(ConfigError):
        _meet(task, "tasks", {"error": str(error)}, min(cluster.seconds_to_wait(), _SECONDS_IN_SILENCE))


def connect(hardware: Hardware, job: int) -> None:
    """Join the other processes before Lightning would, so that they can agree on the output folder."""
    if not (hardware.is_distributed and cluster.launched_as_rank()) or dist.is_initialized():
        return
    process = cluster.own_rank()
    store = _store_for_a_group(process, job)
    if hardware.accelerator == "cuda":
        torch.cuda.set_device(hardware.devices[process.local_rank])
    has_nccl = hardware.accelerator == "cuda" and dist.is_nccl_available()  # Windows has none.
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=process.rank, world_size=process.count)
    atexit.register(dist.destroy_process_group)


def _store_for_a_group(process: ClusterTask, job: int) -> dist.Store:
    """Returns once all of the job's processes are there, and Gloo has shown that it can connect them."""
    seconds, briefly = cluster.seconds_to_wait(), timedelta(seconds=_SECONDS_TO_CONNECT)
    _meet(process, f"job {job} begins", None, seconds)
    store, failure = dist.PrefixStore(f"job {job}", _store_of(process, seconds)), None
    store.set_timeout(briefly)
    try:
        # It must live until the others have theirs.
        _trial = dist.ProcessGroupGloo(dist.PrefixStore("trial", store), process.rank, process.count, briefly)
    except RuntimeError as error:
        failure = f"Process {process.rank}: {_first_line(error)}"
    store.set_timeout(dist.default_pg_timeout)
    if failures := [*filter(None, _meet(process, f"job {job} connects", failure, seconds)[1])]:
        raise ConfigError(
            "\n".join(["The processes have met, but Gloo cannot connect them.", *failures[:4]])
            + "\nOn each node, set GLOO_SOCKET_IFNAME to the network interface that reaches the others, such as eth0. "
            "`ip address` lists them. A firewall must let the nodes reach each other on every port."
        )
    return store


def _meet(task: ClusterTask, name: str, note: Any, seconds: float) -> tuple[int, list[Any]]:
    """How many meetings of this name came before, and everybody's note in the order of their ranks."""
    place = f"{task.address}:{task.port}"
    notice = threading.Timer(_SECONDS_IN_SILENCE, console.say, [f"Task {task.rank} waits for the others at {place}."])
    notice.start()
    try:
        store = dist.PrefixStore(name, _store_of(task, seconds))
        number = (store.add("arrivals", 1) - 1) // task.count
        return number, _exchange(dist.PrefixStore(str(number), store), task, note, seconds)
    except (RuntimeError, TimeoutError) as error:
        failure = _stores[threading.get_native_id(), task.address, task.port] = ConfigError(
            f"The {task.count} tasks ({task.launcher}) did not meet at {place}: {_first_line(error)}\n"
            "Read the other tasks' output. Each needs a rank of its own, and the same MASTER_ADDR and MASTER_PORT: "
            f"the first task's machine, and a free port there. To wait longer, set {cluster.WAIT_VARIABLE}."
        )
        raise failure from error
    finally:
        notice.cancel()


def _store_of(task: ClusterTask, seconds: float) -> dist.Store:
    key = threading.get_native_id(), task.address, task.port
    if key not in _stores:
        _stores[key] = dist.TCPStore(
            task.address,
            task.port,
            is_master=task.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            use_libuv=sys.platform != "win32",
        )
    if isinstance(store := _stores[key], ConfigError):
        raise store
    return store


def _exchange(store: dist.Store, task: ClusterTask, note: Any, seconds: float) -> list[Any]:
    store.append("entries", json.dumps([task.rank, task.count, note]) + "\n")  # type: ignore[attr-defined]
    store.add("written", 1)
    deadline = time.monotonic() + seconds
    ranks: list[int] = []
    while len(ranks) < task.count:
        if not _reaches(store, "written", len(ranks) + 1, deadline):
            missing = ", ".join(str(rank) for rank in range(task.count) if rank not in ranks)
            raise TimeoutError(f"after {seconds:g} seconds, these ranks are missing: {missing}.")
        entries = [json.loads(line) for line in store.get("entries").splitlines()]
        ranks, notes = sorted(rank for rank, _, _ in entries), {rank: note for rank, _, note in entries}
        if len(counts := {count for _, count, _ in entries}) > 1:
            break
    store.add("read", 1)
    if task.rank == 0:  # The store may end with this process.
        _reaches(store, "read", len(ranks), time.monotonic() + _SECONDS_TO_CONNECT)
    if len(counts) > 1:
        raise RuntimeError(f"one expects {min(counts)} tasks, and another {max(counts)}.")
    if ranks != list(range(task.count)):
        raise RuntimeError(f"their ranks are {', '.join(map(str, ranks))}.")
    return [notes[rank] for rank in ranks]


def _reaches(store: dist.Store, counter: str, count: int, deadline: float) -> bool:
    while store.add(counter, 0) < count:
        if time.monotonic() > deadline:
            return False
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return True


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
