"""The processes of a job each read the data, and the checkpoints that the first one writes."""

import tempfile
from pathlib import Path

from lightning_finetune.atomic import STAGING_PREFIX
from lightning_finetune.errors import ConfigError
from lightning_finetune.run import ranks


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
    mark = ranks.on_first(lambda: root / Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=root)).name)
    seen = ranks.gather(mark.exists())
    ranks.alone(mark.rmdir)
    if not all(seen):
        raise ConfigError(
            f"Process {seen.index(False)} does not see the first one's output_dir, {root}, but must read the "
            "checkpoints in it.\nSet output_dir to an absolute path on a file system that all nodes share."
        )
