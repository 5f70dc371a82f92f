"""Load a TorchScript archive for training."""

import os
from typing import Any

import torch

from lightning_finetune.errors import ConfigError
from lightning_finetune.own_files import user_path
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.archive import ArchiveModule, as_archive_module
from lightning_finetune.torchscript.archive_files import why_not_an_archive
from lightning_finetune.torchscript.archive_graphs import all_nodes, attribute_types, method_graphs
from lightning_finetune.torchscript.archive_modes import restore_modes
from lightning_finetune.torchscript.archive_operators import use_trainable_operators
from lightning_finetune.torchscript.devices import follow_weights


def load_torchscript(path: str | os.PathLike[str], *, map_location: str | torch.device | None = None) -> ArchiveModule:
    """Return a scripted or traced archive as a module that trains like any other, alone or under new layers.

    It has the parameter names, the mode and the frozen parameters that it was saved with. If all were frozen, as is
    usual for serving, all become trainable. `map_location` is the device to load to: by default the one it was saved
    on, or the CPU on a machine that lacks it. An archive is a program, so load only those that you trust.
    """
    path = user_path(path)
    if problem := why_not_an_archive(path):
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
    if node.kind() != "prim::Constant" or not node.hasAttribute("value") or node.kindOf("value") != "t":
        return False
    tensor = node.t("value")
    return bool(tensor.is_floating_point() and sum(size > 1 for size in tensor.shape) >= 2)
