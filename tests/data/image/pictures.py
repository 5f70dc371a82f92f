"""Pictures and tiny backbones, made on the spot. Importing this file needs no Pillow."""

import json
from pathlib import Path

import numpy as np
import torch


def picture(seed, top=False, red=False, size=(60, 48)):
    """Blocks of random colours. `top` says which half is bright."""
    from PIL import Image

    values = np.random.default_rng(seed).integers(0, 60, (6, 6, 3))
    values[slice(3) if top else slice(3, None)] += 110
    values[..., 0] += 80 * red
    return Image.fromarray(values.repeat(8, 0).repeat(8, 1).astype(np.uint8)).resize(size)


def write_folders(root, count=12, seed=0, suffix="jpg"):
    """The classes `top` and `bottom`, in pictures of many sizes."""
    for top, name in enumerate(("bottom", "top")):
        Path(root, name).mkdir(parents=True)
        for at in range(count):
            picture([seed, top, at], top, size=(40 + at, 48)).save(Path(root, name, f"{at}.{suffix}"), quality=95)
    return Path(root)


def write_vit(folder):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=16, **sizes)).save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size=16).save_pretrained(folder)
    return Path(folder)


def write_timm_resnet(folder, **settings):
    """With batch norm, and as timm saves it."""
    import timm
    from safetensors.torch import save_file

    arguments = {"channels": (8, 8, 8, 16), "zero_init_last": False}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = timm.create_model("resnet10t", **arguments)
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.875, "interpolation": "bicubic", **settings}
    config = {"architecture": "resnet10t", "num_classes": 1, "model_args": arguments, "pretrained_cfg": settings}
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), Path(folder, "model.safetensors"))
    return Path(folder)
