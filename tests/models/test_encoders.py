"""Every type of text encoder that transformers lists, at a tiny size: it trains, or is refused with a message."""

import shutil
import warnings
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from lightning_finetune import ConfigError
from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.tokenizers import find_tokenizer
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.models.heads import as_served
from tests import tiny

POSITIONS = 66
_NAMES_OF_SIZE = {
    1: "num_hidden_layers n_layer n_layers num_self_attends_per_block",
    2: "num_attention_heads n_head n_heads num_key_value_heads coordinate_size q_groups k_groups v_groups "
    "post_attention_groups intermediate_groups output_groups",
    4: "entity_vocab_size attention_window num_latents shape_size pronunciation_vocab_size shape_vocab_size",
    8: "head_dim d_head entity_emb_size",
    16: "hidden_size dim d_model emb_dim embedding_size intermediate_size hidden_dim d_inner pooler_hidden_size "
    "true_hidden_size intra_bottleneck_size input_embedding_size output_embedding_size d_latents",
    40: "vocab_size",
    POSITIONS: "max_position_embeddings num_hash_buckets",
}
SIZES = {name: size for size, names in _NAMES_OF_SIZE.items() for name in names.split()}
SPECIAL = {
    "gpt2": {"n_embd": 16, "n_positions": POSITIONS},
    "esm": {"vocab_size": 40},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1], "architectures": ["FunnelModel"]},
    "mobilebert": {"pad_token_id": 0},
    "neomme": {"layer_types": ["full_attention"], "head_dim": 16, "per_layer_config": {}},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 6},
}
REFUSED = {"mra": "needs a kernel from the hub", "perceiver": "does not take text", "xmod": "set_default_language"}
ENCODER_DECODERS = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys()
# The text models of these are decoders, with a vision model around them.
NO_ENCODERS = {"emu3", "llama4", "mllama", *ENCODER_DECODERS}
ENCODERS = {
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_MULTIPLE_CHOICE_MAPPING_NAMES,
} - NO_ENCODERS
QUICK = {"xlnet", "squeezebert", "longformer", "mra"}


def shrunk(settings):
    small = {}
    for name, value in settings.items():
        if name in SIZES and value is not None:
            small[name] = SIZES[name]
        elif name == "pad_token_id" or (name.endswith("_token_id") and isinstance(value, int) and value >= 40):
            small[name] = 1
        elif name == "layer_types" and value:
            small[name] = value[:1]
        elif name.endswith("_config") and isinstance(value, dict):
            small[name] = value | shrunk(value)
    return small


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    rows = [(text if row % 20 else text + " tea" * 300, label) for row, (text, label) in enumerate(tiny.review_rows())]
    return tiny.write_bert(folder / "bert"), tiny.write_csv(folder / "reviews.csv", rows)


@pytest.fixture
def classifier(files, tmp_path):
    def build(kind, head=None, **data_options):
        folder = shutil.copytree(files[0], tmp_path / kind)
        settings = shrunk(transformers.AutoConfig.for_model(kind).to_dict()) | SPECIAL.get(kind, {})
        encoder = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
        if head:  # New biases, and a new embedding of the padding, are zeros that would hide a leak.
            for weight in encoder.parameters():
                torch.nn.init.normal_(weight, std=0.3)
        encoder.save_pretrained(folder)
        data = TextData(path=str(files[1]), **{"tokenizer": str(folder), **data_options})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            data.load(seed=0)
        return pretrained_classifier(data, name=str(folder), head=head, unpad=False), data

    return build


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in sorted(ENCODERS)]
)
def test_it_learns_from_the_longest_rows_or_is_refused(classifier, kind):
    if kind in REFUSED:
        with pytest.raises(ConfigError, match=REFUSED[kind]):
            classifier(kind)
        return
    model, data = classifier(kind)
    assert data.max_length >= POSITIONS - 2
    model.train()(*data.inputs(data.lengths.argsort()[[0, -1]]))[:, 0].sum().backward()
    gradients = [weight.grad for weight in model.encoder.parameters() if weight.grad is not None]
    assert 0 < torch.nn.utils.get_total_norm(gradients) < float("inf")


def test_a_length_past_the_models_limit_is_named_before_training(classifier, files):
    with pytest.raises(ConfigError, match=r"(?s)fails on a text of 1\d\d tokens.*data\.max_length"):
        classifier("bert", tokenizer=str(files[0] / "tokenizer.json"))


@pytest.mark.parametrize("head", ["mean", "native"])
@pytest.mark.parametrize("kind", ["convbert", "mobilebert", "xlnet", "gpt2", "fnet"])
def test_a_padded_row_gets_the_answer_that_transformers_gives_it_alone_or_none(classifier, kind, head):
    model, data = classifier(kind, head=head)
    rows = data.lengths.argsort()[[0, 100, -1]]
    with torch.no_grad():
        together = as_served(model.eval(), (1, 0))(*data.inputs(rows))
        # A trip through the weights leaves behind all that the package has added to the modules.
        stock = transformers.AutoModel.from_config(model.encoder.config).eval()
        stock.load_state_dict(model.encoder.state_dict(), strict=False)
        for row, padded in zip(rows[:, None], together, strict=True):
            ids = data.inputs(row)[0]
            torch.testing.assert_close(model.encoder(ids).last_hidden_state, stock(ids).last_hidden_state)
            alone = (model(*data.inputs(row)) if head == "mean" else model.network(ids).logits)[0]
            if kind == "fnet" and row != rows[-1]:
                assert data.is_scored_unpadded and padded.isnan().all()
            else:
                torch.testing.assert_close(padded, alone, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("renamed", "is_refused"), [("", True), ("encoder.layer.1.", True), ("embeddings.word", True), ("pooler", False)]
)
def test_a_checkpoint_whose_weights_do_not_load_is_refused(files, tmp_path, renamed, is_refused):
    file = shutil.copytree(files[0], tmp_path / "start") / "model.safetensors"
    weights = {"module." * name.startswith(renamed) + name: each.clone() for name, each in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})
    data = TextData(path=str(files[1]), tokenizer=str(file.parent))
    data.load(seed=0)
    with pytest.raises(ConfigError, match=r"lacks .* weights") if is_refused else nullcontext():
        assert pretrained_classifier(data, name=str(file.parent)).head.out_features == 2


def test_a_tokenizer_that_runs_only_in_python_is_named(tmp_path):
    (tmp_path / "vocab.txt").write_text("xin 1\nchào 1\n", encoding="utf-8")
    (tmp_path / "bpe.codes").write_text("x i 1\n")
    transformers.PhobertTokenizer(f"{tmp_path}/vocab.txt", f"{tmp_path}/bpe.codes").save_pretrained(tmp_path / "saved")
    with pytest.raises(ConfigError, match="PhobertTokenizer, runs only in Python"):
        find_tokenizer([str(tmp_path / "saved")])
