"""The prediction command."""

import argparse
import io
import os
import signal
import sys

from lightning_finetune import console
from lightning_finetune.errors import FineTuneError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-finetune-predict",
        description="Write a file's rows as CSV, in order, with the model's prediction and confidence added.",
    )
    parser.add_argument("model_folder", metavar="MODEL_FOLDER", help="the model/ folder of a run")
    parser.add_argument("file", metavar="FILE", help="a table in any format that training reads, or a text per line")
    parser.add_argument("--output", metavar="FILE.csv", help="where to write (default: the standard output)")
    parser.add_argument(
        "--text-column", metavar="NAME", action="append", help="where the file leaves doubt; for a pair, once for each"
    )
    parser.add_argument("--encoding", metavar="NAME", help="needed only where the file leaves doubt")
    return parser


def main() -> None:
    options = _parser().parse_args()
    options.output = None if options.output == "-" else options.output
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", newline="")
    try:
        # Imported late, so that --help does not wait for torch.
        from lightning_finetune.prediction.predictor import Predictor

        with console.own_warnings():
            rows = Predictor(options.model_folder).predict_file(
                options.file, options.output, text_column=options.text_column, encoding=options.encoding, progress=True
            )
        sys.stdout.flush()
    except FineTuneError as error:
        console.say(console.message_of(error))
        sys.exit(console.status_of(error))
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    except KeyboardInterrupt:
        console.say("Interrupted.")
        sys.exit(128 + signal.SIGINT)
    if options.output:
        console.say(f"Wrote {rows:,} rows to {options.output}")


if __name__ == "__main__":
    main()
