"""The most memory that an export takes, in the exporting process and the verifying one together.

python benchmarks/export_memory.py [--format pt] [--batch-size 2] [--length 128]

The model is BERT-base with random weights. The figure is the sum of the two resident sizes, read 50 times a second, so
the libraries that both have loaded count twice.
"""

import argparse
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers

from lightning_finetune import export_model


def watch(sizes, done):
    own = psutil.Process()
    while not done.wait(0.02):
        with suppress(psutil.NoSuchProcess):
            sizes.append(sum(process.memory_info().rss for process in (own, *own.children())))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", choices=["pt", "onnx", "pt2"], default="pt")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(transformers.BertConfig())
    mask = (torch.arange(options.length) < torch.randint(1, options.length + 1, (options.batch_size, 1))).long()
    example = {"input_ids": torch.randint(1, model.config.vocab_size, mask.shape) * mask, "attention_mask": mask}
    weights = sum(weight.nbytes for weight in model.parameters())

    sizes, done, started = [], threading.Event(), time.perf_counter()
    threading.Thread(target=watch, args=(sizes, done), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        report = export_model(model, Path(folder, f"model.{options.format}"), example)
    done.set()
    print(f".{options.format} by {report.route} in {time.perf_counter() - started:.0f} s")
    print(
        f"{sizes[0] / 1e9:.2f} GB before, "
        f"{max(sizes) / 1e9:.2f} GB at the peak, {max(sizes) / weights:.1f} times the {weights / 1e6:.0f} MB of weights"
    )


if __name__ == "__main__":
    main()
