"""A run's exported files beside transformers' pipeline, on the same texts and threads.

python train.py +experiment=bert_reviews 'export.formats=[torchscript,onnx_int8,huggingface]' output_dir=RUN
python benchmarks/serving.py RUN/model [--file LABELLED.csv] [--threads 2] [--rows 200] [--only speed start accuracy]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from lightning_finetune import Predictor
from lightning_finetune.data import read_labelled_text
from lightning_finetune.data.samples import sample_columns
from lightning_finetune.data.text.encoder import TextEncoder
from lightning_finetune.model_folder import FILE_OF_FORMAT, files_in, read_model_config

FORMATS = ("torchscript", "onnx", "onnx_int8")
DEFAULTS = "pipeline at its defaults"
FIRST_ANSWER = (
    "import sys, lightning_finetune as f; f.Predictor(sys.argv[1], format=sys.argv[2]).predict(['Fine tea.'])"
)


def labelled_texts(file):
    if file:
        rows = read_labelled_text(file)
        return list(rows.texts), list(rows.labels)
    columns = sample_columns("fine_foods_test")
    return list(columns["review"]), list(columns["score"])


def read_at_once(folder, texts):
    """The places of the texts that need no windows. The pipeline would cut the others, unlike Predictor."""
    config = read_model_config(folder)
    if not config.get("window_length"):  # Both cut them.
        return range(len(texts))
    encodings = TextEncoder.open(folder, config).tokenizer.backend.encode_batch(texts)
    return [at for at, each in enumerate(encodings) if len(each) <= config["max_length"]]


def contestants(folder, batch_sizes):
    """Each turns texts into labels."""
    import transformers

    pipeline = transformers.pipeline("text-classification", str(folder / "hf"), device="cpu")

    def theirs(texts, **options):
        return [answer["label"] for answer in pipeline(texts, truncation=True, **options)]

    def ours(name):
        model = Predictor(folder, format=name)
        return lambda texts: [answer.label for answer in model.predict(texts)]

    found = {DEFAULTS: theirs}
    for size in batch_sizes:
        found[f"pipeline, batches of {size}, sorted"] = lambda texts, n=size: theirs(
            sorted(texts, key=len), batch_size=n
        )
    return found | {FILE_OF_FORMAT[name]: ours(name) for name in FORMATS}


def seconds_of(call, *arguments, **options):
    started = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - started


def report_speed(all_of, texts, rounds):
    """They take turns, so that a slow spell of the machine falls on all."""
    seconds = {name: [] for name in all_of}
    for answer in all_of.values():
        answer(texts[:4])
    for _ in range(rounds):
        for name, answer in all_of.items():
            seconds[name].append(seconds_of(answer, texts))
    rates = {name: len(texts) / statistics.median(each) for name, each in seconds.items()}
    best = max(rate for name, rate in rates.items() if name.startswith("pipeline"))
    for name, rate in rates.items():
        print(
            f"{name:34}{rate:7.1f} rows/s, {rate / rates[DEFAULTS]:.2f} of the defaults, {rate / best:.2f} of the best"
        )


def report_start(folder):
    """From the start of a new process to its first answer."""
    seconds = {}
    for name in FORMATS:
        command = [sys.executable, "-c", FIRST_ANSWER, folder, name]
        seconds[name] = statistics.median(seconds_of(subprocess.run, command, check=True) for _ in range(3))
        share = seconds[name] / seconds["torchscript"]
        print(f"{FILE_OF_FORMAT[name]:34}{seconds[name]:7.2f} s to the first answer, {share:.2f} of model.pt's")


def report_size(folder):
    sizes = {name: sum(file.stat().st_size for file in files_in(folder / name)) for name in FILE_OF_FORMAT.values()}
    for name, size in sizes.items():
        if size:
            print(f"{name:34}{size / 1e6:7.2f} MB, {size / sizes['hf']:.3f} of the pipeline's folder")


def report_accuracy(all_of, texts, labels):
    for name in (DEFAULTS, FILE_OF_FORMAT["onnx_int8"]):
        right = sum(found == label for found, label in zip(all_of[name](texts), labels, strict=True))
        print(f"{name:34}{right / len(texts):7.3f} accuracy on {len(texts):,} rows")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--file", help="default: the test rows of the fine-food reviews")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rows", type=int, default=200, help="how many are timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 8, 32])
    parser.add_argument(
        "--only", nargs="+", choices=["speed", "start", "accuracy"], default=["speed", "start", "accuracy"]
    )
    options = parser.parse_args()

    # Both torch, which is not yet imported, and the Predictor follow it.
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(options.threads)
    from machine import processor

    texts, labels = labelled_texts(options.file)
    kept, count = read_at_once(options.folder, texts), len(texts)
    texts, labels = [texts[at] for at in kept], [labels[at] for at in kept]
    all_of = contestants(options.folder, options.batch_sizes)
    print(f"{processor()}, threads: {sys.modules['torch'].get_num_threads()}")
    print(f"{count - len(texts):,} of {count:,} texts are left out, which the pipeline alone would cut")
    report_size(options.folder)
    if "speed" in options.only:
        report_speed(all_of, texts[: options.rows], options.rounds)
    if "start" in options.only:
        report_start(options.folder)
    if "accuracy" in options.only:
        report_accuracy(all_of, texts, labels)


if __name__ == "__main__":
    main()
