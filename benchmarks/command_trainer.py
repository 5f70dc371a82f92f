"""What one would write with Hugging Face's Trainer: train on grouped rows, test and save. command.py starts it."""

import csv
import json
import sys
from pathlib import Path

import torch
import transformers


def read_rows(path, tokenizer):
    with Path(path).open(encoding="utf-8", newline="") as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    ids = tokenizer(list(texts), truncation=True, max_length=256)["input_ids"]
    return [{"input_ids": row, "labels": int(label == "great")} for row, label in zip(ids, labels, strict=True)]


def load_model(name):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


name, precision, train_path, test_path, folder = sys.argv[1:]
model, tokenizer = load_model(name)
train, test = read_rows(train_path, tokenizer), read_rows(test_path, tokenizer)
settings = transformers.TrainingArguments(
    folder,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=32,
    num_train_epochs=1,
    learning_rate=1e-4,
    train_sampling_strategy="group_by_length",
    optim="adamw_torch_fused",
    bf16=precision == "bf16",
    fp16=precision == "16",
    use_cpu=not torch.cuda.is_available(),
    save_strategy="no",
    report_to="none",
)
trainer = transformers.Trainer(
    model,
    settings,
    train_dataset=train[len(train) // 10 :],  # As many as ours trains on, which validates on a tenth.
    processing_class=tokenizer,
    compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
)
trainer.train()
accuracy = trainer.evaluate(test)["eval_accuracy"]
trainer.save_model()
Path(folder, "result.json").write_text(json.dumps({"test": {"accuracy": accuracy}}))
