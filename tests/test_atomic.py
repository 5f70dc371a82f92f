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


def test_the_scratch_folder_has_the_usual_rights(tmp_path):
    """On Windows a file keeps the rights of the folder that it was made in."""
    (tmp_path / "usual").mkdir()
    with atomic_path(tmp_path / "result.json") as scratch:
        scratch.touch()
        assert scratch.parent.stat().st_mode == (tmp_path / "usual").stat().st_mode
