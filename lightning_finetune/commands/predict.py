"""The prediction command."""

import argparse
import io
import sys

from lightning_finetune import console
from lightning_finetune.commands.serving import parser_for, run_command


def _predict(options: argparse.Namespace) -> None:
    # Imported late, so that --help answers at once.
    from lightning_finetune.prediction.predictor import Predictor

    output = None if options.output == "-" else options.output
    rows = Predictor(options.model_folder, format=options.format, abstain=options.abstain).predict_file(
        options.file,
        output,
        text_column=options.text_column,
        encoding=options.encoding,
        probabilities=options.probabilities,
        progress=True,
    )
    if output:
        console.say(f"Wrote {rows:,} rows to {output}")


def main() -> None:
    parser = parser_for(
        "predict",
        "Write a file's rows as CSV, in order, with the model's prediction and confidence added.",
        file_help="a table in any format that training reads, or a text per line",
    )
    parser.add_argument("--probabilities", action="store_true", help="add a column with each label's probability")
    parser.add_argument(
        "--abstain",
        metavar="SHARE",
        type=float,
        help="give no prediction for a row that is less sure than all but this share of held-out rows, such as 0.05",
    )
    parser.add_argument("--output", metavar="FILE.csv", help="where to write (default: the standard output)")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", newline="")
    run_command(_predict, parser.parse_args())


if __name__ == "__main__":
    main()
