"""One device's process of a job that launch.py started. Its argument is the folder that they share."""

import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from lightning_finetune import console
from lightning_finetune.atomic import write_text
from lightning_finetune.errors import FineTuneError


def _take_standard_input() -> int:
    """Move the launcher's pipe aside. On Windows, numpy's import can hang while a thread reads standard input."""
    pipe = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def _end_with_the_launcher(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


def main() -> int:
    threading.Thread(target=_end_with_the_launcher, args=[_take_standard_input()], daemon=True).start()
    console.print_any_letter()
    # Imported late, so that a launcher killed during these seconds is noticed too.
    from lightning_finetune.commands.launch import Outcome, run_here
    from lightning_finetune.run.devices import Hardware

    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_bytes())
    try:
        outcome = run_here(job["settings"], Hardware(**job["hardware"]))
    except FineTuneError as error:
        outcome = Outcome(console.status_of(error), message=console.message_of(error))
    except Exception:
        outcome = Outcome(1, message=traceback.format_exc())
    write_text(folder / f"outcome-{int(os.environ['RANK']):06}.json", json.dumps(outcome))
    return outcome.status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
