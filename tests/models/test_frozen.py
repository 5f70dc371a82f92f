"""The frozen encoder as a baseline, and a tokenizer that does not fit the texts."""

import random
import warnings

import numpy as np
import pytest
import tokenizers
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from lightning_finetune import FineTuneWarning
from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.encoder import TextTokenizer
from lightning_finetune.data.text.tokenizers import warn_of_foreign_texts
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.models.frozen import frozen_encoder_baseline
from tests import tiny

ENGLISH = "the parcel arrived early and everything inside works exactly as described"
TURKISH = "kargo erken geldi ve kutudan her sey anlatildigi gibi sorunsuz calisiyor"
RUSSIAN = "посылка пришла раньше срока и всё внутри работает точно по описанию"


def loaded(path, bert):
    data = TextData(path=str(path), tokenizer=str(bert), validation_fraction=0, test_fraction=0.4)
    data.load(seed=0)
    return data, pretrained_classifier(data, name=str(bert))


def test_the_frozen_baseline_is_a_logistic_regression_on_the_encoder_before_training(bert, tmp_path):
    data, model = loaded(tiny.write_reviews(tmp_path / "rows.csv", count=80), bert)
    fit = frozen_encoder_baseline(model, data)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        stock, tokenizer = AutoModel.from_pretrained(bert), AutoTokenizer.from_pretrained(bert)
        vectors = np.stack([stock(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in data.texts])
    train, test = data.splits["train"], data.splits["test"]
    expected = LogisticRegression().fit(vectors[train], data.label_ids[train]).predict_proba(vectors[test])
    np.testing.assert_allclose(fit().estimates, expected, atol=1e-3)


def test_many_rows_get_no_frozen_baseline(bert, tmp_path):
    data, model = loaded(tiny.write_reviews(tmp_path / "rows.csv", count=3400), bert)
    assert frozen_encoder_baseline(model, data) is None


@pytest.mark.parametrize(
    ("sentence", "finding"), [(ENGLISH, None), (TURKISH, "cuts a word into"), (RUSSIAN, "does not know 100%")]
)
def test_a_tokenizer_of_another_language_is_named(sentence, finding):
    trained = tokenizers.BertWordPieceTokenizer()
    trained.train_from_iterator([ENGLISH] * 5 + ["qabcdefghijklmnopqrstuvwxyz"], show_progress=False)
    rng = random.Random(0)
    texts = [" ".join(rng.choices(sentence.split(), k=8)) for _ in range(30)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FineTuneWarning)
        warn_of_foreign_texts(TextTokenizer(tokenizers.Tokenizer.from_str(trained.to_str()), 0), "english", texts)
    assert [finding in str(each.message) for each in caught] == ([True] if finding else [])


@pytest.mark.parametrize("sentence", ["وصل الطرد متأخرا وكانت العلبة تالفة", "पार्सल देर आया और डिब्बा टूटा लेकिन विक्रेता"])
@pytest.mark.parametrize(("size", "is_foreign"), [(1, True), (3, False)])
def test_a_script_that_spares_vowels_has_short_pieces_but_not_single_letters(sentence, size, is_foreign):
    pieces = {"##" * bool(at) + word[at : at + size] for word in sentence.split() for at in range(0, len(word), size)}
    vocabulary = {piece: at for at, piece in enumerate(["[UNK]", *sorted(pieces)])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    with warnings.catch_warnings(record=True):
        assert bool(warn_of_foreign_texts(TextTokenizer(backend, 0), "any", [sentence] * 30)) == is_foreign
