"""A stopped prediction leaves no partial file, and an earlier one as it was."""

import os
import signal

import pytest

from lightning_finetune.commands.serving import run_command
from lightning_finetune.prediction.spreadsheet import csv_writer


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("moment", ["between rows", "as the file is finished"])
def test_a_signal_leaves_only_what_was_there(tmp_path, monkeypatch, name, moment):
    number, output = getattr(signal, name), tmp_path / "answers.csv"
    output.write_text("text,prediction,confidence\n")

    def predict(options):
        with csv_writer(output) as write:
            write(["text", "prediction"])
            if moment == "between rows":
                signal.raise_signal(number)

    monkeypatch.setattr(os, "fsync", lambda file: signal.raise_signal(number))
    with pytest.raises(SystemExit) as ended:
        run_command(predict, None)
    assert ended.value.code == 128 + number
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "text,prediction,confidence\n"
