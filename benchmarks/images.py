"""Pictures per second in fine-tuning: our run beside a plain timm loop, on the same backbone, photos and precision.

    python benchmarks/images.py FOLDER_OF_CLASSES [--model NAME] [--precision 32|bf16] [--steps N] [--rounds N]

Both decode, crop and flip at random, and take AdamW steps of 32 pictures. The first two steps are not timed.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timm
import torch
from lightning.pytorch import Callback
from plain_settings import settings_of
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from lightning_finetune.commands.launch import launch

BATCH_SIZE, WARM_STEPS = 32, 2
# Unlike `is_available`, this leaves CUDA unstarted, so that the process can fork.
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


class Clock(Callback):
    ends = []

    def on_train_batch_end(self, *_):
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        Clock.ends.append(time.perf_counter())

    @classmethod
    def rate(cls):
        return BATCH_SIZE * (len(cls.ends) - WARM_STEPS) / (cls.ends[-1] - cls.ends[WARM_STEPS - 1])


def plain_timm(options, folder):
    model = timm.create_model(f"hf_hub:{options.model}", pretrained=True, num_classes=len(list(folder.iterdir())))
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(model), is_training=True, color_jitter=None
    )
    pictures = ImageFolder(folder, transform)
    loader = DataLoader(
        pictures, BATCH_SIZE, shuffle=True, num_workers=torch.get_num_threads(), multiprocessing_context="fork"
    )
    optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), 1e-4, fused=True)
    for _, (inputs, labels) in zip(range(WARM_STEPS + options.steps), loader, strict=False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=options.precision == "bf16"):
            loss = torch.nn.functional.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        Clock().on_train_batch_end()
    return Clock.rate()


def ours(options, folder):
    settings = {
        "model.name": options.model,
        "model.frozen": False,
        "data.path": str(folder),
        "data.augment": ["crop", "flip"],
        "data.validation_fraction": 0,
        "data.test_fraction": 0.02,
        "trainer.accelerator": DEVICE,
        "trainer.max_steps": WARM_STEPS + options.steps,
        "precision.mode": {"32": "32-true", "bf16": "bf16-mixed"}[options.precision],
        "callbacks.clock._target_": f"{__name__}.Clock",
        "baselines": False,
        "export.formats": [],
        "output_dir": str(folder.with_name("run")),
        "overwrite": True,
    }
    launch(settings_of("images", settings))
    return Clock.rate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--precision", choices=["32", "bf16"], default="32")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    files, count = sorted(options.photos.absolute().glob("*/*")), BATCH_SIZE * (WARM_STEPS + options.steps + 1)
    if len(files) < count:
        parser.error(f"these steps need {count} pictures, and {options.photos} has {len(files)} in its folders")
    rates = {ours: [], plain_timm: []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "photos")
        for file in random.Random(0).sample(files, count):
            (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
            (folder / file.parent.name / file.name).symlink_to(file)
        for contender in [*rates] * options.rounds:
            # Each has a process of its own, since a run tunes the allocator.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                rates[contender].append(process.submit(contender, options, folder).result())
    mine, theirs = map(statistics.median, rates.values())
    print(f"Pictures per second: ours {mine:.1f}, plain timm {theirs:.1f}, a ratio of {mine / theirs:.2f}")


if __name__ == "__main__":
    main()
