"""The Java clients of pictures against the Predictor. run.sh builds them, and then runs this file."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from lightning_finetune import Predictor
from lightning_finetune.model_folder import read_model_config
from tests.clients.check_clients import java
from tests.data.image.pictures import picture, write_folders, write_vit
from tests.data.image.test_decoding import turned

GIVEN = os.environ.get("MODEL_FOLDER")


def write_pictures(folder):
    """Each in another way, and of both classes at once, where a probability moves most."""
    colours = [Image.blend(picture(at, True, size=(70, 50)), picture(99 - at, size=(70, 50)), 0.5) for at in range(30)]
    grey, clear = colours.pop().convert("L"), colours.pop().convert("RGBA")
    clear.putalpha(grey.point(lambda value: min(255, value * 5 // 2)))
    # In this profile red and blue have changed places, which ImageIO would act on.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    files = {
        **{f"{at}.{kind}": (colours.pop(), {"exif": turned(at)}) for at in range(1, 9) for kind in ("jpg", "png")},
        **{f"grey.{kind}": (grey, {}) for kind in ("jpg", "png")},
        **{f"plain.{kind}": (colours.pop(), {}) for kind in ("bmp", "tif")},
        "profile.jpg": (colours.pop(), {"icc_profile": profile, "progressive": True}),
        "sixteen.png": (Image.fromarray(np.asarray(grey).astype("uint16") * 257), {}),
        "alpha.png": (clear, {}),
        "palette.png": (colours.pop().quantize(), {"transparency": 3}),
        "large.png": (colours.pop().resize((1500, 1001)), {}),
        "tiny.png": (colours.pop().resize((3, 8)), {}),
    }
    for name, (image, options) in files.items():
        image.save(folder / name, **options)
    return [folder / name for name in files]


def test_java_gives_the_answers_of_python_from_the_file_of_a_picture(command, tmp_path):
    if GIVEN and read_model_config(GIVEN)["inputs"] != "image":
        pytest.skip("MODEL_FOLDER has no model of pictures")
    if not GIVEN:
        settings = f"model.name={write_vit(tmp_path / 'vit')}", f"data.path={write_folders('photos', 50, suffix='png')}"
        run = command("+experiment=images", *settings, "optimizer.lr=1e-2", "export.formats=[torchscript,onnx]")
    folder, paths = Path(GIVEN or run.folder / "model"), write_pictures(tmp_path)
    model = Predictor(folder)
    expected = model.probabilities(paths)
    assert expected.std(0).max() > 0.05, "these pictures could not tell a wrong client from a right one"
    for client, file in {"WithOnnxRuntime": "model.onnx", "WithDjl": "model.pt"}.items():
        if GIVEN and not (folder / file).exists():
            continue
        answers = list(map(json.loads, java("photos", client, folder, *paths).splitlines()))
        for path, answer, ours, theirs in zip(paths, answers, expected, model.predict(paths), strict=True):
            # Decoders of JPEG round differently.
            tolerance = 0.03 if path.suffix == ".jpg" else 1e-3
            np.testing.assert_allclose(list(answer["probabilities"].values()), ours, atol=tolerance, err_msg=path.name)
            assert answer["prediction"] == theirs.label or path.suffix == ".jpg"
    if not GIVEN:
        exact = [path for path in paths if path.suffix != ".jpg"] + list(
            write_folders("new", seed=1, suffix="png").glob("*/*")
        )
        labels = [answer.label for answer in Predictor(folder, abstain=0.2).predict(exact)]
        lines = java("photos", "WithOnnxRuntime", folder, "--abstain", 0.2, *exact).splitlines()
        assert [json.loads(line)["prediction"] for line in lines] == labels and len(set(labels)) == 3
