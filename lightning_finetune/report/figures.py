"""Scores as text, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_finetune.data.scores import TITLE_OF_BASELINE, TITLE_OF_SCORE


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def scores_line(scores: Mapping[str, float | None]) -> str:
    return ", ".join(f"{TITLE_OF_SCORE[name]} {figure(value)}" for name, value in scores.items())


def score_table(result: Mapping[str, Any], score_names: Sequence[str]) -> list[list[str]]:
    """A header, the model's test scores, and each baseline's."""
    rows = {"this model": result["test"]}
    rows |= {TITLE_OF_BASELINE.get(name, name): scores for name, scores in result["baselines"].items()}
    header = [f"On {result['data']['splits']['test']:,} test rows", *(TITLE_OF_SCORE[name] for name in score_names)]
    return [header, *([title, *(figure(scores[name]) for name in score_names)] for title, scores in rows.items())]
