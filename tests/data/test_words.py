"""Words, their tokens, and the windows of a long text."""

import random

import numpy as np
import pytest
import tokenizers

from lightning_finetune.data.encoders import WordsEncoder
from lightning_finetune.data.encoders.tokens import TextTokenizer
from lightning_finetune.tasks.tagging import IGNORED

WORDS = ["a", "tea", "teapots", "Zoë", "it's", "New-York", "3.50", "(", "\N{GRINNING FACE}", "unbelievableness"]
KINDS = {
    "word pieces": tokenizers.BertWordPieceTokenizer,
    "bytes": tokenizers.ByteLevelBPETokenizer,
    "sentence pieces": tokenizers.SentencePieceBPETokenizer,
}


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    trained = KINDS[request.param]()
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "<unk>"]
    trained.train_from_iterator([" ".join(WORDS[:3] * 5 + WORDS)], special_tokens=special, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return TextTokenizer(backend, pad_token_id=0)


@pytest.mark.parametrize("max_length", [8, 13, 32, 512])
def test_each_word_gets_its_own_answer_whatever_the_windows(tokenizer, max_length):
    """A model that gives back its targets must give each word its number."""
    rng = random.Random(max_length)
    sentences = [rng.choices(WORDS, k=rng.randint(1, 40)) for _ in range(30)]
    rows = WordsEncoder(tokenizer, max_length, ["words"]).encode(list(map(WordsEncoder.joined, sentences)))
    assert rows.lengths.max() <= max_length

    batches, firsts = [], 0
    for examples in rows.batches(np.arange(30)):
        numbers = [np.arange(1, len(sentences[row]) + 1) for row in rows.rows_of(examples)]
        targets = rows.aligned(
            [np.stack([each, 0 * each], axis=1) for each in numbers], examples, rows.inputs(examples)
        )
        assert (targets[:, [0, -1]] == IGNORED).all()
        firsts += (targets > 0).sum()
        batches.append((examples, targets[..., None]))
    answers = [each[:, 0].tolist() for each in rows.by_row(batches)[1]]
    assert answers == [list(range(1, len(each) + 1)) for each in sentences] and firsts == sum(map(len, sentences))


def test_the_words_of_raw_text_are_counted_in_its_own_characters(tokenizer):
    text = "  \N{GRINNING FACE} teapots,\n(Zoe\N{COMBINING DIAERESIS})\ttea "
    found = WordsEncoder(tokenizer, 8, ["words"]).encode([WordsEncoder.parse([text])]).understood(0)
    words = [text[start:end] for start, end in zip(found.starts, found.ends, strict=True)]
    assert words == ["\N{GRINNING FACE}", "teapots", ",", "(", "Zoe\N{COMBINING DIAERESIS}", ")", "tea"]


def test_a_handle_is_one_word_whose_tag_is_learned_at_its_sign(tokenizer):
    encoder, text = WordsEncoder(tokenizer, 32, ["words"]), "@tea @ tea"
    found = encoder.encode([text]).understood(0)
    assert [text[start:end] for start, end in zip(found.starts, found.ends, strict=True)] == ["@tea", "@", "tea"]

    rows, examples = encoder.encode([WordsEncoder.joined(["@tea", "@tea-tea", "#tea"])]), np.arange(1)
    (targets,) = rows.aligned([np.array([[1, 10], [2, 20], [3, 30]])], examples, rows.inputs(examples))
    assert list(dict.fromkeys(targets[targets != IGNORED])) == [1, 2, 20, 3, 30]
