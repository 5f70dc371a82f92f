"""The evaluation command."""

import argparse

from lightning_finetune import console
from lightning_finetune.commands.serving import parser_for, run_command
from lightning_finetune.own_files import user_path


def _evaluate(options: argparse.Namespace) -> None:
    # Imported late, so that --help answers at once.
    from lightning_finetune.data.labelled_rows import FileToScore
    from lightning_finetune.prediction.evaluation import closing_lines, evaluate
    from lightning_finetune.prediction.served import ServedModel

    model = ServedModel(user_path(options.model_folder), options.format)
    file = FileToScore(user_path(options.file), options.text_column, options.label_column, options.encoding)
    print(closing_lines(evaluate(model, file, options.output, progress=True), model.task, options.output))


def main() -> None:
    parser = parser_for(
        "evaluate",
        "Score a model on a labelled file, as a run scores it on its test rows.",
        file_help="a labelled table in any format that training reads",
    )
    parser.add_argument("--label-column", metavar="NAME", action="append", help="where the file leaves doubt")
    parser.add_argument("--output", metavar="FOLDER", type=user_path, help="where to write result.json and report.html")
    console.print_any_letter()
    run_command(_evaluate, parser.parse_args())


if __name__ == "__main__":
    main()
