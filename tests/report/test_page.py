from html.parser import HTMLParser

from lightning_finetune.markup import chart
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


def test_the_report_shows_the_run_and_keeps_text_as_text(command, quick):
    markup, label = "<script>alert(1)</script><img src=x>", '<b onclick="x">bad'
    rows = [(f"{text} {markup}", label if kind == "bad" else kind) for text, kind in tiny.review_rows(300)]
    path = tiny.write_csv("<i>.csv", [*rows[:4], ("", "good"), *rows[4:]])
    run = command(*quick, f"data.path={path}", "trainer.max_steps=4", "data.class_weights=none")
    page = Page((run.folder / "report.html").read_text(encoding="utf-8"))

    assert not {"script", "img", "b", "i", "link"} & set(page.tags) and not {"src", "href", "onclick"} & page.attributes
    assert page.tags.count("polyline") == 5, "loss, gradient norm, reliability, and precision-recall of each class"
    assert sum(markup in text for text in page.texts) == 6
    cells = "|".join(page.texts)
    assert f"this model|{run.result['test']['macro_f1']:.3f}|0.800" in cells
    assert f"{label}|0|6|good|0|24" in cells, "the confusion matrix of a model that says good to everything"
    assert "good|0.800|1.000|0.889|24|192" in cells
    assert "<i>.csv|6|the text is blank" in cells
    assert all(
        line.removeprefix("Warning: ") in cells for line in run.output.splitlines() if line.startswith("Warning: ")
    )


def test_a_chart_leaves_out_what_is_not_finite_and_stays_small():
    assert "no finite values" in chart("Loss", [float("nan")])
    drawing = chart("Loss", [float("inf"), *range(100_000)])
    assert "nan" not in drawing and "inf" not in drawing and len(drawing) < 5000
