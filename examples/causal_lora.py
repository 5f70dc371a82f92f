"""Trains LoRA adapters for a causal language model, and saves them alone and merged into the model."""

import argparse
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_finetune import FineTuneModule


def as_batch(tokenizer, texts):
    ended = [text + tokenizer.eos_token for text in texts]
    batch = tokenizer(ended, padding=True, padding_side="right", truncation=True, max_length=256, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    # By the mask, since the pad token may be the end token too. The model shifts the labels itself.
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def main(name, file, output):
    seed_everything(0)
    texts = [line for line in file.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    loader = DataLoader(texts, batch_size=8, shuffle=True, collate_fn=partial(as_batch, tokenizer))

    # Merged into half precision, much of what the adapters have learned would round away.
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))
    trainer = Trainer(max_epochs=3, devices=1, gradient_clip_val=1.0, logger=False, enable_checkpointing=False)
    trainer.fit(FineTuneModule(model, optimizer=partial(torch.optim.AdamW, lr=5e-4)), loader)

    model.save_pretrained(output / "adapter")  # First, since merging takes the adapters out.
    model.merge_and_unload(safe_merge=True).save_pretrained(output / "merged")
    tokenizer.save_pretrained(output / "merged")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("file", type=Path, help="one text on each line")
    parser.add_argument("output", type=Path, help="a new folder")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists. Name a new folder.")
    main(options.model, options.file, options.output)
