"""Loads and calls a file of each format, as a server would. It imports nothing of the package or the model.

It is also the program of the verifier's process. Requests and replies are dictionaries saved by torch, each after its
length, on the standard input and output.
"""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch


def send(stream: IO[bytes], message: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(message, buffer)
    stream.write(buffer.tell().to_bytes(8, "big") + buffer.getvalue())
    stream.flush()


def receive(stream: IO[bytes]) -> dict[str, Any] | None:
    """The next message, or None if the other side has ended."""
    length = int.from_bytes(stream.read(8), "big")
    body = stream.read(length)
    return torch.load(io.BytesIO(body), weights_only=True) if length and len(body) == length else None


def load_forward(path: str) -> Callable[..., Any]:
    if path.endswith(".pt"):
        from torch.jit._serialization import load

        # On Windows, torch opens ASCII paths only. From a file object it holds the weights four times for a moment.
        with Path(path).open("rb") as file:
            module = load(path if path.isascii() else file)
        return module.forward  # C++ and Java call forward, which skips the hooks of the root.
    if path.endswith(".pt2"):
        with Path(path).open("rb") as file:
            return torch.export.load(file).module()
    return onnx_forward(path)


def onnx_forward(path_or_bytes: str | bytes) -> Callable[..., list[torch.Tensor]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It would also print each error that it raises.
    session = onnxruntime.InferenceSession(path_or_bytes, options, providers=["CPUExecutionProvider"])

    def forward(*inputs: torch.Tensor) -> list[torch.Tensor]:
        slots = session.get_inputs()
        if len(slots) != len(inputs):
            raise ValueError(f"the file takes {len(slots)} inputs instead of {len(inputs)}")
        feed = {slot.name: tensor.numpy() for slot, tensor in zip(slots, inputs, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return forward


class Server:
    """Answers a request to load a file, to call it, or, with no path, to drop it."""

    _forward: Any = None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if "path" in request:
                for package in request.get("packages", ()):  # Importing one registers its operators.
                    importlib.import_module(package)
                self._forward = request["path"] and load_forward(request["path"])
                return {}
            with torch.no_grad():
                output = self._forward(*request["inputs"])
            tensors = [output] if isinstance(output, torch.Tensor) else output
            return {"outputs": [tensor.detach().clone() for tensor in tensors]}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {str(error).strip()}"}


def main() -> None:
    warnings.simplefilter("ignore")
    # Whatever the file prints must not end up among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = Server()
    while request := receive(sys.stdin.buffer):
        if "threads" in request:
            torch.set_num_threads(request["threads"])
        send(replies, server.answer(request))


if __name__ == "__main__":
    main()
