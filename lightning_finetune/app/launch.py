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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from lightning_finetune.app import console
from lightning_finetune.app.hardware import Hardware, choose_hardware, launched_as_rank
from lightning_finetune.app.settings import Settings
from lightning_finetune.errors import ConfigError

# After one process has failed, the others get this long to end by themselves.
_GRACE_SECONDS = 10


class Outcome(NamedTuple):
    status: int = 0
    score: float | None = None
    message: str = ""


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    earlier_handlers = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in earlier_handlers.items():
            signal.signal(number, earlier)


def launch(settings: Settings) -> Outcome:
    hardware = choose_hardware(settings)
    if hardware.is_distributed and not launched_as_rank() and not settings["dry_run"]:
        return _run_in_processes(settings, hardware)
    from lightning_finetune.app.run import run

    return Outcome(score=run(settings, hardware))


def _run_in_processes(settings: Settings, hardware: Hardware) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="lightning-finetune-") as folder:
        (Path(folder) / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
        command = [sys.executable, "-m", "lightning_finetune.app.worker", folder]
        # A worker ends when its input closes, so none outlives this process, however that ends.
        workers = [subprocess.Popen(command, env=each, stdin=subprocess.PIPE) for each in _environments(hardware)]
        status, stopped_by = _wait_for(workers)
        outcomes = [Outcome(*json.loads(path.read_bytes())) for path in sorted(Path(folder).glob("outcome-*.json"))]
    # The failure of one process breaks the others' connections, so a named cause stands for them all.
    failures = [each for each in outcomes if each.message]
    named = [each for each in failures if not each.message.startswith("Traceback")]
    for message in dict.fromkeys(each.message for each in named or ([] if stopped_by or status < 0 else failures)):
        console.say(message)
    if stopped_by:
        sys.exit(128 + stopped_by)
    if status < 0:
        console.say(f"A training process was ended by {signal.Signals(-status).name}. Continue with resume=true.")
    if status:
        return Outcome(named[0].status if named else 128 - status if status < 0 else status)
    return outcomes[0]


def _environments(hardware: Hardware) -> list[dict[str, str]]:
    per_node = len(hardware.devices)
    shared = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // per_node)), **os.environ}
    if hardware.nodes == 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "NODE_RANK": "0"}
    elif missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in shared]:
        raise ConfigError(
            f"trainer.num_nodes={hardware.nodes} needs the environment variables {', '.join(missing)}.\n"
            "Set them on each node, or start the command with torchrun."
        )
    shared |= {
        "WORLD_SIZE": str(per_node * hardware.nodes),
        "LOCAL_WORLD_SIZE": str(per_node),
        "GROUP_RANK": shared["NODE_RANK"],
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    first_rank = int(shared["NODE_RANK"]) * per_node
    return [shared | {"RANK": str(first_rank + local), "LOCAL_RANK": str(local)} for local in range(per_node)]


def _wait_for(workers: list["subprocess.Popen[bytes]"]) -> tuple[int, int]:
    """The status of the first worker to fail, and the stop signal that this process got. Each is 0 for none."""
    status = stopped_by = 0
    deadline = float("inf")

    def pass_on(number: int, frame: FrameType | None) -> None:
        nonlocal stopped_by
        stopped_by = number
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
