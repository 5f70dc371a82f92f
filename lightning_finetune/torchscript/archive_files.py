"""Tell what a file is when it is not a TorchScript archive, without running anything in it."""

import pickletools
import zipfile
import zlib
from itertools import islice
from pathlib import Path

_EXPORT_IT = "write an archive with lightning_finetune.export_model(model, 'model.pt', example_inputs)."
_LOAD_THE_WEIGHTS = f"Build the model in Python and call its load_state_dict. Then train it as it is, or {_EXPORT_IT}"
BROKEN = "is cut short or damaged.\nCopy or download it again."

_HEAD_BYTES = 1 << 20
_PICKLE_MAGIC = b"\x80"


def why_not_an_archive(path: Path) -> str | None:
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
            return BROKEN
    return _describe_other(path, head)


def _describe_zip(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        # torch puts everything into one top folder of any name.
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "constants.pkl" in members:
            # torch does not check the checksums, and would load damaged weights with no error.
            checked = any(member.CRC for member in archive.infolist())
            return BROKEN if checked and archive.testzip() else None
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
    try:
        for _, argument, _ in islice(pickletools.genops(pickled), 200_000):
            if isinstance(argument, str):
                words.add(argument)
    except ValueError:
        pass  # Only the head was read.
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
