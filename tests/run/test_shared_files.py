import pytest

from lightning_finetune import ConfigError
from lightning_finetune.run.machine import ranks
from lightning_finetune.run.output import require_shared_files


@pytest.mark.parametrize(
    ("second", "message"), [({"rows": "others"}, "different training data"), ({True: False}, "does not see")]
)
def test_a_process_with_files_of_its_own_is_named(monkeypatch, tmp_path, second, message):
    monkeypatch.setattr(ranks, "gather", lambda value: [value, second.get(value, value)])
    with pytest.raises(ConfigError, match=message):
        require_shared_files("rows", tmp_path)
    assert list(tmp_path.iterdir()) == []
