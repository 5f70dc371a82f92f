import csv
import random

import pytest

from lightning_finetune.prediction.spreadsheet import as_text, csv_writer


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        ("tea;=1+1;", "tea;'=1+1;"),
        ("tea\t@SUM(A1)", "tea\t'@SUM(A1)"),
        ("Pros:\r\n- light\n+ cheap", "Pros:\r\n'- light\n'+ cheap"),
        ('=1; "=2"', "'=1;' \"=2\""),
        ("fine; no more\nor less, a=b", "fine; no more\nor less, a=b"),
        ("-1.5", "-1.5"),
    ],
)
def test_an_apostrophe_goes_only_where_a_formula_could_start(cell, written):
    assert as_text(cell) == written


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_no_cell_is_a_formula_whatever_the_spreadsheet_splits_at(tmp_path, separator):
    rng = random.Random(0)
    with csv_writer(tmp_path / "answers.csv") as write:
        for _ in range(3000):
            write(["".join(rng.choices('a =+-@;,"\t\r\n', k=rng.randrange(6))) for _ in range(3)])
    with (tmp_path / "answers.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
    assert len(cells) > 3000
    assert [cell for cell in cells if cell.lstrip(" ").startswith(tuple("=+-@"))] == []
