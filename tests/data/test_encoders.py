"""From texts, pairs and records as programs pass them to the model's inputs."""

import random

import numpy as np
import pandas as pd
import pytest
import tokenizers
from tokenizers import processors

from lightning_finetune.data.table.encoder import Features, TableEncoder
from lightning_finetune.data.text.encoder import PairEncoder, TextEncoder, TextTokenizer
from lightning_finetune.data.text.tokenizers import find_tokenizer
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.old_runs import loading

WORDS = ["!", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh"]
PROCESSORS = {
    "none": None,
    "bert": processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "roberta": processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "xlnet": processors.TemplateProcessing(
        "$A [SEP] [CLS]:2", "$A [SEP] $B:1 [SEP]:1 [CLS]:2", [("[SEP]", 3), ("[CLS]", 2)]
    ),
}


def backend(processor=None):
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if processor:
        made.post_processor = processor
    return made


def inputs(encoder, row):
    return [each[0].tolist() for each in encoder.encode([encoder.parse(encoder.cells(row))]).inputs(np.arange(1))]


@pytest.mark.parametrize("kind", PROCESSORS)
@pytest.mark.parametrize("max_length", [7, 8, 13])
def test_rows_are_truncated_as_the_tokenizer_itself_does_it(kind, max_length):
    rng, stock, ours = random.Random(0), backend(PROCESSORS[kind]), TextTokenizer(backend(PROCESSORS[kind]), 0)
    stock.enable_truncation(max_length)
    for _ in range(100):
        pair = tuple(" ".join(rng.choices("abcdefgh", k=rng.randint(least, 12))) for least in (1, 0))
        ids, _, segments = inputs(PairEncoder(ours, max_length, ["a", "b"], with_segments=True), pair)
        (theirs,) = stock.encode_batch_fast([pair])
        assert (ids, segments) == (theirs.ids, theirs.type_ids), pair
        assert inputs(TextEncoder(ours, max_length, ["a"]), pair[0])[0] == stock.encode(pair[0]).ids
    # Threads share the backend, and with truncation it would pair up all the pieces that are cut off.
    assert ours.backend.truncation is None


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (TextEncoder, "a \ud83d"),
        (PairEncoder, ("a", "\ud83d")),
        (WordsEncoder, "a \ud83d"),
        (WordsEncoder, ["a", "\ud83d"]),
    ],
)
def test_half_an_emoji_is_an_unknown_sign(kind, row):
    assert inputs(kind(TextTokenizer(backend(), 0), 8, ["a", "b"]), row)[0] == [4, 1]


def test_a_tokenizer_with_no_pad_token_pads_with_no_sign_of_the_texts(tmp_path):
    made, path = backend(), str(tmp_path / "tokenizer.json")
    made.add_special_tokens(["<|endoftext|>"])
    made.save(path)
    assert find_tokenizer([path]).pad_token_id == made.token_to_id("<|endoftext|>")
    with loading(is_old=True):
        assert find_tokenizer([path]).pad_token_id == 0


@pytest.mark.parametrize(
    ("spellings", "values"),
    [
        (["true", "True", "TRUE", "1"], [True, np.True_, "true", "TRUE"]),
        (["false", "False", "0"], [False, np.False_, 0, 0.0]),
        (["7"], [7, 7.0, np.int8(7), np.float32(7), "7.0"]),
        (["0.1"], [0.1, np.float32(0.1)]),
        (["", "NaN", "NULL"], [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, ""]),
        (["2024-05-01"], [pd.Timestamp("2024-05-01")]),
        (["a\ufffd"], ["a\ud83d"]),
    ],
)
def test_a_value_of_a_record_is_the_cell_of_the_training_file(spellings, values, tmp_path):
    for spelling in spellings:
        (folder := tmp_path / str(spellings.index(spelling))).mkdir()
        Features({"c": ["other", spelling]}, {"n": (0.0, 1.0)}, any_spelling=True).save(folder)
        encoder = TableEncoder(Features.open(folder))
        for value in values:
            assert inputs(encoder, {"c": value, "n": pd.NA}) == [[2], [0]], (spelling, value)


def test_a_folder_of_the_last_release_keeps_its_ids():
    encoder = TableEncoder(Features({"c": ["True", "NULL", "nan"]}, {}, any_spelling=False))
    assert [inputs(encoder, {"c": value})[0] for value in (True, "true", None, float("nan"))] == [[1], [0], [0], [3]]
