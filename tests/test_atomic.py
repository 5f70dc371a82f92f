import pytest

from lightning_finetune.atomic import atomic_path, write_text


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    target = tmp_path / "result.json"
    write_text(target, "old")

    with pytest.raises(OSError, match="disk full"), atomic_path(target) as scratch:
        scratch.write_text("half")
        raise OSError("disk full")

    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_missing_folders_are_made(tmp_path):
    write_text(tmp_path / "a" / "b.txt", "çé")
    assert (tmp_path / "a" / "b.txt").read_text(encoding="utf-8") == "çé"
