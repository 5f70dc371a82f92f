"""`Export` in other people's projects, with no example: a right file, or the cause at the first step."""

import pytest
import torch

from lightning_finetune import Export, ExportError
from lightning_finetune.export.model.calls import FileSignature, output_tensors
from lightning_finetune.export.routes.runtime import load_forward
from lightning_finetune.export.training.examples import StepCalls
from tests.projects.builders import PROJECTS

pytestmark = pytest.mark.filterwarnings("ignore")

CAUSES = {
    "pytorch_forecasting-TemporalFusionTransformer": "if max_length == 0:",
    "pytorch_forecasting-DeepAR": "if min_length == 0:",
}


class Watching(Export):
    """Keeps the last training step's call of the model, which the export never sees."""

    def on_train_start(self, trainer, module):
        step = trainer.strategy.training_step

        def watched(*args, **kwargs):
            # On the class, because some packages copy their callbacks.
            Watching.calls, Watching.steps = StepCalls(module), trainer.global_step + 1
            with self.calls.watching(is_lightning_module=True):
                return step(*args, **kwargs)

        trainer.strategy.training_step = watched
        super().on_train_start(trainer, module)


@pytest.mark.parametrize("name", [name for name in PROJECTS if name not in CAUSES])
def test_the_file_is_right_on_a_later_batch(name, tmp_path):
    export = Watching(tmp_path / "model.pt")
    module = PROJECTS[name].fit([export]).eval()
    signature = FileSignature.of(module, export.calls.of_model)
    call = signature.example
    by_place = dict(zip(signature.places, signature.example_inputs(), strict=True))
    inputs = [by_place[line.rpartition(" as ")[2]].clone() for line in export.report.inputs]
    assert not any("future_target" in line for line in export.report.inputs)
    with torch.no_grad():
        actual, expected = load_forward(str(export.path))(*inputs), module(*call.args, **call.kwargs)
    torch.testing.assert_close(
        list(output_tensors(actual).values()), list(output_tensors(expected).values()), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", CAUSES)
def test_the_others_are_refused_at_the_first_step(name, tmp_path):
    export = Watching(tmp_path / "model.pt")
    with pytest.raises(ExportError, match=CAUSES[name]):
        PROJECTS[name].fit([export])
    assert export.steps == 1
    assert not export.path.exists()
