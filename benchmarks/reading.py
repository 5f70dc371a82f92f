"""Time and peak memory of reading and splitting generated reviews, at two sizes.

    python benchmarks/reading.py                          # 100,000 and 1,000,000 reviews as CSV
    python benchmarks/reading.py --format tsv.gz jsonl    # also: parquet
    python benchmarks/reading.py --limits                 # files at and past the limits; or --limits xlsx wide

Each size runs in a fresh process. Memory is its peak on top of the imports, as a multiple of the texts' UTF-8 size.
With --limits it is the whole process's peak, and a file that takes over 5 s or 500 MB makes the exit status 1.
"""

import argparse
import csv
import gzip
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from lightning_finetune import DataError
from lightning_finetune.data import read_labelled_text
from lightning_finetune.data.splits import split_rows
from lightning_finetune.data.text.hashes import text_hashes

FORMATS = ("csv", "tsv.gz", "jsonl", "parquet")
COLUMNS = ("review_id", "product_id", "star_rating", "helpful_votes", "review_headline", "review_body", "review_date")
PROSE = (
    "the kettle lid broke after a week, but it boils fast and I like how it looks. My sister bought one too, and hers "
    "still works. Delivery was slow; the price is fair for what you get, and the manual could not be worse."
)


def generate(count):
    """Reviews of about 400 characters. One in 20 repeats another, one in 20 has quotes, and one in 50 an accent."""
    rng = random.Random(0)
    words = PROSE.split()
    sentences = [" ".join(rng.choices(words, k=rng.randint(5, 25))) for _ in range(20_000)]
    text = ""
    for number in range(count):
        if number % 20 != 19:
            text = " ".join(rng.choices(sentences, k=rng.randint(2, 9)))
            text += ' So much for "the best".' * (number % 20 == 3) + " Très bien." * (number % 50 == 7)
        stars = rng.choice((1, 2, 3, 4, 4, 5, 5, 5, 5, 5))
        yield f"R{number:012}", f"B{number % 5000:09}", stars, number % 7, f"{stars} of five", text, "2015-08-31"


def write(path, rows):
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        batches = iter(lambda: list(islice(rows, 50_000)), [])
        tables = (pa.table(list(zip(*batch, strict=True)), names=COLUMNS) for batch in batches)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
    elif path.suffix == ".gz":  # Unquoted, as Amazon's files are.
        with gzip.open(path, "wt", compresslevel=1, encoding="utf-8") as file:
            file.write("\t".join(COLUMNS) + "\n")
            file.writelines("\t".join(map(str, row)) + "\n" for row in rows)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if path.suffix == ".jsonl":
                file.writelines(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows)
            else:
                csv.writer(file).writerow(COLUMNS)
                csv.writer(file).writerows(rows)


def peak_bytes():
    if sys.platform == "linux":  # There, getrusage also counts the peak of the process that started this one.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(path):
    if path.suffix == ".parquet":
        import pyarrow.compute
        import pyarrow.parquet  # noqa: F401
    imports, start = peak_bytes(), time.perf_counter()
    data = read_labelled_text(path)
    read = time.perf_counter()
    parts = split_rows(data.labels.ids, (0.8, 0.1, 0.1), seed=0, groups=text_hashes(data.texts))
    end, memory = time.perf_counter(), peak_bytes() - imports
    text_bytes = sum(len(text.encode()) for text in data.texts)
    return {
        "rows": sum(map(len, parts)),
        "read": read - start,
        "split": end - read,
        "memory": memory,
        "text": text_bytes,
    }


def measure_answer(path):
    start = time.perf_counter()
    try:
        answer = f"{len(read_labelled_text(path).texts):,} rows"
    except DataError as error:
        answer = str(error).removeprefix(str(path)).lstrip(", ").partition("\n")[0]
    return {"seconds": time.perf_counter() - start, "memory": peak_bytes(), "answer": answer}


def try_limits(words):
    """Print how each file whose name holds one of the words is answered, and return those that took too much."""
    from oversized_files import FILES

    print("| file | size, kB | s | peak, MB | answer |")
    print("|---|---:|---:|---:|---|")
    too_costly = []
    for name, make in FILES.items():
        if words and not any(word in name for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / name
            size = path.write_bytes(make())
            run = json.loads(subprocess.check_output([sys.executable, __file__, "--answer", path]))
        cells = f"{size / 1e3:,.0f} | {run['seconds']:.1f} | {run['memory'] / 1e6:.0f} | {run['answer']:.90}"
        print(f"| {name} | {cells} |", flush=True)
        if run["seconds"] > 5 or run["memory"] > 500e6:
            too_costly.append(name)
    return too_costly


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the larger size; the other is a tenth of it")
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=["csv"])
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--limits", nargs="*", metavar="WORD", help="try oversized files: all, or those named so")
    parser.add_argument("--answer", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.answer:
        print(json.dumps(measure_answer(arguments.answer)))
        return
    if arguments.limits is not None:
        if too_costly := try_limits(arguments.limits):
            sys.exit(f"Over 5 s or 500 MB: {', '.join(too_costly)}")
        return
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return

    print("| format | rows | text, MB | read, s | split, s | total, s | peak, MB | peak / text |")
    print("|---|" + "---:|" * 7)
    for suffix in arguments.format:
        for count in (arguments.rows // 10, arguments.rows):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / f"reviews.{suffix}"
                write(path, generate(count))
                run = json.loads(subprocess.check_output([sys.executable, __file__, "--measure", path]))
            if run["rows"] != count:
                sys.exit(f"{count:,} rows were written as {suffix}, but {run['rows']:,} were read.")
            print(
                f"| {suffix} | {count:,} | {run['text'] / 1e6:.0f} | {run['read']:.1f} | {run['split']:.1f} "
                f"| {run['read'] + run['split']:.1f} | {run['memory'] / 1e6:.0f} | {run['memory'] / run['text']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
