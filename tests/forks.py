"""Starts the project's programs as forks of one process that has the libraries imported, which saves seconds each.

A fork has its own id, signals, streams, folder and environment, and imports the package anew. The process that forks
never computes anything, so it has no threads that a fork could wait for.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIBRARIES = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.distributed.checkpoint.state_dict",
    "pytorch_lightning",  # The later of the two gets the messages of both.
    "lightning.pytorch",
    "chardet",
    "hydra.core.plugins:Plugins",
    "transformers:BertModel",
    "transformers:BertTokenizer",
    "transformers:pipeline",
    "peft",
    "sklearn.linear_model",
    "sklearn.feature_extraction.text",
    "pytest",
]
# These are read when Python or a library starts, so a fork would not heed them.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "OMP_", "CUDA_")
_NUMBER = struct.Struct("i")
NewProcess = subprocess.Popen


class Popen(NewProcess):
    """Forks for a Python command that names a program of the project. A plain `python -c` is a new process."""

    _server = None
    _report = None

    @classmethod
    def prepare(cls):
        """To be called before any test changes the environment."""
        Popen._environment = dict(os.environ)

    @classmethod
    def end(cls):
        if Popen._server is not None:
            Popen._server.close()
            with Popen._process:
                Popen._process.kill()

    def _execute_child(self, *arguments):
        command, _, before_start, _, more_files, folder, environment = arguments[:7]
        pipes, is_own_session = arguments[10:16], arguments[21]
        environment = dict(os.environ if environment is None else environment)
        if (
            before_start
            or more_files
            or not _is_ours(command)
            or _at_start(environment) != _at_start(self._environment)
        ):
            return super()._execute_child(*arguments)
        streams = [own if given == -1 else given for own, given in enumerate((pipes[0], pipes[3], pipes[5]))]
        self._report, theirs = socket.socketpair()
        weakref.finalize(self, self._report.close)
        with theirs:
            server = self._connect()
            socket.send_fds(server, [b"."], [*streams, theirs.fileno(), server.fileno()])
        self._close_pipe_fds(*pipes)
        request = [list(map(str, command[1:])), str(Path(folder or ".").absolute()), environment, is_own_session]
        self._report.sendall(json.dumps(request, default=str).encode() + b"\n")
        (self.pid,) = _NUMBER.unpack(self._report.recv(_NUMBER.size, socket.MSG_WAITALL))

    def _connect(self):
        if Popen._server is None:
            Popen._server, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-u", "-m", __spec__.name, str(theirs.fileno())]
                # Python settles at its start whether a stream can seek, and pipes are the kind that suits every fork.
                streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
                Popen._process = NewProcess(
                    command, cwd=ROOT, env=self._environment, pass_fds=[theirs.fileno()], **streams
                )
            assert Popen._server.recv(1), Popen._process.communicate()[1].decode()
        return Popen._server

    def poll(self):
        if self._report is None:
            return super().poll()
        if self.returncode is None and wait([self._report], 0):
            # It stays there, as another thread may be waiting for it.
            (self.returncode,) = _NUMBER.unpack(self._report.recv(_NUMBER.size, socket.MSG_PEEK))
        return self.returncode

    def wait(self, timeout=None):
        if self._report is None:
            return super().wait(timeout)
        if not wait([self._report], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()


def _is_ours(command):
    if not isinstance(command, list | tuple) or command[0] != sys.executable:
        return False
    words = [str(word) for word in command[1:]]
    first = words[words[0] == "-u"]
    names_a_file = any(word.endswith(".py") and Path(word).parent.is_relative_to(ROOT) for word in words)
    if first == "-m":
        return names_a_file or words[words.index("-m") + 1].startswith(("lightning_finetune.", "tests."))
    return names_a_file and (first == "-c" or not first.startswith("-"))


def _at_start(environment):
    return {
        name: text for name, text in environment.items() if name.startswith(_READ_AT_START) and name != "PYTHONPATH"
    }


def run_ranks(module, *arguments, logs):
    """The status and the output of each of two processes. No launcher watches them, so each has to end by itself."""
    group = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", module, *arguments]
    paths, ranks = [logs / f"rank{rank}.log" for rank in range(2)], []
    try:
        for rank, path in enumerate(paths):
            with path.open("w") as log:
                environment = group | {"LOCAL_RANK": str(rank)}
                ranks.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log))
        return [(rank.wait(timeout=300), path.read_text()) for rank, path in zip(ranks, paths, strict=True)]
    finally:
        for rank in ranks:
            rank.kill()


def assert_ranks_pass(module, *arguments, logs):
    statuses, outputs = zip(*run_ranks(module, *arguments, logs=logs), strict=True)
    assert statuses == (0, 0), "\n".join(outputs)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(requests):
    """Returns in each fork, with its request. Ends when the last process that could ask has."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests.sendall(b".")
    while files := socket.recv_fds(requests, 1, 5)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_and_report(*files)
        for file in files:
            os.close(file)
    os._exit(0)


def _fork_and_report(*files):
    """Only a parent learns how a process ends, so each fork has one that waits for it."""
    *streams, report, server = files
    with socket.socket(fileno=report) as report, report.makefile() as lines:
        request = json.loads(lines.readline())
        if child := os.fork():
            try:
                for file in (*streams, server):
                    os.close(file)
                report.sendall(_NUMBER.pack(child))
                report.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
            finally:
                os._exit(0)
    for own, given in enumerate(streams):
        os.dup2(given, own)
        os.close(given)
    Popen._server = socket.socket(fileno=server)
    return request


def _become(words, folder, environment, is_own_session):
    import numpy as np
    import torch
    from lightning.fabric.utilities import rank_zero

    if is_own_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # What these libraries do when they are imported.
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    np.random.seed()
    torch.default_generator.seed()
    importlib.invalidate_caches()

    first, *rest = words[words[0] == "-u" :]
    home = folder if first in ("-m", "-c") else str(Path(first).resolve().parent)
    sys.path[:1] = [home, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    if first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv[:] = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def main():
    Popen.prepare()
    subprocess.Popen = Popen
    gc.disable()
    for name in LIBRARIES:
        with suppress(ImportError):  # The other environments lack some.
            pkgutil.resolve_name(name)
    assert threading.active_count() == 1, "a library has started a thread, for which a fork could wait"
    gc.freeze()
    gc.enable()
    gc.set_threshold(50_000)
    request = _serve(socket.socket(fileno=int(sys.argv[1])))
    status = 0
    try:
        _become(*request)
    except SystemExit as ended:
        if not isinstance(ended.code, int | None):
            raise
        status = ended.code or 0
    # Python's own ending would spend half a second on taking the libraries apart.
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(status)


if __name__ == "__main__":
    from tests import forks  # A fork may import this module too, and must find the same state in it.

    forks.main()
