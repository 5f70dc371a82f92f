import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_finetune import ConfigError, DataError, Preprocess
from lightning_finetune.data.image import ImageData, places
from tests import tiny
from tests.data.image.pictures import picture, write_folders


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(path, seed=0, **options):
    data = ImageData(path=str(path), **{"test_fraction": 0.25, **options})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data.load(seed)
    data.said = "\n".join(str(each.message) for each in caught)
    return data


def labelled(data):
    """By the name of each file and of its folder."""
    rows = range(len(data.row_targets))
    return {"/".join(data.describe(row).split("/")[-2:]): data.labels[data.row_targets[row]] for row in rows}


def test_a_zip_gives_what_its_folder_gives_and_names_what_is_damaged():
    root = write_folders("packed/set/photos")
    clean = loaded(root)
    for junk in (".DS_Store", "top/Thumbs.db", "top/._0.jpg", "../../__MACOSX/top/1.jpg", "@eaDir/a/b.jpg", "README"):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_bytes(b"\0\5\26\7")
    (root / "top/cut.jpg").write_bytes((root / "top/3.jpg").read_bytes()[:700])
    picture(99).save(root / "cover.png")
    shutil.make_archive("photos", "zip", "packed")
    (root / "top/again").symlink_to(root.absolute())
    for path in ("packed", "photos.zip"):
        data = loaded(path)
        assert labelled(data) == labelled(clean) and data.fingerprint() == clean.fingerprint()
        reasons = [row.reason.rpartition("/")[2] for row in data.sources["train"].dropped]
        assert reasons == ["cover.png' lies in no folder of a class", "cut.jpg' is damaged or cut short"]
        assert "cut.jpg" in data.said


def test_a_zip_of_windows_or_macos_keeps_its_names():
    root = write_folders("photos")
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for file in root.glob("*/*"):
            archive.writestr(f"{file.parent.name.replace('top', 'caf??')}\\{file.name}", file.read_bytes())
    Path("photos.zip").write_bytes(Path("photos.zip").read_bytes().replace(b"caf??", "café".encode()))
    assert loaded("photos.zip").labels == ["bottom", "café"]


@pytest.mark.parametrize(
    "names", [("train", "car"), ("NA", "null"), ("-1", "1.10"), ("a, b", "a"), ("icon", "License")]
)
def test_any_folder_is_a_class(names):
    root = write_folders("photos")
    for old, new in zip(("top", "bottom"), names, strict=True):
        (root / old).rename(root / new)
    data = loaded(root)
    assert sorted(data.labels) == sorted(names) and len(data.row_targets) == 24


def test_folders_of_splits_are_kept_and_a_resized_copy_is_not_trained_on():
    for seed, name in enumerate(("Training Set/seg_train", "valid", "test")):
        write_folders(f"photos/{name}", 6, seed)
    picture([0, 1, 2], True, size=(42, 48)).resize((126, 144)).save("photos/test/top/large.png")
    shutil.copytree("photos/test/top", "photos/to_predict")
    data = loaded("photos")
    assert data.summary()["splits"] == {"train": 11, "validation": 12, "test": 13} and "'to_predict'" in data.said
    assert all("/valid/" in data.describe(row) for row in data.splits["validation"])
    assert len(loaded("photos", test_path=str(write_folders("other", 7, 9))).splits["test"]) == 14


def test_folders_of_splits_whose_words_are_joined():
    for seed, name in enumerate(("TrainData", "valset", "TestImages")):
        write_folders(f"photos/{name}", 6, seed)
    data = loaded("photos")
    assert data.labels == ["bottom", "top"] and set(data.summary()["splits"].values()) == {12}


def test_copies_stay_on_one_side_of_a_random_split():
    root = write_folders("photos")
    for top, at in np.ndindex(2, 12):
        picture([0, top, at], top, size=(80 + 2 * at, 96)).save(root / ("bottom", "top")[top] / f"{at}.png")
    data = loaded(root)
    trained, scored = ({data.describe(row)[:-4] for row in data.splits[split]} for split in ("train", "test"))
    assert scored and not trained & scored


@pytest.mark.parametrize(
    ("table", "cell", "options"),
    [
        ("set/labels.csv", "pictures\\{}.png", {}),
        ("set/labels.csv", "set/pictures/{}.png", {}),
        ("set/labels.csv", "{}.png", {}),
        ("set/labels.csv", "{}", {"image_column": "file"}),
    ],
)
def test_a_table_finds_its_pictures(table, cell, options):
    Path("set/pictures").mkdir(parents=True)
    for at in range(20):
        picture(at).save(f"set/pictures/{at}.png")
    tiny.write_csv(table, [("ab"[at % 2], cell.format(at)) for at in range(21)], ("kind", "file"))
    data = loaded(table, **options)
    assert labelled(data) == {f"pictures/{at}.png": "ab"[at % 2] for at in range(20)}
    assert data.sources["train"].dropped == [(22, "'set/pictures/20.png' does not exist")]


def test_a_name_is_found_however_its_accent_is_stored():
    for at in range(12):
        picture(at).save(f"caf\N{LATIN SMALL LETTER E WITH ACUTE} {at}.png")
    rows = [(f"cafe\N{COMBINING ACUTE ACCENT} {at}.png", "ab"[at % 2]) for at in range(12)]
    assert len(loaded(tiny.write_csv("labels.csv", rows, ("file", "label"))).row_targets) == 12


def test_what_cannot_be_read_names_the_cause(monkeypatch):
    root = write_folders("photos")
    for name in ("train", "test"):
        shutil.copytree(root / "top", f"flat/{name}")
    Path("empty").mkdir()
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/1.bmp", bytes(2_000_000))
    with zipfile.ZipFile("bzip2.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.write(root / "top/0.jpg", "a/1.jpg")
    monkeypatch.setattr(places.limits, "EXPANSION_ALLOWANCE_BYTES", 0)
    tiny.write_csv("either.csv", [(f"{at}.jpg", at % 2) for at in range(9)], ("file", "label"))
    shutil.copy("either.csv", "photos")
    causes = {
        "photos/top": "lie in no folders",
        "flat": "hold no folders of classes",
        "empty": "holds no pictures",
        "bomb.zip": "more than the limit",
        "bzip2.zip": "packed with bzip2",
        "either.csv": "'0.jpg' does not exist",
        "photos/either.csv": "fit several files",
        tiny.write_reviews("reviews.csv"): "no column with paths",
    }
    for path, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            loaded(path)
    with pytest.raises(ConfigError, match="no column to name"):
        loaded(root, label_column="kind")


def test_a_limit_on_the_rows_takes_from_each_class():
    assert np.bincount(loaded(write_folders("photos"), max_rows=12).row_targets).tolist() == [6, 6]


@pytest.mark.parametrize("squash", [False, True])
def test_a_framed_picture_gives_the_model_what_the_raw_one_does(squash):
    data, preprocess = loaded(write_folders("photos")), Preprocess((15, 18), (20, 21), squash=squash, std=[1] * 3)
    data.frame_for(preprocess)
    rows = data.splits["train"]
    for row, framed in zip(rows, preprocess(*data.inputs(rows)), strict=True):
        raw = torch.tensor(data._pictures[row].pixels())[None]
        assert 255 * (preprocess(raw)[0] - framed).abs().max() < 1.1


def test_augmentation_follows_from_the_seed_the_epoch_and_the_row():
    root = write_folders("photos")

    def pixels(seed, epoch, augment=("crop", "flip")):
        data = loaded(root, seed, split_seed=0, augment=augment)
        data.frame_for(Preprocess(16, 19))
        return np.stack([data.training_pixels(epoch, row) for row in data.splits["train"]])

    assert (pixels(0, 0) == pixels(0, 0)).all() and pixels(0, 0).shape[1:] == (19, 19, 3)
    for other in (pixels(0, 1), pixels(1, 0)):
        assert (other != pixels(0, 0)).any((1, 2, 3)).all()
    plain, flipped = pixels(0, 0, ()), pixels(0, 0, ["flip"])
    is_mirrored, is_same = ((flipped == each).all((1, 2, 3)) for each in (plain[:, :, ::-1], plain))
    assert is_mirrored.any() and is_same.any() and (is_mirrored | is_same).all()
