"""The check command: the checks on the first steps of a script that is not edited."""

import argparse
import json
import os
import sys
import tempfile
import traceback
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_finetune import console, own_files
from lightning_finetune.errors import ConfigError, FineTuneError

if TYPE_CHECKING:
    from lightning_finetune.audit.findings import Finding
    from lightning_finetune.commands.scripts.running import Outcome

DEFAULT_STEPS = 50
_FAILED = 2
_SHOW_CURSOR = "\x1b[?25h"


def main() -> None:
    options = _parser().parse_args()
    console.print_any_letter()
    script, *arguments = options.command
    try:
        _require_usable(path := own_files.user_path(script), options.output)
        # Imported late, so that --help answers at once.
        from lightning_finetune.commands.scripts.running import check_script

        leave = partial(_report_and_leave, Path.cwd(), options.output)
        sys.exit(check_script(path, arguments, steps=options.steps, skip=options.skip, at_end=leave).status)
    except FineTuneError as error:
        console.say(console.message_of(error))
        sys.exit(_FAILED)
    except Exception:  # Python's own status would be that of a finding.
        traceback.print_exc()
        sys.exit(_FAILED)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-finetune-check",
        usage="%(prog)s [--steps N] [--skip NAME] [--output FILE] SCRIPT [ITS ARGUMENTS]",
        description="Run a training script for its first steps, and list the faults in them. It saves over nothing.",
        epilog="The status is 0 for no finding, 1 for a finding, and 2 where the script failed or never trained.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=console.version_line())
    parser.add_argument(
        "--steps",
        metavar="N",
        type=_count,
        default=DEFAULT_STEPS,
        help="optimizer steps to watch (default: %(default)s)",
    )
    parser.add_argument(
        "--skip", metavar="NAME", action="append", default=[], help="a check to leave out; once for each"
    )
    parser.add_argument(
        "--output", metavar="FILE", type=lambda text: own_files.user_path(text).absolute(), help="the findings as JSON"
    )
    parser.add_argument(
        "command", metavar="SCRIPT", nargs=argparse.PARSER, help="all that follows it goes to the script"
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"takes a whole number from 1, not {text!r}")
    return int(text)


def _require_usable(script: Path, output: Path | None) -> None:
    if output is not None:
        own_files.require_replaceable(output, _is_findings)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output.parent).close()
            own_files.remove(output)  # It must not pass for the findings of a run that crashes.
        except OSError as error:
            raise ConfigError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
    if not script.is_file() or script.suffix in (".ipynb", ".sh"):
        raise ConfigError(f"There is no Python script at {script}. Give the file that you would give to `python`.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ConfigError("WORLD_SIZE says that this is one of several processes. Start the check in one alone.")


def _is_findings(path: Path) -> bool:
    return own_files.stored_json(path).keys() == {"findings"}


def _report_and_leave(folder: Path, output: Path | None, outcome: "Outcome") -> None:
    """With `os._exit`, since an exception would run the script's `except`, `finally` and atexit, which may save."""
    status = _FAILED
    try:
        # The script's progress bar has not ended its line, and may have hidden the cursor.
        console.show(_SHOW_CURSOR if sys.stdout.isatty() else "")
        console.show("\n\n".join([*(_described(each, folder) for each in outcome.findings), _summary(outcome)]))
        if output is not None:
            text = json.dumps({"findings": list(map(asdict, outcome.findings))}, indent=2)
            own_files.write_text(output, f"{text}\n", _is_findings)
        status = outcome.status
    except (OSError, FineTuneError) as error:
        console.say(f"Cannot write {output}: {error}")
    finally:
        os._exit(status)


def _described(finding: "Finding", folder: Path) -> str:
    if finding.file is None:
        return finding.message
    file = Path(finding.file)
    return f"{file.relative_to(folder) if file.is_relative_to(folder) else file}:{finding.line}: {finding.message}"


def _summary(outcome: "Outcome") -> str:
    found = _counted(len(outcome.findings), "finding") if outcome.findings else "No finding"
    if outcome.steps:
        total = f"{found} in {_counted(outcome.steps, 'step')}."
    else:
        total = (
            f"{found} before the first step." if outcome.findings else "Nothing was checked: the script made no step."
        )
    return f"{outcome.ending}\n{total}".lstrip()


def _counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


if __name__ == "__main__":
    main()
