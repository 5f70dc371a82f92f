"""One device's process, which launch.py starts. Its input is the job, and its argument a folder to say how it ended."""

import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from lightning_finetune import console
from lightning_finetune.commands.importing import importing_for_good
from lightning_finetune.errors import FineTuneError
from lightning_finetune.own_files import write_text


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
    pipe = _take_standard_input()
    with os.fdopen(pipe, "rb", closefd=False) as lines:
        config, hardware, job = json.loads(lines.readline())
    threading.Thread(target=_end_with_the_launcher, args=[pipe], daemon=True).start()
    console.print_any_letter()
    # Imported late, so that a launcher killed during these seconds is noticed too.
    with importing_for_good("lightning_finetune.commands.launch"):
        from lightning_finetune.commands.launch import Ending, run_here
    from lightning_finetune.run.machine.devices import Hardware
    from lightning_finetune.run.settings import Settings

    folder = Path(sys.argv[1])
    try:
        ending = run_here(Settings.of(config), Hardware(**hardware), job)
    except FineTuneError as error:
        ending = Ending(console.status_of(error), message=console.message_of(error))
    except Exception:
        ending = Ending(1, message=traceback.format_exc())
    write_text(folder / f"ending-{int(os.environ['RANK']):06}.json", json.dumps(ending))
    return ending.status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
