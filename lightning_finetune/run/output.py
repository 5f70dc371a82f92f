"""The folder of a run: who may write to it, and what goes where."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Final

import filelock

from lightning_finetune import own_files
from lightning_finetune.data.kinds import KINDS
from lightning_finetune.errors import ConfigError, FineTuneError
from lightning_finetune.model_folder import FILE_OF_FORMAT, listed_files, places_of
from lightning_finetune.run.machine import ranks

_ONLY_OF_WRITES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_LOCK_FILE = ".lock"
# config.json is removed last, so that a kill leaves no file behind that only its list names.
_BESIDE_THE_MODEL = (*(name for kind in KINDS for name in kind.files), own_files.TRAINED_ROWS_FILE, "config.json")


class OutputFolder:
    def __init__(self, root: Path) -> None:
        self.root: Final = root
        self.result: Final = root / "result.json"
        self.report: Final = root / "report.html"
        self.doubtful_labels: Final = root / own_files.DOUBTFUL_LABELS_FILE
        self.test_predictions: Final = root / own_files.TEST_PREDICTIONS_FILE
        self.model: Final = root / "model"
        self.last_checkpoint: Final = root / "checkpoints" / "last.ckpt"
        self.best_checkpoint: Final = root / "checkpoints" / "best.ckpt"

    @property
    def folds(self) -> Path:
        return self.root / "checkpoints" / "folds.ckpt"

    def places(self, formats: Iterable[str]) -> list[Path]:
        """Where a run with these formats writes. A file comes before those that vouch for it."""
        names = [FILE_OF_FORMAT[name] for name in formats]
        model = [file for name in [*names, *_BESIDE_THE_MODEL] for file in places_of(self.model / name)]
        model.append(self.root / own_files.TRAINED_ROWS_FILE)
        for_people = self.report, self.doubtful_labels, self.test_predictions
        checkpoints = self.folds, self.best_checkpoint, self.last_checkpoint
        return [*checkpoints, *for_people, *(model if names else ()), self.result]

    def files_of_a_run(self) -> list[Path]:
        """What an earlier run left here. A dry run leaves result.json alone, and that is worth nothing."""
        places = [*listed_files(self.model), *self.places(FILE_OF_FORMAT)]
        if "baselines" not in own_files.stored_json(self.result):
            places.remove(self.result)
        return [file for file in dict.fromkeys(places) if file.is_file() and own_files.is_ours(file.absolute())]

    def clear(self, *, keep_checkpoints: bool) -> None:
        """Remove an earlier run's files, and none of the user's own."""
        for file in self.files_of_a_run():
            if not (keep_checkpoints and file.suffix == ".ckpt"):
                own_files.remove(file)
        with suppress(OSError):  # It is not there, or holds files of the user's.
            (self.model / FILE_OF_FORMAT["huggingface"]).rmdir()


def refuse_used_folder(folder: OutputFolder, formats: Iterable[str], *, overwrite: bool, resume: bool) -> None:
    for place in folder.places(formats):
        # What is wrong with a checkpoint to resume from is said when it is read.
        if not (resume and place == folder.last_checkpoint):
            own_files.require_replaceable(place)
    files = folder.files_of_a_run()
    if files and not (overwrite or resume):
        raise ConfigError(
            f"output_dir={folder.root} already holds a run ({files[0].relative_to(folder.root)}).\n"
            "Continue it with resume=true, replace it with overwrite=true, or choose another output_dir."
        )
    if resume and not folder.last_checkpoint.exists() and set(files) - {folder.best_checkpoint}:
        raise ConfigError(
            f"{folder.root} holds the results of a run, but no checkpoints/last.ckpt to resume from.\n"
            "Replace them with overwrite=true, or choose another output_dir."
        )


def claim_folder(output_dir: str | None, until: ExitStack) -> OutputFolder:
    """Make the folder, and keep other runs out of it until `until` closes."""
    try:
        root = Path(output_dir) if output_dir else _new_folder()
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot make the folder {error.filename}: {error.strerror}. Set another output_dir."
        ) from error
    if not os.access(root, os.W_OK):
        raise ConfigError(f"Cannot write to the folder {root}. Set another output_dir.")
    _lock(root, until)
    folder = OutputFolder(root)
    for place in (root, folder.model, folder.last_checkpoint.parent):
        for left_by_a_kill in place.glob(f"{own_files.STAGING_PREFIX}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
    return folder


def require_shared_files(data_fingerprint: str, root: Path) -> None:
    """Every process must call this."""
    fingerprints = ranks.gather(data_fingerprint)
    if len(fingerprints) == 1:
        return
    if others := [rank for rank, each in enumerate(fingerprints) if each != fingerprints[0]]:
        raise ConfigError(
            f"Processes 0 and {others[0]} have read different training data.\n"
            "Give all nodes the same files, best on a shared file system."
        )
    mark = ranks.on_first(lambda: root / Path(tempfile.mkdtemp(prefix=own_files.STAGING_PREFIX, dir=root)).name)
    seen = ranks.gather(mark.exists())
    ranks.alone(mark.rmdir)
    if not all(seen):
        raise ConfigError(
            f"Process {seen.index(False)} does not see the first one's output_dir, {root}, but must read the "
            "checkpoints in it.\nSet output_dir to an absolute path on a file system that all nodes share."
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file and the way on when a write fails, as on a full disk."""
    try:
        yield
    except OSError as error:
        raise FineTuneError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "The last checkpoint that was written is whole. Make room, and run the same command with resume=true."
        ) from error


@contextmanager
def using_files(root: Path) -> Iterator[None]:
    """For code that both reads and writes, such as the user's callbacks."""
    try:
        yield
    except OSError as error:
        if error.errno in _ONLY_OF_WRITES:
            with writing(error.filename or root):
                raise
        if error.filename is None:
            raise
        raise FineTuneError(
            f"Cannot use {error.filename}: {error.strerror}.\nMend that, and run the same command with resume=true."
        ) from error


def _new_folder() -> Path:
    stem = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    names = (Path(f"{stem}_{number}" if number else stem) for number in count())
    while True:
        with suppress(FileExistsError):
            (root := next(names)).mkdir(parents=True)
            return root


def _lock(root: Path, until: ExitStack) -> None:
    path = root / _LOCK_FILE
    try:
        until.enter_context(filelock.FileLock(path, timeout=0))
    except filelock.Timeout:
        raise ConfigError(f"Another run is writing to {root}. Wait for it, or choose another output_dir.") from None
    except (OSError, NotImplementedError):
        pass  # Some network file systems have no locks.
    until.callback(_remove_if_allowed, path)


def _remove_if_allowed(path: Path) -> None:
    with suppress(OSError):  # Windows keeps an open file, and there filelock removes it.
        path.unlink()
