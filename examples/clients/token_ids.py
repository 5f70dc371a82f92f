"""Turn texts into the token ids that the C++ and JavaCPP clients read, one line for each line of input.

    python token_ids.py MODEL_FOLDER < texts.txt > ids.txt

With --labelled a line is "LABEL<tab>TEXT", and its output starts with the label's index.
"""

import argparse
import json
import sys
from pathlib import Path

from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--labelled", action="store_true")
arguments = parser.parse_args()

tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
label2id = json.loads((arguments.folder / "config.json").read_text(encoding="utf-8"))["label2id"]
for line in sys.stdin.buffer:
    text, label_index = line.decode().rstrip("\r\n"), []
    if arguments.labelled:
        label, _, text = text.partition("\t")
        if label not in label2id:
            sys.exit(f"The label {label!r} is not one of {list(label2id)}.")
        label_index = [label2id[label]]
    print(*label_index, *tokenizer.encode(text).ids)
