"""The trainers of transformers, trl and sentence-transformers. Each function returns a model and its training."""

import datasets
import peft
import sentence_transformers as st
import tokenizers
import torch
import transformers
import trl
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses

from tests import tiny
from tests.projects.faults import detached, plant, under_no_grad

SETTINGS = {
    "output_dir": "trainer",
    "use_cpu": True,
    "bf16": False,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 8,
    "learning_rate": 1e-3,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
TEXTS, LABELS = map(list, zip(*tiny.review_rows(112), strict=True))
CLASSES = [sorted(set(LABELS)).index(label) for label in LABELS]
PROMPTS = [" ".join(text.split()[:2]) for text in TEXTS]
ENDINGS = [" " + " ".join(text.split()[2:]) for text in TEXTS]
WORDS = ["<pad>", "<end>", "<unknown>", *sorted({word for text in TEXTS for word in text.split()})]
SIZES = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **LAYERS))


def saved(model):
    """For the trainers that load a model by its folder."""
    model.save_pretrained("pretrained")
    tokenizer().save_pretrained("pretrained")
    return "pretrained"


def table(**columns):
    return datasets.Dataset.from_dict(columns)


def transformers_classifier(fault):
    """With accumulation and evaluation. The fault: the collator pads, and gives no mask."""
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, **LAYERS))
    rows = [
        {"input_ids": ids, "labels": label} for ids, label in zip(tokenizer()(TEXTS).input_ids, CLASSES, strict=True)
    ]
    settings = transformers.TrainingArguments(**SETTINGS, gradient_accumulation_steps=2, eval_strategy="epoch")

    def collate(batch):
        return tokenizer().pad(batch, return_tensors="pt", return_attention_mask=not fault)

    return model, transformers.Trainer(model, settings, collate, rows[:96], rows[96:]).train


def transformers_lora(fault):
    """With gradient checkpointing, in bf16. The fault: the collator shifts the labels, as the model does."""
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids} for ids in tokenizer()(TEXTS).input_ids]
    settings = transformers.TrainingArguments(**SETTINGS | {"bf16": True}, gradient_checkpointing=True)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)

    def shifting(rows):
        batch = collator(rows)
        return {name: value[:, 1:] if name == "labels" else value[:, :-1] for name, value in batch.items()}

    return model, transformers.Trainer(model, settings, shifting if fault else collator, rows).train


def transformers_translator(fault):
    """With Adafactor and label smoothing. The fault: the labels are padded with the padding token."""
    config = transformers.T5Config(**SIZES, d_model=16, d_kv=8, d_ff=32, num_layers=1, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    rows = [{"input_ids": ids, "labels": [*reversed(ids), 1]} for ids in tokenizer()(TEXTS).input_ids]
    settings = transformers.Seq2SeqTrainingArguments(**SETTINGS, optim="adafactor", label_smoothing_factor=0.1)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model, label_pad_token_id=0 if fault else -100)
    return model, transformers.Seq2SeqTrainer(model, settings, collator, rows).train


def trl_sft(fault):
    """On the completions alone. The fault: the attention of the only layer is detached."""
    model = llama()
    if fault:
        plant(detached, model.model.layers[0].self_attn)
    rows = table(prompt=PROMPTS, completion=ENDINGS)
    return model, trl.SFTTrainer(model, trl.SFTConfig(**SETTINGS), None, rows, processing_class=tokenizer()).train


def trl_dpo(fault):
    """Beside a reference model. The fault: the embedding runs under no_grad."""
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in 2 * [saved(llama())])
    if fault:
        plant(under_no_grad, model.model.embed_tokens)
    rows = table(prompt=PROMPTS, chosen=ENDINGS, rejected=ENDINGS[::-1])
    settings = trl.DPOConfig(**SETTINGS)
    return model, trl.DPOTrainer(model, reference, settings, train_dataset=rows, processing_class=tokenizer()).train


def trl_grpo(fault):
    """It generates between its steps. The fault: the optimizer holds another model's weights."""
    model = llama()
    optimizer = torch.optim.AdamW((llama() if fault else model).parameters(), lr=1e-3)
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.GRPOConfig(**SETTINGS, num_generations=4, max_completion_length=4),
        train_dataset=table(prompt=PROMPTS[:12]),
        processing_class=tokenizer(),
        optimizers=(optimizer, None),
    )
    return model, trainer.train


def _embedder(loss, part, fault):
    model = st.SentenceTransformer(saved(transformers.BertModel(transformers.BertConfig(**SIZES, **LAYERS))))
    if fault:
        plant(fault, model[0].auto_model.get_submodule(part))
    settings = st.SentenceTransformerTrainingArguments(**SETTINGS)
    rows = table(anchor=PROMPTS, positive=TEXTS)
    return model, st.SentenceTransformerTrainer(model, settings, rows, loss=loss(model)).train


def sentence_transformers_in_batch_negatives(fault):
    """The fault: the embeddings are detached."""
    return _embedder(losses.MultipleNegativesRankingLoss, "embeddings", fault and detached)


def sentence_transformers_cached_gradients(fault):
    """It embeds under no_grad, and again inside the backward pass. The fault: the attention runs under no_grad."""

    def loss(model):
        return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)

    return _embedder(loss, "encoder.layer.0.attention.self", fault and under_no_grad)


def sentence_transformers_cross_encoder(fault):
    """The fault: a sigmoid before the loss, which has its own."""
    config = transformers.BertConfig(**SIZES, **LAYERS, num_labels=1)
    model = st.CrossEncoder(saved(transformers.BertForSequenceClassification(config)))
    loss = BinaryCrossEntropyLoss(model, torch.nn.Sigmoid() if fault else torch.nn.Identity())
    rows = table(query=PROMPTS, answer=ENDINGS, label=list(map(float, CLASSES)))
    return model, st.CrossEncoderTrainer(model, st.CrossEncoderTrainingArguments(**SETTINGS), rows, loss=loss).train
