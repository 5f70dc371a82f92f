import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from lightning_finetune import ConfigError, Preprocess
from lightning_finetune.models.image_processors import preprocess_like
from tests.data.image.pictures import picture, write_timm_resnet

PLAIN = {"mean": [0] * 3, "std": [1 / 255] * 3}


@pytest.mark.parametrize("resample", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(1, 1), (7, 90), (24, 24), (301, 200), (3, 2000)])
def test_it_is_pillows_resize_and_crop(resample, size):
    """Pillow rounds pixels of uint8 on the way, but not floats."""
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    for squash in (False, True):
        height, width = (24, 24) if squash else (24 * each // min(size) for each in size)
        channels = (Image.fromarray(pixels[..., at].astype(np.float32)) for at in range(3))
        resized = np.stack([each.resize((width, height), Image.Resampling[resample.upper()]) for each in channels])
        top, left = (height - 20) // 2, (width - 17) // 2
        preprocess = Preprocess((20, 17), 24, squash=squash, resample=resample, **PLAIN)
        ours = preprocess(torch.tensor(pixels)[None])[0]
        np.testing.assert_allclose(ours, resized[:, top : top + 20, left : left + 17].clip(0, 255), atol=0.05)


def test_it_compiles_to_torchscript():
    preprocess, pixels = Preprocess(8, 9, bgr=True), torch.randint(256, (2, 31, 17, 3), dtype=torch.uint8)
    torch.testing.assert_close(torch.jit.script(preprocess)(pixels), preprocess(pixels))


@pytest.mark.parametrize(
    ("family", "settings", "crop", "resize", "squash"),
    [
        ("Bit", {"size": {"shortest_edge": 256}}, 224, 256, False),
        ("ViT", {"size": {"height": 32, "width": 48}}, (32, 48), (32, 48), True),
        ("DeiT", {}, 224, 256, True),
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}, 224, 256, False),
        ("ConvNext", {"size": {"shortest_edge": 384}}, 384, 384, True),
        ("MobileViT", {"size": {"shortest_edge": 288}}, 256, 288, False),
        ("timm", {"input_size": (3, 224, 224), "crop_pct": 0.9, "mean": (0.1, 0.2, 0.3)}, 224, 248, False),
        ("timm", {"input_size": (3, 518, 518), "crop_pct": 1.0, "crop_mode": "squash"}, 518, 518, True),
    ],
)
def test_it_does_what_the_checkpoints_processor_does(tmp_path, family, settings, crop, resize, squash):
    if family == "timm":
        processor = transformers.AutoImageProcessor.from_pretrained(write_timm_resnet(tmp_path / "model", **settings))
    else:
        processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    ours, image = preprocess_like(processor, family), picture(0, size=(500, 500))
    assert (ours.crop, ours.resize, ours.squash) == (Preprocess(crop).crop, Preprocess(resize).crop, squash)
    gaps = ours(torch.tensor(np.array(image))[None]) - processor(image, return_tensors="pt")["pixel_values"]
    assert 255 * max(ours.std) * gaps.abs().mean() < 0.4


def test_a_processor_that_does_more_is_refused():
    with pytest.raises(ConfigError, match="does more than resize"):
        preprocess_like(transformers.BitImageProcessor(do_center_crop=False), "it")
