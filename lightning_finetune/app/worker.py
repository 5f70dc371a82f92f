"""One device's process of a job that launch.py started. Its argument is the folder that they share."""

import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from lightning_finetune.app import console
from lightning_finetune.atomic import write_text
from lightning_finetune.errors import FineTuneError


def _end_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> int:
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    # Imported late, so that a launcher killed during these seconds is noticed too.
    from lightning_finetune.app.launch import Outcome, launch

    folder = Path(sys.argv[1])
    try:
        outcome = launch(json.loads((folder / "settings.json").read_bytes()))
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
