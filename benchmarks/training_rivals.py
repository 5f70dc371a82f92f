"""One turn of a contender other than ours. training.py starts it: it reads FOLDER/job.json and writes rates.json."""

import collections
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

from lightning_finetune.unpadding.hardware import keep_freed_memory, onednn_is_faster_than_blas
from lightning_finetune.unpadding.linear import onednn_linear, onednn_linear_works

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class LastEpochClock(transformers.TrainerCallback):
    """Times the steps and their data loading, and stops before the Trainer saves its checkpoint."""

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.start = now()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == state.max_steps:
            self.seconds = now() - self.start


def trainer_rate(name, job, folder):
    settings = {"per_device_train_batch_size": job["batch_size"], "num_train_epochs": 1, "use_cpu": DEVICE == "cpu"}
    settings |= {"bf16": job["precision"] == "bf16", "fp16": job["precision"] == "16", "save_strategy": "no"}
    padding = {}
    if name == "best":
        # The rows come in the batches that "group_by_length" made of the whole data set.
        settings |= {"train_sampling_strategy": "sequential", "optim": "adamw_torch_fused"}
    elif name == "compiled":
        # The first epoch compiles, and is not timed.
        settings |= {"torch_compile": True, "optim": "adamw_torch_fused", "num_train_epochs": 2}
        padding = {"padding": "max_length", "max_length": job["max_length"]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    clock = LastEpochClock()
    transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(job["model"], dtype=torch.float32),
        transformers.TrainingArguments(str(folder / name), **settings),
        data_collator=transformers.DataCollatorWithPadding(tokenizer, **padding),
        train_dataset=job["rows"],
        callbacks=[clock],
    ).train()
    return {name: len(job["rows"]) / clock.seconds}


def limit_rates(job):
    """The rows per second if a step were only its matrix products on real tokens, each at the rate of a large one."""
    keep_freed_memory()  # Page faults are not part of the limit.
    encoder = transformers.AutoModel.from_pretrained(job["model"])
    shapes = collections.Counter(
        tuple(module.weight.shape)
        for name, module in encoder.named_modules()
        if isinstance(module, torch.nn.Linear) and not name.startswith("pooler")
    )
    lengths = [len(row["input_ids"]) for row in job["rows"]]
    weights = sum(count * outputs * inputs for (outputs, inputs), count in shapes.items())
    attention_width = 2 * encoder.config.hidden_size * encoder.config.num_hidden_layers
    # Each product of the forward pass has two more in the backward pass.
    per_row = statistics.mean(3 * (weights * length + attention_width * length**2) for length in lengths)

    products = {"limit": torch.nn.functional.linear}
    if DEVICE == "cpu" and job["precision"] == "32" and onednn_is_faster_than_blas() and onednn_linear_works():
        products["onednn_limit"] = onednn_linear
    tokens = sum(lengths) // job["steps"]
    rates = {}
    for name, product in products.items():
        seconds = sum(count * time_product(product, tokens, shape, job) for shape, count in shapes.items())
        rates[name] = tokens * weights / seconds / per_row
    return rates


def time_product(product, tokens, shape, job):
    rows, weight = (torch.randn(size, shape[1]).to(DEVICE, DTYPES[job["precision"]]) for size in (tokens, shape[0]))
    repeats = 100 if DEVICE == "cuda" else 3
    timings = []
    for _ in range(9):
        start = now()
        for _ in range(repeats):
            product(rows, weight)
        timings.append((now() - start) / repeats)
    return statistics.median(timings)


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    job = json.loads((folder / "job.json").read_text())
    rates = limit_rates(job) if name == "limit" else trainer_rate(name, job, folder)
    (folder / "rates.json").write_text(json.dumps(rates))
