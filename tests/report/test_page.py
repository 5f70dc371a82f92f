import re
from html.parser import HTMLParser

import numpy as np
from sklearn import metrics

from lightning_finetune.markup import chart
from lightning_finetune.tasks import sections
from lightning_finetune.tasks.classification import Classification
from tests import tiny


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_shows_the_run_and_keeps_text_as_text(command, light):
    markup, label = "<script>alert(1)</script><img src=x>", '<b onclick="x">bad'
    rows = [(f"{text} {markup}", label if kind == "bad" else kind) for text, kind in tiny.review_rows(300)]
    path = tiny.write_csv("<i>.csv", [*rows[:4], ("", "good"), *rows[4:]])
    run = command(*light, "baselines=true", f"data.path={path}", "trainer.max_steps=4", "data.class_weights=none")
    page = Page((run.folder / "report.html").read_text(encoding="utf-8"))

    assert not {"script", "img", "b", "i", "link"} & set(page.tags) and not {"src", "href", "onclick"} & page.attributes
    assert page.tags.count("polyline") == 6, (
        "loss, gradient norm, abstaining, reliability, and precision-recall of each class"
    )
    assert sum(markup in text for text in page.texts) == 6
    cells = "|".join(page.texts)
    assert f"this model|{run.result['test']['macro_f1']:.3f}|0.800" in cells
    assert f"{label}|0|6|good|0|24" in cells, "the confusion matrix of a model that says good to everything"
    assert "good|0.889|0.800|1.000|24|192" in cells
    assert re.search(r"Verdict\|The model loses.*Classes, the worst first.*Exported files.*\|Training\|", cells, re.S)
    assert "<i>.csv|6|the text is blank" in cells
    assert all(
        line.removeprefix("Warning: ") in cells for line in run.output.splitlines() if line.startswith("Warning: ")
    )


def test_of_many_classes_the_worst_and_the_most_confused_come_first():
    random, labels = np.random.default_rng(0), [f"c{at}" for at in range(150)]
    targets = np.arange(1500) % 150
    answered = np.where(random.random(1500) < 0.1, random.integers(150, size=1500), targets)
    answered[targets == 140] = 141
    confidences = np.where(answered == targets, 0.6, 0.4) + 0.3 * random.random(1500)
    estimates = np.where(np.eye(150, dtype=bool)[answered], confidences[:, None], (1 - confidences[:, None]) / 149)
    parts = Classification(labels).sections(sections.Tested(targets, estimates, "row {}".format, str))
    texts = {heading: Page("".join(each)).texts for heading, each in parts.items()}

    f1 = dict(zip(labels, metrics.f1_score(targets, answered, average=None), strict=True))
    listed = [f1[text] for text in texts["Classes, the worst first"] if text in f1]
    assert listed == sorted(f1.values()) and "The other 140" in texts["Classes, the worst first"]
    assert texts["Most confused pairs"][4:8] == ["c140", "c141", "10\xa0of\xa010", "row 140"]
    assert "|other|1. c140|10|2. c141|" in "|".join(texts["Confusion matrix"])
    accuracy = np.mean((answered == targets)[confidences >= np.sort(confidences)[150]])
    assert f"|0.1|90.0%|{accuracy:.3f}|" in "|".join(texts["Abstaining"])


def test_a_chart_leaves_out_what_is_not_finite_and_stays_small():
    assert "no finite values" in chart("Loss", [float("nan")])
    drawing = chart("Loss", [float("inf"), *range(100_000)])
    assert "nan" not in drawing and "inf" not in drawing and len(drawing) < 5000
