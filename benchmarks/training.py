"""Rows per second and peak memory of our run, of Hugging Face's Trainer, and the limit that the matmul rate sets.

    python benchmarks/training.py [--model NAME | --generated SIZE] [--precision 32|bf16|16] [--steps N] [--rounds N]

The contenders take turns on the same rows, each in a process of its own. docs/speed.md has the method.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from generated import SIZES, model_for, training_and_test_reviews, write_reviews
from machine import default_precision, hardware, on_one_gpu_at_most, python_of
from transformers import AutoTokenizer
from transformers.trainer_pt_utils import LengthGroupedSampler

ROOT = Path(__file__).resolve().parents[1]
BATCH_SIZE = 32
MAX_LENGTH = 256
TITLES = {
    "ours": "lightning-finetune",
    "ours_compiled": "lightning-finetune, compiled",
    "checkout": "the other checkout",
    "default": "Trainer, defaults",
    "best": "Trainer, best settings",
    "compiled": "Trainer, compiled, one length",
    "limit": "limit, torch's matmul",
    "onednn_limit": "limit, oneDNN's matmul",
}
ON_A_CPU = ["ours", "default", "best", "limit", "busy_ours", "busy_best"]
ON_A_GPU = ["ours", "default", "best", "limit", "compiled", "ours_compiled"]


def parse_options():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--generated",
        nargs="?",
        choices=SIZES,
        const="base" if on_gpu else "tiny",
        help="random weights and generated rows, which need no network. With no size: base on a GPU, else tiny",
    )
    parser.add_argument("--precision", choices=["32", "bf16", "16"], default=default_precision())
    parser.add_argument("--steps", type=int, help="1 to 125. Default: 125 on a GPU, else 20, and 3 for tiny")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=sorted({*ON_A_CPU, *ON_A_GPU} - {"ours"}), help="beside ours")
    parser.add_argument("--checkout", type=Path, help="another checkout of this project, to take turns too")
    options = parser.parse_args()
    if options.steps is None:
        options.steps = 3 if options.generated == "tiny" else 125 if on_gpu else 20
    if not 1 <= options.steps <= 125 or options.rounds < 1:
        parser.error("--steps must be from 1 to 125, which is all the reviews, and --rounds at least 1")
    options.contenders = ["ours", *options.only] if options.only else ON_A_GPU if on_gpu else ON_A_CPU
    if options.checkout:
        options.contenders.insert(1, "checkout")
    return options


def write_rows(folder, options):
    """Write the rows as CSV files for our run, and as token ids for the others. Returns the token ids.

    Grouping by length works better on many rows than on few. So that a short run does not hold the Trainer back, the
    rows are whole batches out of a grouped epoch over all the reviews, evenly spread from short to long.
    """
    reviews, held_out = training_and_test_reviews(generated=options.generated)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer([text for text, _ in reviews], truncation=True, max_length=MAX_LENGTH)["input_ids"]
    torch.manual_seed(0)
    order = list(LengthGroupedSampler(BATCH_SIZE, lengths=[len(row) for row in ids]))
    batches = [order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE)]
    batches.sort(key=lambda batch: max(len(ids[row]) for row in batch))
    spread = [batches[(2 * step + 1) * len(batches) // (2 * options.steps)] for step in range(options.steps)]
    grouped = [row for batch in reversed(spread) for row in batch]

    write_reviews(folder / "train.csv", [reviews[row] for row in random.Random(0).sample(grouped, len(grouped))])
    write_reviews(folder / "validation.csv", held_out[:BATCH_SIZE])
    write_reviews(folder / "test.csv", held_out[BATCH_SIZE : 2 * BATCH_SIZE])
    job = {
        **{name: getattr(options, name) for name in ("model", "precision", "steps")},
        "batch_size": BATCH_SIZE,
        "max_length": MAX_LENGTH,
        "rows": [{"input_ids": ids[row], "labels": int(reviews[row][1] == "great")} for row in grouped],
    }
    (folder / "job.json").write_text(json.dumps(job))
    return [ids[row] for row in grouped]


@contextmanager
def one_busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def take_turn(name, folder, checkout):
    """Returns the rates and the peak resident memory in MiB, or None after a failure."""
    python, root, role = (python_of(checkout), checkout, "ours") if name == "checkout" else (sys.executable, ROOT, name)
    module = "benchmarks.training_ours" if role.startswith("ours") else "benchmarks.training_rivals"
    shutil.rmtree(folder / "ours", ignore_errors=True)
    with (folder / "log.txt").open("w") as log:
        command = [python, "-m", module, role, folder]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=on_one_gpu_at_most(), cwd=root)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        print(f"{(folder / 'log.txt').read_text()}\n{TITLES[name]} ended with status {process.returncode}.")
        return None
    memory = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    rates = json.loads((folder / "rates.json").read_text())
    return {name if key == role else key: rate for key, rate in rates.items()}, memory


def print_table(heading, turns):
    """`turns` holds each contender's rate and memory in each round."""
    if "ours" not in turns:
        return
    our_rates, our_memories = zip(*turns["ours"], strict=True)
    print(f"\n{heading:32}{'rows/s':>8}{'range':>18}{'ours / this':>13}{'peak MiB':>10}{'ours / this':>13}")
    for name, each in turns.items():
        rates, memories = zip(*each, strict=True)
        rate, extremes = statistics.median(rates), f"{min(rates):.1f} - {max(rates):.1f}"
        line = f"{TITLES[name]:32}{rate:8.1f}{extremes:>18}{statistics.median(our_rates) / rate:13.2f}"
        if not name.endswith("limit"):
            line += f"{max(memories):10.0f}{max(our_memories) / max(memories):13.2f}"
        print(line)


def compare(folder, options):
    """Returns whether every contender came through. One that fails does not cost the others' figures."""
    tables, all_ran = {}, True
    for number in range(1, options.rounds + 1):
        for contender in options.contenders:
            is_busy = contender.startswith("busy_")
            heading = "beside one busy process" if is_busy else "alone"
            with one_busy_process() if is_busy else nullcontext():
                turn = take_turn(contender.removeprefix("busy_"), folder, options.checkout)
            if turn is None:
                all_ran = False
                continue
            rates, memory = turn
            for name, rate in rates.items():
                tables.setdefault(heading, {}).setdefault(name, []).append((rate, memory))
                print(f"round {number}, {heading}: {TITLES[name]}: {rate:.1f} rows/s", flush=True)
    for heading, turns in tables.items():
        print_table(heading, turns)
    return all_ran


def main():
    options = parse_options()
    model = f"random BERT ({options.generated})" if options.generated else options.model
    print(f"{model}, precision {options.precision}, {hardware()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options.model = model_for(options, folder)
        rows = write_rows(folder, options)
        print(f"{options.steps} steps of {BATCH_SIZE} rows, {statistics.mean(map(len, rows)):.0f} real tokens a row")
        sys.exit(0 if compare(folder, options) else 1)


if __name__ == "__main__":
    main()
