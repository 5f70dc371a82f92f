"""The faulty and the sound example of each section of docs/checks.md, in each of the three ways to check."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import handle_torch_function, has_torch_function

from lightning_finetune.audit.checks import NAMES
from lightning_finetune.commands.scripts.running import check_script
from tests.audit.checks.manual import LOOP, SECTIONS, heard, started, unchecked, under_lightning, under_watch
from tests.forks import assert_ranks_pass

IN_ONE_PROCESS = [name for name in SECTIONS if name != "drifted-replicas"]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def rnn_as_on_cuda(monkeypatch):
    def lstm(*args):
        if has_torch_function(args[:1]):
            return handle_torch_function(lstm, args[:1], *args)
        is_cast = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False):
            return tuple(each.half() if is_cast else each for each in torch.lstm(*args))

    monkeypatch.setattr(torch.nn.modules.rnn, "_VF", SimpleNamespace(lstm=lstm))


def test_each_check_has_a_section():
    assert sorted(SECTIONS) == NAMES


@pytest.mark.parametrize("name", IN_ONE_PROCESS)
def test_a_fault_is_named_and_stops_or_warns_as_its_section_says(name):
    section = SECTIONS[name]
    for run in [under_watch] if name == "nothing-checked" else [under_watch, under_lightning]:
        said = heard(run, started(section.start(True)))
        assert said[1] == [name] * section.text.startswith("Stops") and {*said[0], *said[1]} == {name}, run


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_ONE_PROCESS)
def test_the_sound_form_hears_nothing_and_ends_as_without_us(name):
    def state_after(run):
        names = started(SECTIONS[name].start(False))
        assert heard(run, names) == [[], []], run
        return names["model"].state_dict(), torch.get_rng_state()

    stock = state_after(unchecked)
    torch.testing.assert_close(state_after(under_watch), stock, rtol=0, atol=0)
    if name == "workers-repeat":  # Lightning starts a loader once more, which draws a seed
        stock = state_after(partial(under_lightning, is_checked=False))
    torch.testing.assert_close(state_after(under_lightning), stock, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.last
@pytest.mark.parametrize("name", [name for name in IN_ONE_PROCESS if name != "nothing-checked"])
def test_the_command_lists_the_fault(name, tmp_path):
    (script := tmp_path / "train.py").write_text(SECTIONS[name].start(True) + LOOP)
    outcome = check_script(script, steps=50)
    assert ({finding.check for finding in outcome.findings}, outcome.status) == ({name}, 1), outcome


@pytest.mark.slow
def test_replicas_that_drift(tmp_path):
    assert_ranks_pass("tests.audit.checks.manual", "drifted-replicas", logs=tmp_path)
