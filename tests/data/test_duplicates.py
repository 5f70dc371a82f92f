import hashlib
import struct

import numpy as np
import pytest

from lightning_finetune.data.table.files import repeat_by_chance, table_hash
from lightning_finetune.data.text.hashes import exact_text_hashes, text_hashes


def digest(content):
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def test_hashes_never_change():
    assert text_hashes(["Good tea!", "-1.5 :("]).tolist() == [digest(b"goodtea"), digest(b"15\0-1||\0|.|5\0(")]
    assert exact_text_hashes(["Good tea!", "THÉ"]).tolist() == [digest(b"goodtea!"), digest("the\u0301".encode())]
    assert table_hash(["a", "b"], [0.5]) == digest(b"a\0b" + struct.pack("<d", 0.5))


@pytest.mark.parametrize(
    "copies",
    [
        ["Good tea", " good\tTEA\n", "good\xa0tea", "goodtea", "Good, tea!!", "“Good tea…”", "(good) - tea\u200b?"],
        ["Thé", "THE\u0301."],
        ["It's 5 of 10", "It’s 5, of 10.", "its...5 of 10"],
        ["rooms 1, 2", "Rooms 1 2!"],
        ["很好，喜欢。", "很好喜欢！"],
    ],
)
def test_texts_that_are_copies(copies):
    assert len(set(text_hashes(copies))) == 1


@pytest.mark.parametrize(
    "texts",
    [
        [":)", ":(", ";)", "?", "!", "***", "👍", "👎", ""],
        ["tea", "téa", "tea :)", "tea :(", "tea 👍", "tea +"],
        ["спасибо)))", "спасибо((("],
        [f"costs {number}" for number in ("15", "1.5", "1,5", "-15", ".15", "1-5", "1/5", "1 5", "1 -5", "15%", "$15")],
        ["in C", "in C#", "in C++"],
    ],
)
def test_texts_that_are_not(texts):
    assert len(set(text_hashes(texts))) == len(texts)


def tables():
    rng = np.random.default_rng(0)

    def drawn(count, *sizes):
        return rng.integers(sizes, size=(count, len(sizes)))

    orders, grid, product = np.c_[np.arange(1500), drawn(1500, 10**6, 2)], drawn(1500, 50, 40, 2), drawn(3000, 400)
    users, few, at = drawn(3000, 200, 2), product // 8, np.arange(400)
    copies = {
        "three exports": np.tile(orders, (3, 1)),
        "a join": np.repeat(orders, rng.integers(1, 30, 1500), axis=0),
        "a twentieth twice": np.r_[orders, orders[:75]],
        "ids alone": np.tile(orders[:, [0, 2]], (3, 1)),
        "copies among chance": np.tile(grid, (3, 1)),
        "copies beside a common row": np.r_[orders, orders, drawn(300, 1, 1, 2)],
    }
    chance = {
        "few values": drawn(3000, 2, 7, 2),
        "a sparse grid": grid,
        "the label follows from a column": np.c_[users, users[:, 0] % 2],
        "and that is the only one": np.c_[users[:, 0], users[:, 0] % 2],
        "in turns": np.c_[at % 17, at % 11, at % 17 < 8],
        "a catalogue": np.c_[product, product % 90, product * 3, rng.random(3000) < 0.1 + 0.8 * (product[:, 0] % 2)],
        "a small catalogue": np.c_[few, few % 9, few * 3, few % 2],
        "a few events of each user": drawn(3000, 1000, 2),
    }
    return [pytest.param(rows, name in chance, id=name) for name, rows in (copies | chance).items()]


@pytest.mark.parametrize(("rows", "by_chance"), tables())
def test_repeated_rows_of_a_table(rows, by_chance):
    hashes = np.unique(rows[:, :-1], axis=0, return_inverse=True)[1].ravel()
    assert repeat_by_chance(hashes, rows[:, :-1].T, rows[:, -1]) == by_chance
