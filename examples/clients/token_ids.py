"""Turn texts into the token ids that the C++ and JavaCPP clients read, one line for each line of input.

    python token_ids.py MODEL_FOLDER < texts.txt > ids.txt

A "|" stands between the windows of a long text. With --labelled a line is "LABEL<tab>TEXT", and each window gets a
line of its own, which starts with the label's index.
"""

import argparse
import json
import math
import sys
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--labelled", action="store_true")
arguments = parser.parse_args()

tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
config = json.loads((arguments.folder / "config.json").read_text(encoding="utf-8"))
label2id = config["label2id"]
if "window_length" in config:
    tokenizer.no_truncation()


def windows(text):
    """The whole text if it fits. Else even parts of it, each with the marks, such as [CLS], around it."""
    encoding = tokenizer.encode(text.strip())
    ids = encoding.ids
    if len(ids) <= config["max_length"]:
        return [ids]
    start, length = encoding.sequence_ids.index(0), encoding.sequence_ids.count(0)
    before, after = ids[:start], ids[start + length :]
    count = math.ceil(length / (config["window_length"] - len(before) - len(after)))
    cuts = [start + length * at // count for at in range(count + 1)]
    return [before + ids[begin:end] + after for begin, end in pairwise(cuts)]


for line in sys.stdin.buffer:
    text = line.decode().rstrip("\r\n")
    if arguments.labelled:
        label, _, text = text.partition("\t")
        if label not in label2id:
            sys.exit(f"The label {label!r} is not one of {list(label2id)}.")
        for ids in windows(text):
            print(label2id[label], *ids)
    else:
        print(" | ".join(" ".join(map(str, ids)) for ids in windows(text)))
