"""Which pictures are copies of each other, though one was resized or saved again."""

from typing import Any

import numpy as np

from lightning_finetune.data.image.decoding import pillow

LOOK_SIDE = 12
# The side to which a JPEG may be reduced for its look.
DECODED_SIDE = 8 * LOOK_SIDE
_COARSE_SIDE = 4
_NEIGHBOURS = 24
# How far the looks of copies are apart at most: in grey levels, and as a share of the picture's contrast.
_MOST_LEVELS, _MOST_OF_CONTRAST = 4.0, 0.12
# Frames of a fixed camera are all alike. A copy is this many times nearer than a picture's other neighbours are.
_LEAD = 3
_ROWS_AT_A_TIME = 1024


def look_of(image: Any) -> bytes:
    """The picture in a few pixels, whatever its size and shape."""
    return bytes(image.resize((LOOK_SIDE, LOOK_SIDE), pillow().Resampling.BILINEAR).tobytes())


def copy_keys(hashes: np.ndarray, looks: np.ndarray) -> np.ndarray:
    """A number for each picture, which its copies share. `looks` has a line of uint8 for each."""
    from scipy import sparse, spatial

    _, first, file_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    looks, step = looks[first].reshape(-1, LOOK_SIDE, LOOK_SIDE, 3), LOOK_SIDE // _COARSE_SIDE
    # Means of blocks are no further apart than the looks are, and few enough for a tree.
    coarse = looks.reshape(-1, _COARSE_SIDE, step, _COARSE_SIDE, step, 3).mean((2, 4, 5)).reshape(len(looks), -1)
    tree, pairs = spatial.KDTree(coarse / _COARSE_SIDE), []
    for rows in np.split(np.arange(len(looks)), range(_ROWS_AT_A_TIME, len(looks), _ROWS_AT_A_TIME)):
        near = tree.query(tree.data[rows], _NEIGHBOURS, distance_upper_bound=_LEAD * _MOST_LEVELS)[1]
        is_absent, own = near == len(looks), looks[rows].astype(np.float32)
        gaps = np.sqrt(np.square(looks[np.where(is_absent, 0, near)] - own[:, None]).mean((2, 3, 4)))
        gaps[is_absent] = np.inf
        contrast = np.sqrt(own.var((1, 2)).mean(1))
        most = np.minimum(np.minimum(_MOST_OF_CONTRAST * contrast, _MOST_LEVELS), gaps.max(1) / _LEAD)
        at, neighbour = np.nonzero(gaps < most[:, None])
        pairs.append([rows[at], near[at, neighbour]])
    one, other = np.concatenate(pairs, axis=1)
    links = sparse.coo_array((np.ones(len(one)), (one, other)), shape=(len(looks), len(looks)))
    return np.asarray(sparse.csgraph.connected_components(links, directed=False)[1], dtype=np.int64)[file_of_row]
