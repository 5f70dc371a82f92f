"""The code in a model card. It needs only transformers, and defines `model` and `answer`."""

from string import Template

from lightning_finetune.tasks import MultiLabel, Regression, Task

FOLDER = '"THIS_FOLDER"'

_FOR_ROWS = Template("""\
from transformers import pipeline

model = pipeline("text-classification", $folder, device="cpu")


def answer(row):
    scores = model([row], truncation=True, top_k=None)[0]
    return $answer


print(answer($row))""")

# The same steps as in data/encoders/words.py.
_FOR_WORDS = Template('''\
from bisect import bisect_left
from itertools import accumulate

from tokenizers import Regex, pre_tokenizers
from transformers import pipeline

model = pipeline("token-classification", $folder, device="cpu")
cutter = pre_tokenizers.Split(Regex(model.model.config.word_pattern), "removed", invert=True)


def tags_of(words):
    """A word gets the tag of its first token. A long text goes through the model in overlapping windows."""
    text, starts = " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]
    tokens = model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    cuts = [0, *(end for _, end in tokens["offset_mapping"][:-1]), len(text)]
    count, room = len(cuts) - 1, model.tokenizer.model_max_length - model.tokenizer.num_special_tokens_to_add()
    margin, tags = (room // 4 if count > room else 0), {}
    for own in range(0, count, room - 2 * margin):
        places = own - margin, own, own + room - 2 * margin, own + room - margin
        start, own_start, own_end, end = (cuts[min(max(place, 0), count)] for place in places)
        for token in model(text[start:end], ignore_labels=[]):
            at = bisect_left(starts, start + token["end"]) - 1
            if at >= 0 and own_start <= starts[at] < own_end and start + token["start"] < starts[at + 1] - 1:
                tags.setdefault(at, token["entity"])
    return [tags.get(at, "O") for at in range(len(words))]


def answer(text):
    words, spans, inside = cutter.pre_tokenize_str(text), [], None
    for (_, (start, end)), tag in zip(words, tags_of([word for word, _ in words])):
        if tag == inside:
            spans[-1].update(end=end, text=text[spans[-1]["start"] : end])
        elif tag != "O":
            spans.append({"label": tag[2:], "start": start, "end": end, "text": text[start:end]})
        inside = "I" + tag[1:]
    return spans


print(answer("A text."))''')


def card_code(task: Task, *, is_pair: bool) -> str:
    if task.tags_words:
        return _FOR_WORDS.substitute(folder=FOLDER)
    answer = 'scores[0]["score"]' if isinstance(task, Regression) else 'scores[0]["label"]'
    if isinstance(task, MultiLabel):
        answer = '[each["label"] for each in scores if each["score"] >= model.model.config.thresholds[each["label"]]]'
    row = '{"text": "The first text.", "text_pair": "The second."}' if is_pair else '"A text."'
    return _FOR_ROWS.substitute(folder=FOLDER, answer=answer, row=row)
