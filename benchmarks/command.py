"""Seconds from a CSV file to the verified model, by phase, beside a Trainer script that trains, tests and saves.

    python benchmarks/command.py [--precision 32|bf16|16] [--rounds N] [--checkout FOLDER] [--only NAME ...]

The contenders take turns on the fine-food reviews, for one epoch at 256 tokens, each in a new process.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from command_clock import FUNCTIONS_OF_PHASE
from generated import SIZES, model_for, training_and_test_reviews, write_reviews
from machine import default_precision, hardware, on_one_gpu_at_most, python_of
from transformers import AutoModel, AutoTokenizer

HERE = Path(__file__).resolve().parent
CONTENDERS = ("ours", "checkout", "trainer")
LINES = (*FUNCTIONS_OF_PHASE, "the rest", "total")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--generated", choices=SIZES, help="random weights and generated rows, which need no network")
    parser.add_argument("--rows", type=int, default=4000, help="to train on, 100 to 4,000. A quarter as many test")
    parser.add_argument("--precision", choices=["32", "bf16", "16"], default=default_precision())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--checkout", type=Path, help="another checkout of this project, run in its .venv if it has one"
    )
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="these contenders alone")
    parser.add_argument("--keep", type=Path, help="a new folder, for the rows and each contender's last run and log")
    options = parser.parse_args()
    if not 100 <= options.rows <= 4000 or options.rounds < 1:
        parser.error("--rows must be from 100 to 4000, and --rounds at least 1")
    options.only = options.only or [name for name in CONTENDERS if options.checkout or name != "checkout"]
    if "checkout" in options.only and not (options.checkout and (options.checkout / "train.py").is_file()):
        parser.error("--checkout must name a folder that has a train.py")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists. Give --keep a new folder")
    return options


def write_rows(folder, options):
    parts = training_and_test_reviews(generated=options.generated)
    for name, rows, count in zip(("train", "test"), parts, (options.rows, options.rows // 4), strict=True):
        write_reviews(folder / f"{name}.csv", rows[:count])


def command_of(name, folder, options):
    """The Python to use, then the script and its arguments."""
    train, test, output = folder / "train.csv", folder / "test.csv", folder / name
    if name == "trainer":
        return sys.executable, HERE / "command_trainer.py", options.model, options.precision, train, test, output
    root = HERE.parent if name == "ours" else options.checkout.resolve()
    settings = {
        "+experiment": "bert_reviews",
        "model.name": f"'{options.model}'",
        "data.path": f"'{train}'",
        "data.test_path": f"'{test}'",
        "data.max_length": 256,
        "trainer.max_epochs": 1,
        "precision": options.precision,
        "output_dir": f"'{output}'",
    }
    python = python_of(root) if name == "checkout" else sys.executable
    return python, root / "train.py", *(f"{key}={value}" for key, value in settings.items())


def take_turn(name, folder, options):
    """Returns the seconds of each line and the test accuracy, or None after a failure."""
    shutil.rmtree(folder / name, ignore_errors=True)
    python, *script = command_of(name, folder, options)
    command, log = [python, HERE / "command_clock.py", folder / "seconds.json", *script], folder / f"{name}.log"
    with log.open("w") as file:
        started = time.perf_counter()
        status = subprocess.call(command, stdout=file, stderr=file, env=on_one_gpu_at_most(), cwd=folder)
        total = time.perf_counter() - started
    if status:
        print(f"{log.read_text()}\n{name} ended with status {status}.", flush=True)
        return None
    seconds = json.loads((folder / "seconds.json").read_text())
    accuracy = json.loads((folder / name / "result.json").read_text())["test"]["accuracy"]
    return {**seconds, "the rest": total - sum(seconds.values()), "total": total, "accuracy": accuracy}


def print_table(turns):
    def show(title, cell):
        print(f"{title:24}" + "".join(f"{cell(each):>16}" for each in turns.values()))

    def median(each, line):
        return statistics.median(turn.get(line, 0) for turn in each)

    print(f"\n{'median seconds':24}" + "".join(f"{name:>16}" for name in turns))
    for line in LINES:
        show(line, lambda each, line=line: f"{seconds:.1f}" if (seconds := median(each, line)) else "")
    show("range", lambda each: " - ".join(f"{end(turn['total'] for turn in each):.0f}" for end in (min, max)))
    if "ours" in turns:
        show("ours / this", lambda each: f"{median(turns['ours'], 'total') / median(each, 'total'):.2f}")
    show("test accuracy", lambda each: f"{median(each, 'accuracy'):.3f}")


def compare(folder, options):
    """Returns whether every contender came through. One that fails does not cost the others' figures."""
    turns, all_ran = {}, True
    for number in range(1, options.rounds + 1):
        for name in options.only:
            if (turn := take_turn(name, folder, options)) is None:
                all_ran = False
                continue
            turns.setdefault(name, []).append(turn)
            phases = ", ".join(f"{line} {turn[line]:.1f}" for line in LINES if line in turn)
            print(f"round {number}, {name}: {phases} s; accuracy {turn['accuracy']:.3f}", flush=True)
    print_table(turns)
    return all_ran


def main():
    options = parse_options()
    model = f"random BERT ({options.generated})" if options.generated else options.model
    print(f"{model}, {options.rows:,} rows, precision {options.precision}, {hardware()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        options.model = model_for(options, folder)
        for kind in (AutoModel, AutoTokenizer):  # So that no contender pays for the download.
            kind.from_pretrained(options.model)
        write_rows(folder, options)
        sys.exit(0 if compare(folder, options) else 1)


if __name__ == "__main__":
    main()
