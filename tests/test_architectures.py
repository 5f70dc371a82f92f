"""Hugging Face architectures with unusual insides, at a tiny size: each trains with no warning, as without us."""

import copy

import pytest
import torch
import transformers

from lightning_finetune import FineTuneModule
from tests.module.test_own_loss import DECODER, SMALL, TEXT, WORDS, classes, next_words, padded, text, translations
from tests.training import MOMENTUM, assert_same, fit, no_warning

pytestmark = pytest.mark.slow

LAYERS = {"num_hidden_layers": 2}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 4}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
STAGES = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}
SEQUENCES = TEXT | DECODER | {"decoder_start_token_id": 1, "forced_eos_token_id": None}
SWITCH = {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
WAVES = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embedding_groups": 2}


def pictures(lengths, size=8):
    return {"pixel_values": torch.randn(len(lengths), 3, size, size)}


def labelled_pictures(lengths):
    return pictures(lengths, 32) | {"labels": torch.randint(2, (len(lengths),))}


def captions(lengths):
    return text(lengths, return_loss=True) | pictures(lengths)


def boxes(lengths):
    objects = [{"class_labels": torch.randint(2, (2,)), "boxes": 0.2 + 0.2 * torch.rand(2, 4)} for _ in lengths]
    return pictures(lengths) | {"labels": objects}


def spectra(lengths):
    return {"input_features": torch.randn(len(lengths), 4, 16), "labels": padded(3, WORDS, -100, lengths)}


def sounds(lengths):
    return {"input_values": torch.randn(len(lengths), 200), "labels": padded(3, WORDS, -100, lengths)}


def choices(lengths):
    return {"input_ids": torch.randint(3, WORDS, (len(lengths), 2, 5)), "labels": torch.randint(2, (len(lengths),))}


ARCHITECTURES = {
    "mixtral": ("ForCausalLM", next_words, GROUPED | {"num_local_experts": 4, "output_router_logits": True}),
    "gemma2": ("ForCausalLM", next_words, GROUPED | LAYERS),
    "mamba": ("ForCausalLM", next_words, TEXT | {"state_size": 2}),
    "rwkv": ("ForCausalLM", next_words, TEXT | LAYERS),
    "opt": ("ForCausalLM", next_words, TEXT | LAYERS | {"ffn_dim": 8, "layerdrop": 0.5}),
    "bloom": ("ForCausalLM", next_words, TEXT),
    "modernbert": ("ForMaskedLM", next_words, TEXT | LAYERS | {"cls_token_id": 1, "sep_token_id": 2}),
    "longformer": ("ForSequenceClassification", classes, TEXT | {"attention_window": 4}),
    "xlnet": ("ForSequenceClassification", classes, TEXT | {"d_head": 4, "d_inner": 8}),
    "deberta-v2": ("ForMultipleChoice", choices, TEXT | {"relative_attention": True, "pooler_hidden_size": 8}),
    "marian": ("ForSeq2SeqLM", translations, SEQUENCES | {"decoder_vocab_size": WORDS}),
    "switch_transformers": ("ForSeq2SeqLM", translations, SEQUENCES | LAYERS | SWITCH | {"use_cache": False}),
    "whisper": ("ForSpeechSeq2Seq", spectra, SEQUENCES | {"num_mel_bins": 4, "max_source_positions": 8}),
    "wav2vec2": ("ForCTC", sounds, TEXT | LAYERS | WAVES | {"num_conv_pos_embeddings": 4}),
    "clip": ("", captions, {"text_config": TEXT, "vision_config": VISION, "projection_dim": 4}),
    "vit_mae": ("ForPreTraining", pictures, VISION | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}),
    "yolos": ("ForObjectDetection", boxes, VISION | {"image_size": [8, 8], "num_detection_tokens": 3}),
    "resnet": ("ForImageClassification", labelled_pictures, STAGES),
    "convnext": ("ForImageClassification", labelled_pictures, STAGES | {"num_stages": 2, "drop_path_rate": 0.5}),
}


class Stock(FineTuneModule):
    def configure_callbacks(self):
        return []


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_trains_as_without_the_callbacks(kind):
    head, make_batch, settings = ARCHITECTURES[kind]
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    batches = [make_batch(lengths) for lengths in ([7, 3], [3, 2, 2], [5, 6])]
    modules = [wrap(copy.deepcopy(model), optimizer=MOMENTUM) for wrap in (FineTuneModule, Stock)]
    for module in modules:
        transformers.set_seed(0)
        with no_warning():
            fit(module, batches, validate=True, accumulate_grad_batches=2)
    assert_same(*modules, 0)
    assert not all(map(torch.equal, model.parameters(), modules[0].parameters()))
