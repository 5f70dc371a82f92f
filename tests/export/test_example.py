import re
import runpy
from pathlib import Path


def test_the_plain_trace_is_wrong_and_the_export_is_right(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "export_packed_lstm.py"), run_name="__main__")
    plain, ours = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"plain trace: off by 0\.(?!00)\d\d on a longer row, gives 1 of 3 rows of a batch", plain)
    assert ours == "export_model: off by 0.00 on a longer row, gives 3 of 3 rows of a batch"
