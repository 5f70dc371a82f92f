"""The program that runs a model card's code, as a user would. It imports nothing of the package.

Its arguments are a JSON file with the request, and the path for the answers.
"""

import json
import sys
from pathlib import Path
from typing import Any


def answers(request: dict[str, Any]) -> list[Any]:
    """For each row, the pipeline's scores and the card's answer."""
    card: dict[str, Any] = {"print": lambda _: None}
    exec(request["code"], card)
    model, answer = card["model"], card["answer"]
    return [{"scores": model([row], **request["options"])[0], "answer": answer(row)} for row in request["rows"]]


if __name__ == "__main__":
    found = answers(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
    Path(sys.argv[2]).write_text(json.dumps(found, default=lambda number: number.item()), encoding="utf-8")
