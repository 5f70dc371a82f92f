"""Small models and files, made on the spot, on which a whole run takes seconds."""

import csv
import json
import random
from pathlib import Path

import torch

GOOD = ["great", "tasty", "fresh", "lovely"]
BAD = ["awful", "stale", "broken", "bland"]
FILLER = ["the", "tea", "box", "was", "and", "very", "this", "coffee", "bag", "it", "is", "my", "dog", "food"]


def review_rows(count=203, seed=0):
    """Distinct texts of 3 to 20 words, whose label follows from the words. One in five is "bad"."""
    rng = random.Random(seed)
    rows = {}
    while len(rows) < count:
        label = "bad" if len(rows) % 5 == 0 else "good"
        words = rng.choices(FILLER, k=rng.randint(1, 18)) + rng.choices(BAD if label == "bad" else GOOD, k=2)
        rng.shuffle(words)
        rows.setdefault(" ".join(words), label)
    return list(rows.items())


def write_csv(path, rows, header=("text", "label")):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return Path(path)


def write_reviews(path, count=203, seed=0):
    return write_csv(path, review_rows(count, seed))


def write_bert(folder, positions=64, layers=2):
    """A BERT with random weights and its tokenizer, as save_pretrained leaves them."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *FILLER]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=positions,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.BertModel(config).save_pretrained(folder)
    return Path(folder)


def write_recipe(folder, pooling, prompt=None, modules=("Transformer", "Pooling", "Normalize")):
    """The files that sentence-transformers adds to an encoder's. `pooling` is the config of that module."""
    files = {
        "modules.json": [{"path": f"{at}_{kind}" * (at > 0), "type": f"x.{kind}"} for at, kind in enumerate(modules)],
        "1_Pooling/config.json": pooling,
        "config_sentence_transformers.json": {"prompts": {"query": prompt}, "default_prompt_name": prompt and "query"},
    }
    (folder / "1_Pooling").mkdir()
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder


def write_criteo(path, count=600, seed=0, labelled=True):
    """A click log whose label follows C1, with a fifth of the other cells missing."""
    rng = random.Random(seed)
    lines = []
    for _ in range(count):
        cause = rng.randrange(6)
        numbers = [str(rng.randint(-1, 500)) for _ in range(13)]
        hashes = [f"{rng.randrange(8) * 0x1E34567:08x}" for _ in range(25)]
        cells = ["" if rng.random() < 0.2 else cell for cell in numbers + hashes]
        cells.insert(13, f"{cause + 0xABC00000:08x}")
        lines.append("\t".join([str(int(cause < 2))] * labelled + cells))
    Path(path).write_text("\n".join(lines) + "\n")
    return Path(path)
