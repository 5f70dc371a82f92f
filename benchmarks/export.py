"""Seconds to export and verify an encoder, beside those of a plain trace that verifies nothing.

python benchmarks/export.py [--model NAME] [--formats pt onnx pt2] [--batch-size 32] [--length 256]
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers

from lightning_finetune import export_model
from lightning_finetune.models.classifiers import TextClassifier
from lightning_finetune.torchscript import access


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--formats", nargs="+", choices=["pt", "onnx", "pt2"], default=["pt", "onnx", "pt2"])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    encoder = transformers.AutoModel.from_pretrained(options.model)
    model = TextClassifier(encoder, encoder.config.hidden_size, classes=2, dropout=0.1).eval()
    mask = (torch.arange(options.length) < torch.randint(1, options.length + 1, (options.batch_size, 1))).long()
    example = torch.randint(1, encoder.config.vocab_size, mask.shape) * mask, mask
    print(f"{options.model}, example {list(mask.shape)}, {torch.get_num_threads()} threads, torch {torch.__version__}")

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            access.save(access.trace(model, example, check_trace=False), Path(folder, "plain.pt"))
        plain = time.perf_counter() - started
        print(f"plain trace {plain:5.1f} s")
        for suffix in options.formats:
            started = time.perf_counter()
            report = export_model(model, Path(folder, f"model.{suffix}"), example)
            seconds = time.perf_counter() - started
            print(
                f".{suffix:<10} {seconds:5.1f} s, {seconds / plain:.1f} times the plain trace; "
                f"{report.route}, largest difference {report.max_difference:.1g}"
            )


if __name__ == "__main__":
    main()
