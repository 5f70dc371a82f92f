"""The one way to write a file. It appears whole or not at all, and never in the place of one that is not ours."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_finetune.errors import ConfigError
from lightning_finetune.own_files import is_ours

STAGING_PREFIX = ".partial-"

# Whether a file is an earlier one of the kind that is to be written.
IsEarlier = Callable[[Path], bool]

# What `remove` took away: where a link pointed, or the mode of a file.
_removed: dict[Path, Path | int] = {}


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, in which `~` is the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on "~$book.xlsx"


def require_replaceable(path: Path, is_earlier: IsEarlier = is_ours) -> None:
    """Refuse all but a free place, an empty file and an earlier one of ours.

    Every write checks this. Call it before long work too, so that the work is not lost.
    """
    try:
        status = path.stat()
    except OSError:  # Nothing is there, or the write itself will say what is wrong.
        return
    with suppress(OSError):
        if stat.S_ISREG(status.st_mode) and (status.st_size == 0 or is_earlier(path.absolute())):
            return
    raise ConfigError(
        f"{path} already exists, and is not an earlier output of this kind, so it is never replaced.\n"
        "Choose another output, or move or delete what is there."
    )


@contextmanager
def atomic_path(path: str | os.PathLike[str], is_earlier: IsEarlier = is_ours) -> Iterator[Path]:
    """Yield a scratch path with the same name, which replaces `path` if the block ends without an error.

    The new file has the mode of the old one, and a link keeps pointing to it.
    """
    path = Path(path)
    require_replaceable(path, is_earlier)
    path.parent.mkdir(parents=True, exist_ok=True)
    removed = None if os.path.lexists(path) else _removed.get(path.absolute())
    target = Path(os.path.realpath(path.parent / removed if isinstance(removed, Path) else path))
    mode = target.stat().st_mode if target.exists() else removed
    # A folder beside the target keeps the rename on one file system. mkdtemp's would be for its owner only, and on
    # Windows the file would inherit that.
    staging = target.parent / f"{STAGING_PREFIX}{secrets.token_hex(6)}"
    staging.mkdir()
    try:
        if isinstance(mode, int):
            _set_mode(staging, staging.stat().st_mode & ~0o077)  # A private file is private while it is written.
        scratch = staging / path.name
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if isinstance(mode, int):
            _set_mode(scratch, mode)
        scratch.replace(target)
        if isinstance(removed, Path):  # Any earlier, a write that fails would bring the old file back.
            path.symlink_to(removed)
        _removed.pop(path.absolute(), None)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_text(path: str | os.PathLike[str], text: str, is_earlier: IsEarlier = is_ours) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path, is_earlier) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Remove a file of ours that is out of date. The one that this process writes there next gets its mode or link."""
    with suppress(FileNotFoundError):
        _removed[path.absolute()] = path.readlink() if path.is_symlink() else path.stat().st_mode
        path.unlink()


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # FAT and some network file systems have no modes.
        path.chmod(stat.S_IMODE(mode))
