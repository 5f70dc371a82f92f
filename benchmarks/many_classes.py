"""The memory of a whole run on a file with many classes, and the time of its baselines.

python benchmarks/many_classes.py [--rows 20000] [--classes 5000] [KEY=VALUE ...]
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

TRAIN = Path(__file__).resolve().parents[1] / "train.py"


def write_rows(path, rows, classes):
    """Twelve words of Zipf's law to a row, and two of its class's three."""
    rng = np.random.default_rng(0)
    own_words = rng.integers(1000, 30_000, size=(classes, 3))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label in np.arange(rows) % classes:
            words = [*rng.zipf(1.2, 12) % 30_000, *rng.choice(own_words[label], 2, replace=False)]
            writer.writerow([" ".join(map(str, rng.permutation(words))), f"class_{label}"])


def watch(command, log):
    """The peak of the memory of all its processes, and the seconds from the first baseline to its end."""
    peak, baselines_began = 0, None
    with log.open("wb") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        if baselines_began is None and b"Scoring the" in log.read_bytes():
            baselines_began = time.monotonic()
        time.sleep(0.05)
    if process.returncode or baselines_began is None:
        sys.exit(log.read_text())
    return peak, time.monotonic() - baselines_began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--classes", type=int, default=5000)
    options, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_rows(folder / "rows.csv", options.rows, options.classes)
        places = [f"data.path={folder / 'rows.csv'}", f"output_dir={folder / 'run'}"]
        began = time.monotonic()
        peak, seconds = watch([sys.executable, TRAIN, "+experiment=bert_reviews", *places, *overrides], folder / "log")
        result = json.loads((folder / "run" / "result.json").read_text())
    print(f"{options.rows:,} rows, {options.classes:,} classes: {time.monotonic() - began:.0f} s, {peak / 1e9:.2f} GB")
    print(f"From the baselines on: {seconds:.1f} s. TF-IDF's accuracy: {result['baselines']['tfidf']['accuracy']:.3f}")
    print(*result["warnings"], sep="\n")


if __name__ == "__main__":
    main()
