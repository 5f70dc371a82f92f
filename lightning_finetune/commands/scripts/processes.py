"""The processes that a script starts: none may train or change an old file, and none outlives the script."""

import multiprocessing
import multiprocessing.spawn
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_finetune.commands.scripts.files import FileGuard

ONE_PROCESS = (
    "Only one process can be watched: check the script that trains, on one device, as with CUDA_VISIBLE_DEVICES=0."
)
# The trial of the `Export` callback starts it, and it only reads.
_VERIFIER = str(Path("lightning_finetune", "export", "routes", "runtime.py"))
# No guard reaches into another program. These are the kinds that train, or that replace files.
_UNSAFE_COMMAND = re.compile(
    r"(^|[\s;&|/\\])(torchrun|accelerate|deepspeed|rm|mv|cp|rsync)\s"
    r"|(^|\s)(?!\S*-packages[/\\])\S+\.(py|sh)\b"
    r"|python[\d.]*(\.exe)?\s+(-\w\s+)*-m\s+(?!pip\b)"
)


@dataclass
class WorkerGuard:
    """Guards the processes of `multiprocessing`. A fork inherits it, and a spawned one is sent it."""

    scratch: Path
    to_parent: Connection
    parent: int = field(default_factory=os.getpid)

    @property
    def is_in_worker(self) -> bool:
        return os.getpid() != self.parent

    def refuse(self, reason: str) -> NoReturn:
        """Wait to be killed, for the script would take an exit for a failure of its own."""
        self.to_parent.send(reason)
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    def before_step(self, *_: Any) -> None:
        if self.is_in_worker:
            self.refuse(f"The script trains in a process that it starts. {ONE_PROCESS}")

    def before_loss(self, action: str) -> NoReturn:
        self.refuse(f"A process that the script starts would {action}. Give the script another folder.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned process unpickles this before it imports the script."""
        vars(self).update(state)
        register_optimizer_step_pre_hook(self.before_step)
        _lasting.enter_context(FileGuard(self.scratch, self.before_loss).guarding())


_lasting = ExitStack()


class Processes:
    """`refuse` ends the script with a reason. It may be called from another thread."""

    def __init__(self, scratch: Path, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        self._from_workers, to_parent = multiprocessing.Pipe(duplex=False)
        self.workers = WorkerGuard(scratch, to_parent)
        self._earlier = set(multiprocessing.active_children())
        self._programs: list[subprocess.Popen[Any]] = []

    @contextmanager
    def guarding(self) -> Iterator[None]:
        start, prepare = subprocess.Popen.__init__, multiprocessing.spawn.get_preparation_data

        def starting(program: Any, args: Any, *others: Any, **options: Any) -> None:
            self._before_command(args)
            start(program, args, *others, **options)
            self._programs.append(program)

        def preparing(name: str) -> dict[str, Any]:
            return prepare(name) | {"guard": self.workers}

        def replacing(path: Any, *_: Any) -> NoReturn:
            self._refuse(f"The script replaces itself with {path}. {ONE_PROCESS}")

        # The tracker of `multiprocessing` cleans up after killed workers, and would warn of that below the findings.
        filters = filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"])
        if "forkserver" in multiprocessing.get_all_start_methods():
            # That server would import the script itself, with no guard.
            multiprocessing.set_forkserver_preload([])
        threading.Thread(target=self._hear_workers, daemon=True).start()
        with (
            patch.dict(os.environ, PYTHONWARNINGS=",".join(filters)),
            patch.object(subprocess.Popen, "__init__", starting),
            patch.object(multiprocessing.spawn, "get_preparation_data", preparing),
            patch.multiple(os, system=self._checking(os.system), execv=replacing, execve=replacing),
            register_optimizer_step_pre_hook(self.workers.before_step),
            self.workers.to_parent,
        ):
            yield

    def kill(self) -> None:
        # A DataLoader's handler raises where a worker is killed. Windows has none, and only the main thread sets it.
        with suppress(AttributeError, ValueError):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        workers = set(multiprocessing.active_children()) - self._earlier
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        for program in self._programs:
            program.kill()
            program.wait()

    def _hear_workers(self) -> None:
        with self._from_workers, suppress(BaseException):  # The pipe has closed, or the script is ended.
            self._refuse(self._from_workers.recv())

    def _checking(self, system: Callable[[Any], int]) -> Callable[[Any], int]:
        @wraps(system)
        def checking(command: Any) -> int:
            self._before_command(command)
            return system(command)

        return checking

    def _before_command(self, words: Any) -> None:
        command = " ".join(map(os.fsdecode, words)) if isinstance(words, list | tuple) else os.fsdecode(words)
        if _UNSAFE_COMMAND.search(command) and _VERIFIER not in command:
            self._refuse(f"The script starts `{command}`, which could train or replace files unseen. {ONE_PROCESS}")
