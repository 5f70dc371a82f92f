"""What the head gets of a sentence-transformers checkpoint, against that library's own embeddings."""

import numpy as np
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

from lightning_finetune.data.text import TextData
from lightning_finetune.models.encoder import pretrained_classifier
from tests import tiny

TEXTS = ["tea", "This coffee was GREAT, and fresh.", *(text for text, _ in tiny.review_rows(6))]


def write_encoder(folder, kind):
    """One for each family of tokenizers, which differ in what a prompt's last sign does to the text's first token."""
    if kind == "wordpiece":
        return tiny.write_bert(folder)
    backend = tokenizers.ByteLevelBPETokenizer() if kind == "bytes" else tokenizers.SentencePieceBPETokenizer()
    corpus = [*TEXTS, "query: tea", "Query:tea"] * 3
    backend.train_from_iterator(corpus, vocab_size=330, special_tokens=["<pad>", "<s>", "</s>", "<unk>"])
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    marks = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **marks).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=330, **sizes)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "pieces"])
@pytest.mark.parametrize(
    ("modes", "prompt", "include_prompt", "lower_case"),
    [
        ("cls", None, True, True),
        ("mean", "query: ", True, False),
        (modules.Pooling.POOLING_MODES, "Query:", True, False),
        (modules.Pooling.POOLING_MODES, "my dog: ", False, False),
    ],
)
def test_the_head_gets_the_librarys_embeddings(kind, modes, prompt, include_prompt, lower_case, reviews, tmp_path):
    encoder = modules.Transformer(str(write_encoder(tmp_path / "encoder", kind)), do_lower_case=lower_case)
    parts = [encoder, modules.Pooling(16, modes, include_prompt), modules.Normalize()]
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    st.SentenceTransformer(modules=parts, device="cpu", **prompts).save("made", create_model_card=False)
    texts = TEXTS if include_prompt else TEXTS[1:]  # The library may count a text's only token as the prompt's.
    expected = st.SentenceTransformer("made", device="cpu").encode(texts)

    data = TextData(path=str(reviews), tokenizer="made")
    data.load(seed=0)
    inputs = map(torch.from_numpy, data.row_encoder.encode(texts).inputs(np.arange(len(texts))))
    with torch.no_grad():
        vectors = pretrained_classifier(data, name="made").eval().vectors(*inputs)
    np.testing.assert_allclose(torch.nn.functional.normalize(vectors), expected, atol=1e-5)
