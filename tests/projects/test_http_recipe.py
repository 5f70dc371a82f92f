"""The server of docs/recipes.md, started and asked as printed there, but on a free port."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest

from lightning_finetune import Predictor
from tests import tiny
from tests.examples.pages import code_blocks
from tests.forks import ROOT, NewProcess, free_port

pytestmark = pytest.mark.slow


def listening(server):
    """Waits for the server's own processes to listen, and returns where they do."""
    deadline, first = time.monotonic() + 120, psutil.Process(server.pid)
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.NoSuchProcess):
            sockets = [each for process in (first, *first.children(True)) for each in process.net_connections()]
            if addresses := {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}:
                return addresses
        time.sleep(0.2)
    pytest.fail(Path("server.log").read_text())


def test_the_server_answers_as_the_predictor_in_batches_and_on_the_loopback_address_alone(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")  # FastAPI exports traces where the environment asks for it.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    port = free_port()
    start, ask = (block.replace("8000", str(port)) for block in code_blocks("docs/recipes.md")[:2])
    Path("examples").symlink_to(ROOT / "examples")
    folder = shutil.copytree(ROOT / "tests/releases/c256e4d/text/finished/model", "second/model")
    texts = [text for text, _ in tiny.review_rows(40)]
    bodies = [{"text": text} for text in texts]
    bodies[20:20] = [{"text": " \x1c"}, {"words": "tea"}, {"text": "a" * 100_000}]

    def post(body):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", "/predict", json.dumps(body), {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    with Path("server.log").open("w") as log:
        server = NewProcess([sys.executable, *shlex.split(start)[1:]], stdout=log, stderr=log, start_new_session=True)
    try:
        assert listening(server) == {("127.0.0.1", port)}
        with ThreadPoolExecutor(len(bodies)) as pool:
            replies = list(pool.map(post, bodies))
        replies.append((200, json.loads(subprocess.check_output(ask, shell=True, timeout=60))))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()

    assert [status for status, _ in replies] == [200] * 20 + [422, 422, 413] + [200] * 21
    expected = Predictor(folder).predict([*texts, "Fresh and tasty"])
    assert len({round(each.confidence, 4) for each in expected}) > 10, "these could not show swapped answers"
    assert [body for status, body in replies if status == 200] == [
        {"label": label, "confidence": pytest.approx(confidence, abs=1e-5)} for label, confidence in expected
    ]
    sizes = list(map(int, re.findall(r"A batch of (\d+)", Path("server.log").read_text())))
    assert sum(sizes) == len(expected) and 1 < max(sizes) <= 32
    assert sorted(path.name for path in Path().iterdir()) == ["examples", "second", "server.log"]
