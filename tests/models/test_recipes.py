"""Checkpoints of sentence-transformers. tests/projects compares their vectors with that library's own."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from lightning_finetune import ConfigError, Predictor, load_model
from lightning_finetune.data.text import TextData
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.old_runs import loading
from tests import tiny

TEXTS = ["great tea", "the coffee was very stale and bland"]
FIRST_AND_MAX = {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}


@pytest.fixture
def checkpoint(bert, tmp_path):
    return lambda *recipe, **more: tiny.write_recipe(shutil.copytree(bert, tmp_path / "made"), *recipe, **more)


def built(name, reviews, **options):
    data = TextData(path=str(reviews), tokenizer=str(options.pop("tokenizer", name)))
    data.load(seed=0)
    return data, pretrained_classifier(data, name=str(name), **options).eval()


@pytest.mark.slow
def test_the_served_file_and_a_later_run_keep_the_pooling_and_the_prompt(command, bare, checkpoint, reviews):
    made = checkpoint(FIRST_AND_MAX, "my dog ", modules=("Transformer", "Pooling", "Dense", "Normalize"))
    run = command(*bare, f"model.name={made}", "trainer.max_steps=2", "export.formats=[torchscript]")
    assert "pooling: 'cls', 'max'. It takes the place of the modules 'Dense'. Each text gets the prompt" in run.output

    model, stock, expected = load_model(run.folder), transformers.AutoTokenizer.from_pretrained(made), []
    with torch.no_grad():
        for text in TEXTS:
            hidden = model.encoder(**stock(f"my dog {text}", return_tensors="pt")).last_hidden_state[0]
            expected.append(model.head(torch.cat([hidden[0], hidden.amax(0)])).softmax(0))
        np.testing.assert_allclose(Predictor(run.folder / "model").probabilities(TEXTS), expected, atol=1e-5)
        data, later = built(run.folder, reviews)
        inputs = map(torch.from_numpy, data.row_encoder.encode(TEXTS).inputs(np.arange(2)))
        np.testing.assert_allclose(later(*inputs).softmax(1), expected, atol=1e-5)


def test_an_encoder_that_normalizes_gives_vectors_of_one_length(checkpoint, bert, reviews):
    (data, model), (_, plain) = built(checkpoint({}), reviews), built(bert, reviews)
    inputs = data.inputs(np.arange(4))
    torch.testing.assert_close(model.vectors(*inputs), 5 * torch.nn.functional.normalize(plain.vectors(*inputs)))


def test_each_window_and_the_folder_for_transformers_have_the_prompt(checkpoint, reviews, tmp_path):
    from lightning_finetune.run.formats.huggingface import _save_tokenizer

    made = checkpoint({}, "my dog ")
    data, stock = built(made, reviews, head="native")[0], transformers.AutoTokenizer.from_pretrained(made)
    windows = data.row_encoder.encode(["tea " * 180]).inputs(np.arange(3))[0]
    assert windows.tolist() == [stock("my dog " + "tea " * 60).input_ids] * 3
    (tmp_path / "hf").mkdir()
    _save_tokenizer(data, tmp_path / "hf", "right")
    ours = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert ours("tea", "box").input_ids == stock("my dog tea", "box").input_ids


def test_an_old_run_goes_on_with_the_mean_and_no_prompt(checkpoint, bert, reviews):
    with loading(is_old=True):
        (data, model), (plain_data, plain) = built(checkpoint(FIRST_AND_MAX, "my dog "), reviews), built(bert, reviews)
    inputs = data.inputs(np.arange(4))
    assert data.fingerprint() == plain_data.fingerprint()
    torch.testing.assert_close(model.vectors(*inputs), plain.vectors(*inputs))


def test_a_prompt_that_another_tokenizer_lacks_is_named(checkpoint, bert, reviews):
    with pytest.warns(match="expects the prompt 'my dog '"):
        built(checkpoint({}, "my dog "), reviews, tokenizer=bert)


@pytest.mark.parametrize(
    ("pooling", "modules", "cause"),
    [
        ({"pooling_mode": "median"}, ("Transformer", "Pooling"), "the pooling 'median'"),
        ({}, ("Transformer", "WeightedLayerPooling"), "'WeightedLayerPooling'"),
        ({}, ("Transformer", "LSTM", "Pooling"), "2_Pooling/config.json is missing"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(checkpoint, reviews, pooling, modules, cause):
    with pytest.raises(ConfigError, match=cause):
        built(checkpoint(pooling, modules=modules), reviews)
