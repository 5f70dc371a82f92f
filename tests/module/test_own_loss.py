"""FineTuneModule on Hugging Face models, against a hand-written loop that weighs batches as transformers' Trainer."""

from functools import partial

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy

from lightning_finetune import ConfigError, DataError, FineTuneModule, FineTuneWarning, GradientCollector, GradientError
from tests.training import MOMENTUM, Own, assert_same, fit, make_trainer, no_warning, serve

WORDS = 23
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXT = SMALL | {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "encoder_ffn_dim": 8}
SETTINGS = {
    "bert": TEXT,
    "gpt2": TEXT,
    "llama": TEXT,
    "bart": TEXT | DECODER,
    "t5": TEXT | {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "vit": SMALL | {"image_size": 8, "patch_size": 4},
}


def padded(low, high, padding, lengths):
    values = torch.randint(low, high, (len(lengths), max(lengths)))
    return values.masked_fill(torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None], padding)


def text(lengths, **targets):
    ids = padded(3, WORDS, 0, lengths)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), **targets}


def next_words(lengths):
    batch = text(lengths)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)}


def tags(lengths, count=2):
    return text(lengths, labels=padded(0, count, -100, lengths))


def translations(lengths):
    return text(lengths, labels=padded(3, WORDS, -100, lengths[::-1]))


def spans(lengths):
    return text(lengths, start_positions=torch.randint(2, (len(lengths),)), end_positions=torch.tensor(lengths) - 1)


def classes(lengths):
    return text(lengths, labels=torch.randint(2, (len(lengths),)))


def images(lengths):
    return {"pixel_values": torch.randn(len(lengths), 3, 8, 8), "labels": torch.randint(2, (len(lengths),))}


TASKS = {
    "gpt2": ("gpt2", "CausalLM", next_words),
    "llama": ("llama", "CausalLM", next_words),
    "masked": ("bert", "MaskedLM", partial(tags, count=WORDS)),
    "bart": ("bart", "Seq2SeqLM", translations),
    "t5": ("t5", "Seq2SeqLM", translations),
    "tags": ("bert", "TokenClassification", tags),
    "spans": ("bert", "QuestionAnswering", spans),
    "classes": ("bert", "SequenceClassification", classes),
    "images": ("vit", "ImageClassification", images),
}
FIRST_COUNTED_LABEL = {"gpt2": 1, "llama": 1, "images": 0}


def prepare(task):
    """The model, and batches with unequal numbers of labels."""
    family, head, make_batch = TASKS[task]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SETTINGS[family])
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    return model, [make_batch(lengths) for lengths in ([7, 3], [3, 2, 2], [9, 8, 9], [4, 6], [5, 2])]


class SeededSteps(FineTuneModule):
    def training_step(self, batch, batch_idx):
        torch.manual_seed(batch_idx)  # for dropout
        return super().training_step(batch, batch_idx)


def on_its_own_loss(task, accumulate):
    """A model that can be told how many labels the whole step has is told. For another, the batches are averaged."""
    model, batches = prepare(task)
    optimizer = MOMENTUM(model.train().parameters())
    for start in range(0, len(batches), accumulate):
        step = batches[start : start + accumulate]
        optimizer.zero_grad()
        for index, batch in enumerate(step, start):
            torch.manual_seed(index)
            if task in FIRST_COUNTED_LABEL:
                count = sum((each["labels"][..., FIRST_COUNTED_LABEL[task] :] != -100).sum() for each in step)
                model(**batch, num_items_in_batch=count).loss.backward()
            else:
                (model(**batch).loss / len(step)).backward()
        optimizer.step()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("task", TASKS)
def test_a_model_trains_on_its_own_loss(task, accumulate):
    model, batches = prepare(task)
    with no_warning():
        module = SeededSteps(model, optimizer=MOMENTUM)
        trainer = fit(module, batches, accumulate_grad_batches=accumulate, max_epochs=1, validate=True)
    assert_same(model, on_its_own_loss(task, accumulate))
    with torch.no_grad():
        losses = [len(batch[next(iter(batch))]) * model.eval()(**batch).loss for batch in batches]
    assert trainer.callback_metrics["val/loss"] == pytest.approx(sum(losses).item() / 12)


@pytest.mark.parametrize("task", TASKS)
def test_it_trains_as_the_trainer_of_transformers(task, tmp_path):
    class Reference(transformers.Trainer):
        def get_train_dataloader(self):
            return serve(batches)

        def compute_loss(self, model, inputs, **options):
            torch.manual_seed(next(indices))
            return super().compute_loss(model, inputs, **options)

    model, batches = prepare(task)
    fit(SeededSteps(model, optimizer=MOMENTUM), batches, accumulate_grad_batches=3, max_epochs=1)
    reference, indices = prepare(task)[0], iter(range(len(batches)))
    arguments = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        gradient_accumulation_steps=3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    # Left to guess, it adds up the batches of a model that drops the count, and counts GPT-2's first tokens too.
    reference.accepts_loss_kwargs = task in FIRST_COUNTED_LABEL
    if task == "gpt2":
        reference.loss_type = "ForCausalLM"
    Reference(reference, arguments, optimizers=(MOMENTUM(reference.parameters()), None)).train()
    assert_same(model, reference)


def per_token(logits, labels):
    return cross_entropy(logits.mT, labels)


@pytest.mark.parametrize("task", ["bart", "t5"])
def test_a_decoder_gets_the_labels_under_a_loss_of_the_users(task):
    model, batches = prepare(task)
    with no_warning():
        trainer = fit(module := SeededSteps(model, per_token, optimizer=MOMENTUM), batches, max_epochs=1)
    assert_same(model, on_its_own_loss(task, 1))
    torch.testing.assert_close(trainer.predict(module, serve(batches))[0], model.eval()(**batches[0]).logits)


def test_a_causal_model_that_is_asked_to_copy_its_input_is_named():
    model, batches = prepare("gpt2")
    with no_warning():
        fit(FineTuneModule(model, lambda logits, labels: per_token(logits[:, :-1], labels[:, 1:])), batches)
    with pytest.raises(GradientError, match="GPT2LMHeadModel for the very token that each position was given"):
        fit(FineTuneModule(model, per_token), batches)


def test_a_decoder_that_is_fed_the_source_is_named():
    class Translating(Own):
        def training_step(self, batch):
            return per_token(self.net(batch["input_ids"]).logits, batch["labels"])

    model, batches = prepare("bart")
    with pytest.warns(FineTuneWarning, match="its decoder was fed the source"):
        fit(Translating(model.train()), batches, GradientCollector())


def test_metrics_get_the_logits_and_need_labels():
    metrics = {"accuracy": MulticlassAccuracy(2, average="micro")}
    model, batches = prepare("classes")
    (scores,) = make_trainer().test(FineTuneModule(model, metrics=metrics), serve(batches), verbose=False)
    right = torch.cat([model(**batch).logits.argmax(1) == batch["labels"] for batch in batches])
    assert scores["test/accuracy"] == pytest.approx(right.float().mean().item())
    model, batches = prepare("spans")
    with pytest.raises(DataError, match="metrics need a target"):
        make_trainer().test(FineTuneModule(model, metrics=metrics), serve(batches))


def test_a_batch_without_its_targets_is_refused():
    with pytest.raises(ConfigError, match=r"(?s)BertForQuestionAnswering returned none.*'start_positions'"):
        fit(FineTuneModule(prepare("spans")[0]), [text([3, 4])])
