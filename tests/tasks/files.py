"""A small file for each task, in the words that the tiny BERT knows. Single words give the answers away."""

import json
import random
from pathlib import Path

from tests.tiny import BAD, FILLER, GOOD, write_csv

LABEL_OF_WORD = {"tasty": "taste", "fresh": "age", "broken": "wrapping"}


def _filler(rng, least=3, most=8):
    return rng.choices(FILLER, k=rng.randint(least, most))


def mixed(rng, words):
    words = [*words, *_filler(rng)]
    rng.shuffle(words)
    return " ".join(words)


def write_pairs(path, count=400, seed=0):
    """The label is the kind of word in the second text. The first has the other kind, so only their order tells."""
    rng, rows = random.Random(seed), []
    for at in range(count):
        words = ["great", "awful"][:: 1 if at % 2 else -1]
        rows.append((*(mixed(rng, [word]) for word in words), "worse" if at % 2 else "better"))
    return write_csv(path, rows, header=("sentence1", "sentence2", "label"))


def write_label_lists(path, count=400, seed=0):
    rng = random.Random(seed)
    chosen = [rng.sample(list(LABEL_OF_WORD), rng.randint(0, 2)) for _ in range(count)]
    return write_csv(path, [(mixed(rng, words), json.dumps([LABEL_OF_WORD[w] for w in words])) for words in chosen])


def write_prices(path, count=400, seed=0):
    rng = random.Random(seed)
    rows = [(mixed(rng, [GOOD[at % 4]]), round(5000 + 1000 * (at % 4) + rng.gauss(0, 50), 2)) for at in range(count)]
    return write_csv(path, rows)


def write_scored_pairs(path, count=400, seed=0):
    rng = random.Random(seed)
    rows = [
        (mixed(rng, [GOOD[at % 4]]), mixed(rng, [BAD[at % 3]]), round(at % 4 + at % 3 + rng.random() / 2, 2))
        for at in range(count)
    ]
    return write_csv(path, rows, header=("sentence1", "sentence2", "score"))


def tagged_sentences(count=400, seed=0):
    """Every seventh is longer than 24 tokens, and `great-tasty` is a word of three tokens."""
    rng, sentences = random.Random(seed), []
    spans = [[("great-tasty", "B-praise"), ("lovely", "I-praise")], [("awful", "B-blame")], [("fresh", "B-praise")]]
    for at in range(count):
        sentence = []
        for _ in range(6 if at % 7 == 0 else 1):
            sentence += [(word, "O") for word in _filler(rng)] + rng.choice(spans)
        sentences.append(sentence + [(word, "O") for word in _filler(rng, 0, 3)])
    return sentences


def write_conll(path, count=400, seed=0):
    sentences = ("".join(f"{word}\t{tag}\n" for word, tag in each) for each in tagged_sentences(count, seed))
    Path(path).write_text("\n".join(sentences), encoding="utf-8")
    return Path(path)


WRITERS = {
    "pairs": write_pairs,
    "label_lists": write_label_lists,
    "prices": write_prices,
    "scored_pairs": write_scored_pairs,
    "tags": write_conll,
}
SETTINGS = [
    "data.max_length=24",
    "optimizer.lr=1e-2",
    "trainer.max_epochs=6",
    "model.dropout=0",
    "data.test_fraction=0.1",
]
