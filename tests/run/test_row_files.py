import csv
import json
from pathlib import Path

from lightning_finetune.data.text import TextData
from lightning_finetune.own_files import is_ours
from lightning_finetune.prediction.spreadsheet import csv_writer
from tests import tiny
from tests.reading.files import as_workbook
from tests.run.runs import read_rows

OTHER = {"good": "bad", "bad": "good"}


def test_wrong_labels_come_first_with_their_lines_and_the_files_are_the_runs_own(command, light):
    """Texts span lines, one row is dropped, the test file is JSON, and the text's column has a title of ours."""
    rows = tiny.review_rows(340)
    cells = [(f"=é {text}".replace(" ", "\n", at % 3), label, f"id{at}") for at, (text, label) in enumerate(rows[:300])]
    planted = range(7, 300, 33)
    for at in planted:
        cells[at] = (cells[at][0], OTHER[cells[at][1]], cells[at][2])
    tiny.write_csv("rows.csv", [("", "good", "blank"), *cells], ("line", "label", "ticket"))
    Path("test.json").write_text(json.dumps([{"line": text, "label": label} for text, label in rows[300:]], indent=1))
    line_of_text, last = {}, 0
    with Path("rows.csv").open(newline="", encoding="utf-8") as file:
        for text, *_ in (reader := csv.reader(file)):
            line_of_text[f"'{text}"], last = last + 1, reader.line_num

    job = [*light, "data.path=rows.csv", "data.test_path=test.json", "data.text_column=line"]
    run = command(*job, "baselines=true", "trainer.max_epochs=8", "optimizer.lr=0.02")
    doubtful, tested = (read_rows(run.folder / name) for name in ("doubtful_labels.csv", "test_predictions.csv"))
    assert list(doubtful[0]) == ["file", "line", "input_line", "label", "suggested", "confidence"]
    first = [row for row in doubtful if row["file"] == "rows.csv"][: len(planted) + 2]
    assert len({f"'{cells[at][0]}" for at in planted} - {row["input_line"] for row in first}) <= 1
    assert all(int(row["line"]) == line_of_text[row["input_line"]] for row in first)
    assert all(row["suggested"] == OTHER[row["label"]] for row in doubtful)
    expected = [("test.json", 2 + 4 * at, *row) for at, row in enumerate(rows[300:])]
    assert [(row["file"], int(row["line"]), row["input_line"], row["label"]) for row in tested] == expected
    assert sum(row["label"] == row["prediction"] for row in tested) / 40 == run.result["test"]["accuracy"]
    assert "Not used: 'ticket'." in run.output and run.result["data"]["unused_columns"] == ["ticket"]

    again = command(*job, "trainer.max_steps=1", "overwrite=true")
    assert read_rows(again.folder / "test_predictions.csv") != tested
    (mine := run.folder / "doubtful_labels.csv").write_text("file,line,text,label,suggested,confidence,my verdict\n")
    assert "never replaced" in command(*job, "overwrite=true", status=2).output and "my verdict" in mine.read_text()


def test_a_file_of_rows_is_known_as_ours_with_a_line_break_in_a_title(tmp_path):
    with csv_writer(path := tmp_path / "doubtful_labels.csv") as write:
        write(["file", "line", 'Your\n"review"', "label", "suggested", "confidence"])
    assert is_ours(path)


def test_the_line_of_a_sheet_is_the_number_of_its_row(tmp_path):
    rows = tiny.review_rows(300)
    sheet = [["Reviews of May"], [], ["text", "label"], *rows[:20], [], ["no label"], *rows[20:]]
    (path := tmp_path / "rows.xlsx").write_bytes(as_workbook(May=sheet))
    data = TextData(path=path)
    data.load(seed=0)
    assert [sheet[data.place_of(row)[1] - 1][0] for row in range(300)] == [text for text, _ in rows]
