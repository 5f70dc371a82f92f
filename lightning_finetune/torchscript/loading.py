"""Loads a TorchScript archive for training, or tells what the file is instead, without running anything in it."""

import os
import pickletools
import zipfile
import zlib
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lightning_finetune.errors import ConfigError
from lightning_finetune.own_files import user_path
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.archive import ArchiveModule, as_archive_module
from lightning_finetune.torchscript.archive_modes import restore_modes
from lightning_finetune.torchscript.archive_operators import use_trainable_operators
from lightning_finetune.torchscript.graphs import all_nodes, attribute_types, follow_weights, method_graphs

_EXPORT_IT = "write an archive with lightning_finetune.export_model(model, 'model.pt', example_inputs)."
_LOAD_THE_WEIGHTS = f"Build the model in Python and call its load_state_dict. Then train it as it is, or {_EXPORT_IT}"
_BROKEN = "is cut short or damaged.\nCopy or download it again."
_HEAD_BYTES = 1 << 20
_PICKLE_MAGIC = b"\x80"


def load_torchscript(path: str | os.PathLike[str], *, map_location: str | torch.device | None = None) -> ArchiveModule:
    """Return a scripted or traced archive as a module that trains like any other, alone or under new layers.

    It has the parameter names, the mode and the frozen parameters that it was saved with. If all were frozen, as is
    usual for serving, all become trainable. `map_location` is the device to load to: by default the one it was saved
    on, or the CPU on a machine that lacks it. An archive is a program, so load only those that you trust.
    """
    path = user_path(path)
    if problem := _why_not_an_archive(path):
        raise ConfigError(f"'{path}' {problem}")
    device = _device(map_location)
    with torch.inference_mode(False):
        loaded = _read(path, device)
        if problem := _why_not_trainable(loaded):
            raise ConfigError(f"'{path}' {problem}")
        use_trainable_operators(loaded)
        restore_modes(loaded)
        follow_weights(loaded)
        archive = as_archive_module(loaded)
        if not any(parameter.requires_grad for parameter in archive.parameters()):
            for parameter in archive.parameters():
                parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
    return archive


def _device(map_location: str | torch.device | None) -> torch.device | None:
    if map_location is None:
        return None if torch.accelerator.is_available() else torch.device("cpu")
    try:
        return torch.empty(0, device=map_location).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ConfigError(f"map_location={map_location!r} is not a device of this machine. Use 'cpu'.") from error


def _read(path: str | os.PathLike[str], device: torch.device | None) -> Any:
    try:
        return access.load(os.fspath(path), device)
    except (RuntimeError, UnicodeDecodeError) as error:
        if device is None:
            # It may have been saved on a GPU that this machine lacks, as when a Mac gets a file from CUDA.
            return _read(path, torch.device("cpu"))
        cause = next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise ConfigError(
            f"'{path}' is a TorchScript archive that torch {torch.__version__} cannot load: {cause}\n"
            "If it uses another library's operators, such as torchvision's, import that library first. "
            "If a newer torch wrote it, upgrade torch."
        ) from error


def _why_not_trainable(loaded: Any) -> str | None:
    nodes = [node for part in loaded.modules() for graph in method_graphs(part) for node in all_nodes(graph)]
    if any(node.kind().startswith("quantized::") for node in nodes):
        return "is quantized, and integer weights have no gradient.\nUse the archive from before quantization."
    if "training" not in attribute_types(loaded):
        return (
            "is frozen: torch.jit.freeze or optimize_for_inference turned its weights into constants.\n"
            "Use the archive from before freezing."
        )
    if next(loaded.parameters(), None) is None and any(_is_weight_constant(node) for node in nodes):
        return (
            "has no parameters: its weights are frozen into the code as constants, as when a function is traced.\n"
            "Trace the nn.Module itself, or pass it to lightning_finetune.export_model."
        )
    return None


def _is_weight_constant(node: Any) -> bool:
    value = node.output().toIValue() if node.kind() == "prim::Constant" else None
    return isinstance(value, torch.Tensor) and value.is_floating_point() and sum(size > 1 for size in value.shape) >= 2


def _why_not_an_archive(path: Path) -> str | None:
    """The end of a sentence that starts with the path, and the fix. None if it looks like an archive."""
    if path.is_dir():
        if (path / "model.pt").is_file():
            return f"is a folder.\nUse '{path / 'model.pt'}'."
        return "is a folder, and holds no model.pt.\nName a TorchScript file."
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except FileNotFoundError:
        return "does not exist.\nName a TorchScript file."
    except OSError as error:
        return f"cannot be read: {error.strerror}."
    if head.startswith(b"PK"):
        try:
            return _describe_zip(path)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError):
            return _BROKEN
    return _describe_other(path, head)


def _describe_zip(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        # torch puts everything into one top folder of any name.
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "constants.pkl" in members:
            # torch does not check the checksums, and would load damaged weights with no error.
            checked = any(member.CRC for member in archive.infolist())
            return _BROKEN if checked and archive.testzip() else None
        if "archive_format" in members or "serialized_exported_program.json" in archive.namelist():
            return (
                "is a torch.export program (.pt2), not TorchScript.\n"
                f"Load it with torch.export.load(path).module(), or take the original model and {_EXPORT_IT}"
            )
        if "data.pkl" in members:
            with archive.open(members["data.pkl"]) as pickled:
                return _describe_pickle(pickled.read(_HEAD_BYTES))
    return "is a zip file that holds no PyTorch model.\nUnpack it, and name the TorchScript file inside."


def _describe_pickle(pickled: bytes) -> str:
    words = set()
    with suppress(ValueError):  # Only the head was read.
        for _, argument, _ in islice(pickletools.genops(pickled), 200_000):
            if isinstance(argument, str):
                words.add(argument)
    if {"_modules", "_parameters"} <= words:
        return (
            "is a pickled Python module (torch.save(model)), not TorchScript.\n"
            f"If you trust it, load it with torch.load(path, weights_only=False). Then train it, or {_EXPORT_IT}"
        )
    if "pytorch-lightning_version" in words:
        return (
            "is a Lightning checkpoint: weights with no code, not TorchScript.\n"
            f"Use the run's model/model.pt, or load the checkpoint into its LightningModule and {_EXPORT_IT}"
        )
    return f"is a state_dict or other data from torch.save: weights with no code, not TorchScript.\n{_LOAD_THE_WEIGHTS}"


def _describe_other(path: Path, head: bytes) -> str | None:
    if not head:
        return "is empty.\nCopy or download it again."
    if head[4:8] == b"PTMF":  # TorchScript in a flatbuffer
        return None
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself.\nFetch the model with `git lfs pull`."
    if head[8:10] == b'{"':
        return f"is a safetensors file: weights with no code, not TorchScript.\n{_LOAD_THE_WEIGHTS}"
    if head.startswith(_PICKLE_MAGIC):
        # torch.save's older format has three small pickles before the real one.
        preamble = head.find(b"uu." + _PICKLE_MAGIC, 0, 256)
        return _describe_pickle(head if preamble < 0 else head[preamble + len("uu.") :])
    if path.suffix == ".onnx" or (head[:1] == b"\x08" and head[2:3] == b"\x12"):
        return f"is an ONNX model, which PyTorch cannot train.\nTake the original model and {_EXPORT_IT}"
    return f"is not a TorchScript archive: it starts with {head[:16]!r}.\nTo make one, {_EXPORT_IT}"
