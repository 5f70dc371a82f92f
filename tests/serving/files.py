"""A small labelled file of each task, whose labels follow from the words."""

import json
import random

from tests import tiny

KINDS = ("classification", "multi_label", "regression", "tagging", "pairs")


def write_task(path, kind, count=160, seed=0):
    """Returns the arguments of a run on the file, and its rows as a Predictor takes them."""
    rng = random.Random(seed)
    texts = [text for text, _ in tiny.review_rows(count, seed)]
    header, rows = ("text", "label"), texts
    if kind == "classification":
        table = tiny.review_rows(count, seed)
    elif kind == "multi_label":
        table = [(text, json.dumps([word for word in ("tea", "box", "dog") if word in text.split()])) for text in texts]
    elif kind == "regression":
        table = [(text, round(500 + 40 * len(text.split()) + rng.random(), 2)) for text in texts]
    elif kind == "tagging":
        tag_of = dict.fromkeys(tiny.GOOD, "B-praise") | dict.fromkeys(tiny.BAD, "B-blame")
        header = ("tokens", "tags")
        table = [(json.dumps(text.split()), json.dumps([tag_of.get(w, "O") for w in text.split()])) for text in texts]
    else:
        header = ("first", "second", "label")
        table = [(rng.choice(texts), text, label) for text, label in tiny.review_rows(count, seed)]
        rows = [row[:2] for row in table]
    tiny.write_csv(path, table, header)
    choice = "data.text_column=[first,second]" if kind == "pairs" else f"data.task={kind}"
    return [f"data.path={path}", choice], rows
