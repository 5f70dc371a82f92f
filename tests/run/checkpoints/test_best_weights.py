import pytest
import torch

from lightning_finetune.run.checkpoints.saving import BestWeights
from lightning_finetune.run.output import OutputFolder


@pytest.mark.parametrize(
    ("recorded", "stored", "expected", "stored_afterwards"), [(4, 4, 4, 4), (4, 8, None, 8), (6, 8, 6, 6)]
)
def test_a_resumed_run_keeps_no_scores_of_weights_that_were_replaced(
    tmp_path, recorded, stored, expected, stored_afterwards
):
    folder = OutputFolder(tmp_path)
    best = BestWeights(folder, chooses=True)
    state = {"step": recorded, "scores": {"loss": 0.5}, "chooses": True, "choices": {}}
    last = {"global_step": 6, "callbacks": {best.state_key: state}, "lightning_finetune": {"format_version": 2}}
    folder.last_checkpoint.parent.mkdir()
    torch.save(last | {"data_fingerprint": ""}, folder.last_checkpoint)
    torch.save({"global_step": stored, "data_fingerprint": ""}, folder.best_checkpoint)
    best.on_load_checkpoint(None, None, last)
    best.load_state_dict(last["callbacks"][best.state_key])
    assert (best.step, bool(best.scores)) == (expected, expected is not None)
    assert torch.load(folder.best_checkpoint, weights_only=True)["global_step"] == stored_afterwards
