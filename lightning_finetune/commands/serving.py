"""What the commands that take a model folder share: their arguments, and how they end."""

import argparse
import sys
from collections.abc import Callable
from types import FrameType

from lightning_finetune import console
from lightning_finetune.errors import FineTuneError
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.run.machine.signals import handling_stop_signals


def parser_for(command: str, description: str, *, file_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"lightning-finetune-{command}", description=description)
    parser.add_argument("--version", action="version", version=console.version_line())
    parser.add_argument("model_folder", metavar="MODEL_FOLDER", help="the model/ folder of a run")
    parser.add_argument("file", metavar="FILE", help=file_help)
    parser.add_argument(
        "--format", metavar="NAME", help=f"the file to run (default: the first there of {', '.join(FILE_OF_FORMAT)})"
    )
    parser.add_argument(
        "--text-column", metavar="NAME", action="append", help="where the file leaves doubt; for a pair, once for each"
    )
    parser.add_argument("--encoding", metavar="NAME", help="needed only where the file leaves doubt")
    return parser


def run_command(action: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    try:
        with handling_stop_signals(_stop), console.own_warnings():
            action(options)
        sys.stdout.flush()
    except FineTuneError as error:
        console.say(console.message_of(error))
        sys.exit(console.status_of(error))
    except OSError as error:
        # Files have errors of their own, so this is the standard output.
        console.abandon(sys.stdout)
        # A reader such as `head` has all that it wants.
        if not isinstance(error, BrokenPipeError):
            console.say(f"Cannot write to the standard output: {error.strerror}. Make room, or use --output.")
            sys.exit(1)


def _stop(number: int, frame: FrameType | None) -> None:
    """As an exception, so that a file in the making is removed."""
    console.say("Interrupted.")
    sys.exit(128 + number)
