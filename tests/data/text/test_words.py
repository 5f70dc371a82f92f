"""Words, their tokens, and the windows of a long text."""

import random

import numpy as np
import pytest
import tokenizers

from lightning_finetune.data.text.encoder import TextTokenizer
from lightning_finetune.data.text.word_patterns import cutter, find_pattern, spaced
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import read_model_config
from lightning_finetune.tasks import Tagging
from lightning_finetune.tasks.base import ragged
from lightning_finetune.tasks.tagging import IGNORED

WORDS = ["a", "tea", "teapots", "Zoë", "it's", "New-York", "3.50", "(", "\N{GRINNING FACE}", "unbelievableness"]
PATTERN = find_pattern(["New-York is 3.50"])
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
@pytest.mark.parametrize("pattern", [None, PATTERN], ids=["by tokens", "by pattern"])
def test_each_word_gets_its_own_answer_whatever_the_windows(tokenizer, max_length, pattern):
    """A model that gives back its targets must give each word its number."""
    rng = random.Random(max_length)
    sentences = [rng.choices(WORDS, k=rng.randint(1, 40)) for _ in range(30)]
    rows = WordsEncoder(tokenizer, max_length, ["words"], word_pattern=pattern).encode(
        list(map(WordsEncoder.joined, sentences))
    )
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


@pytest.mark.parametrize("pattern", [None, PATTERN], ids=["by tokens", "by pattern"])
def test_the_words_of_raw_text_are_counted_in_its_own_characters(tokenizer, pattern):
    text = "  \N{GRINNING FACE} teapots,\n(Zoe\N{COMBINING DIAERESIS})\ttea "
    encoder = WordsEncoder(tokenizer, 8, ["words"], word_pattern=pattern)
    words = encoder.encode([WordsEncoder.parse([text])]).understood(0).words
    assert words == ["\N{GRINNING FACE}", "teapots", ",", "(", "Zoe\N{COMBINING DIAERESIS}", ")", "tea"]


def test_a_handle_is_one_word_whose_tag_is_learned_at_its_sign(tokenizer):
    encoder, text = WordsEncoder(tokenizer, 32, ["words"]), "@tea @ tea"
    found = encoder.encode([text]).understood(0)
    assert [text[start:end] for start, end in zip(found.starts, found.ends, strict=True)] == ["@tea", "@", "tea"]

    rows, examples = encoder.encode([WordsEncoder.joined(["@tea", "@tea-tea", "#tea"])]), np.arange(1)
    (targets,) = rows.aligned([np.array([[1, 10], [2, 20], [3, 30]])], examples, rows.inputs(examples))
    assert list(dict.fromkeys(targets[targets != IGNORED])) == [1, 2, 20, 3, 30]


@pytest.mark.parametrize(
    ("training", "text", "words"),
    [
        ("Ann left Rome .", "(Ann) left @Rome-Ostia.", "( Ann ) left @Rome - Ostia ."),
        ("don't pay 3.5 at http://t.co/x .", "Won't 4.25, ftp://a.b/c?", "Won't 4.25 , ftp://a.b/c ?"),
        ("Ann 's dog and O'Neill", "Lee's", "Lee ' s"),
        ("我 在 I B M 工 作", "他在SAP工作。", "他 在 S A P 工 作 。"),
        ("東京 へ 行った IBM", "アンはSAPへｲｸ", "ア ン は SAP へ ｲ ｸ"),
        ("서 울 에 간 다", "부산에 왔다", "부 산 에 왔 다"),
        ("서울에서 부산까지", "부산에 왔다.", "부산에 왔다 ."),
        ("हिंदी भाषा", "हिंदी, ที่นี่", "हिंदी , ที่ นี่"),
    ],
)
def test_the_training_file_settles_how_a_text_is_cut(training, text, words):
    assert spaced(text, cutter(find_pattern([training]))) == words


@pytest.mark.parametrize("seed", range(4))
def test_a_model_that_is_right_on_what_is_scored_is_right_on_the_text(tokenizer, seed):
    rng, task = random.Random(seed), Tagging(["O", "B-a", "I-a", "B-b", "I-b"])
    odd = ["U.S.", "don't", "3.5", "http://t.co/a", "C++", "#tea", ".", ",", "'s", "a tea", "北京", "ア", "서"]
    sentences = [rng.choices([*WORDS, *rng.sample(odd, 8)], k=rng.randint(1, 12)) for _ in range(20)]
    tags = ragged([np.array(rng.choices(range(5), k=len(words))) for words in sentences])
    given = list(map(WordsEncoder.joined, sentences))
    encoder = WordsEncoder(tokenizer, 16, ["words"], word_pattern=find_pattern(map(" ".join, sentences)))
    texts, targets = encoder.as_scored(given, tags)
    as_words, as_texts = encoder.encode(given), encoder.encode(texts)
    for row in range(20):
        wanted = task.answer(np.eye(5)[tags[row]], as_words.understood(row))
        assert task.answer(np.eye(5)[targets[row]], as_texts.understood(row)) == wanted

    as_written = encoder.encode([encoder.parse(encoder.cells(encoder.raw(row))) for row in given])
    examples = np.arange(len(as_texts.lengths))
    for other in (as_words, as_written):
        np.testing.assert_array_equal(other.inputs(examples), as_texts.inputs(examples))


def test_the_pattern_is_stored_in_a_format_that_the_last_release_refuses(tokenizer, tmp_path):
    WordsEncoder(tokenizer, 16, ["words"], word_pattern=PATTERN).save(tmp_path, Tagging(["O", "B-a", "I-a"]))
    config = read_model_config(tmp_path)
    assert config["format_version"] == 3 and WordsEncoder.open(tmp_path, config).word_pattern == PATTERN
    with pytest.raises(ConfigError, match=r"word_pattern .* is damaged"):
        WordsEncoder.open(tmp_path, config | {"word_pattern": "(a"})
