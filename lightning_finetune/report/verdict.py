"""Whether the model beats its best baseline, in words, for the terminal and the page alike."""

from lightning_finetune.markup import Markup, tag
from lightning_finetune.report.figures import baseline_title
from lightning_finetune.report.result import Comparison, RunResult
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.sections import note
from lightning_finetune.wording import figure

_VERB = {"beats": "beats", "ties": "ties with", "loses": "loses to"}
_ADVICE = "What would help most:"


def verdict_lines(result: RunResult, task: Task) -> list[str]:
    lines = list(_compared(result.verdict, result, task)) if result.verdict else []
    return [*lines, _ADVICE, *(f"  - {each}" for each in result.advice)] if result.advice else lines


def verdict_parts(result: RunResult, task: Task) -> list[Markup]:
    parts = []
    if result.verdict:
        finding, evidence = _compared(result.verdict, result, task)
        parts += [tag("p", finding, class_="finding"), note(evidence)]
    if result.advice:
        parts += [tag("h3", _ADVICE.rstrip(":")), tag("ol", *map(_item, result.advice))]
    outcome = result.verdict.outcome if result.verdict else ""
    return [tag("div", *parts, class_=f"verdict {outcome}")] if parts else []


def _item(advice: str) -> Markup:
    subject, colon, evidence = advice.partition(":")
    return tag("li", tag("strong", subject, colon), evidence)


def _compared(verdict: Comparison, result: RunResult, task: Task) -> tuple[str, str]:
    name, count = task.score_names[0], len(result.baselines)
    finding = (
        f"The model {_VERB[verdict.outcome]} the {baseline_title(verdict.baseline)} baseline"
        f"{f', the best of {count}' * (count > 1)}: {task.scores[name].title} {figure(result.test[name])} against "
        f"{figure(result.baselines[verdict.baseline][name])}."
    )
    if verdict.lead is None:
        return finding, "Its outputs are not finite, so it has no score."
    if verdict.margin is None:
        return finding, f"The two differ on too few of the {verdict.rows:,} rows to tell them apart."
    return finding, (
        f"The gap is {figure(abs(verdict.lead))}, and chance explains up to {figure(verdict.margin)} "
        f"(paired test on {verdict.rows:,} rows, 95%)."
    )
