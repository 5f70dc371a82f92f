import atexit
import gc

import pytest

from lightning_finetune.commands.importing import importing_for_good


def test_only_a_first_import_is_hidden_from_the_collector_which_goes_on_after_an_error(monkeypatch):
    frozen, at_the_exit = [], []
    monkeypatch.setattr(atexit, "register", at_the_exit.append)
    monkeypatch.setattr(gc, "freeze", lambda: frozen.append(True))
    with importing_for_good("gc"):
        assert gc.isenabled()
    assert not frozen
    with pytest.raises(ImportError), importing_for_good("no_such_library"):
        assert not gc.isenabled()
        raise ImportError
    assert frozen and gc.isenabled() and at_the_exit == [gc.unfreeze]
