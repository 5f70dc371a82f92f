import io

import numpy as np
from PIL import Image

from lightning_finetune.data.image.copies import DECODED_SIDE, copy_keys, look_of
from lightning_finetune.data.image.decoding import decode
from lightning_finetune.data.trained_rows import row_hash
from tests.data.image.pictures import picture
from tests.data.image.test_decoding import saved


def keys_of(contents):
    looks = [np.frombuffer(look_of(decode(each, DECODED_SIDE).image), np.uint8) for each in contents]
    return copy_keys(np.array(list(map(row_hash, contents)), dtype=np.uint64), np.stack(looks))


def test_resized_and_saved_again_is_a_copy_and_a_similar_picture_is_not():
    originals = [saved(picture(seed, size=(400, 300)), "JPEG", quality=95) for seed in range(40)]
    copies = [
        saved(Image.open(io.BytesIO(content)).resize(size), kind, quality=70)
        for size, kind in (((133, 100), "JPEG"), ((64, 64), "PNG"), ((900, 675), "JPEG"))
        for content in originals[:5]
    ]
    keys = keys_of([*originals, *copies, originals[7]])
    assert len(set(keys[:40])) == 40 and keys[40:].tolist() == [*keys[:5].tolist() * 3, keys[7]]


def test_frames_of_a_fixed_camera_and_plain_colours_are_no_copies():
    rng, scene = np.random.default_rng(0), np.asarray(picture(0), dtype=float)
    frames = [base + rng.normal(0, 8, scene.shape) for base in [scene] * 40 + [np.full(3, 90)] * 6]
    contents = [saved(Image.fromarray(each.clip(0, 255).astype(np.uint8)), "PNG") for each in frames]
    assert len(set(keys_of([*contents, contents[0], contents[-1]]))) == len(frames)
