"""Files of pairs, label lists, numbers and tags, in the layouts that people have them in."""

import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from lightning_finetune import ConfigError, DataError, FineTuneWarning
from lightning_finetune.data import read_labelled_text
from lightning_finetune.data.text import TextData
from tests import tiny
from tests.tasks import files

TEXTS = [text for text, _ in tiny.review_rows(120)]
_rng = random.Random(0)
LISTS = [sorted(_rng.sample(["price", "size", "smell"], _rng.randint(0, 2))) for _ in TEXTS]
NUMBERS = [round(_rng.uniform(-900, 9000), 2) for _ in TEXTS]
SENTENCES = [
    [("Ann", "B-person"), ("Lee", "I-person"), ('"', "O"), (f"n{at}", "O"), ("#", "O"), ("Rome", "B-place"), (".", "O")]
    for at in range(40)
]
WORDS, TAGS = ([[pair[side] for pair in each] for each in SENTENCES] for side in (0, 1))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(path, **options):
    data = TextData(path=str(path), **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data.load(seed=0)
    data.said = "\n".join(str(each.message) for each in caught)
    return data


def labelled(labels, name="label"):
    return tiny.write_csv("rows.csv", zip(TEXTS, labels, strict=True), header=("text", name))


def written(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


def label_lists(data):
    assert data.learning_task.name == "multi_label"
    return [data.learning_task.names_in(target) for target in data.row_targets]


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        repr,
        lambda names: repr(tuple(names)),
        lambda names: repr(set(names)),
        lambda names: repr(names).replace(",", ""),
        lambda names: "{" + ",".join(names) + "}",
        lambda names: f"[{', '.join(names)}]",
        *(mark.join for mark in ("|", ";", ",", ", ", "\n", "\t", "\N{IDEOGRAPHIC COMMA}")),
        lambda names: "".join(f"<{name}>" for name in names),
    ],
)
def test_lists_in_a_cell(spell):
    assert label_lists(load(labelled(map(spell, LISTS)))) == LISTS


@pytest.mark.parametrize("mark", [" ", "/", " + ", " & ", "::", "#"])
def test_a_separator_that_is_also_common_in_names_needs_the_task_named(mark):
    path = labelled(map(mark.join, LISTS))
    with pytest.raises(DataError, match=r"data\.task=multi_label"):
        load(path)
    assert label_lists(load(path, task="multi_label")) == LISTS


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (lambda at: [at / 200, 1 - at / 200], "has 2 numbers in each row"),
        (lambda at: [1 + at % 5, 1 + at % 3, 4], "has 3 numbers in each row"),
        (lambda at: [[0, 1 + at % 3, "person"]], "holds lists of records"),
    ],
)
def test_lists_that_are_not_of_labels_are_refused(label, message):
    with pytest.raises(DataError, match=message):
        load(labelled(json.dumps(label(at)) for at in range(120)))


def test_a_list_beside_a_column_of_classes_is_not_taken_in_silence():
    rows = [(text, json.dumps(names), at % 2) for at, (text, names) in enumerate(zip(TEXTS, LISTS, strict=True))]
    with pytest.raises(DataError, match=r"(?s)annotator_labels.*gold_label"):
        load(tiny.write_csv("rows.csv", rows, header=("text", "annotator_labels", "gold_label")))


@pytest.mark.parametrize("marks", [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("", "x")])
def test_a_column_for_each_label(marks):
    names = ["price", "size", "smell"]
    rows = [(at, TEXTS[at], *(marks[name in each] for name in names)) for at, each in enumerate(LISTS)]
    path = tiny.write_csv("rows.csv", rows, header=("id", "comment_text", *names))
    assert label_lists(load(path)) == LISTS
    two = [[name for name in each if name != "size"] for each in LISTS]
    assert label_lists(load(path, label_column=["price", "smell"])) == two


def test_fasttext_lines():
    rows = [(text, names) for text, names in zip(TEXTS, LISTS, strict=True) if names]
    data = load(written("rows.txt", ("".join(f"__label__{name} " for name in names) + text for text, names in rows)))
    assert list(zip(data.texts, label_lists(data), strict=True)) == rows


def test_one_spelling_holds_for_all_files_of_a_run():
    shouted = [(f"{text} too", "|".join(names).upper()) for text, names in zip(TEXTS, LISTS, strict=True)]
    data = load(labelled(map(json.dumps, LISTS)), test_path=tiny.write_csv("test.csv", shouted))
    assert label_lists(data) == LISTS + LISTS and "'PRICE' as 'price'" in data.said


@pytest.mark.parametrize(
    "spell",
    [
        str,
        "{:,.2f}".format,
        "${:,.2f}".format,
        "{:.6e}".format,
        lambda number: f"{number:,.2f} €".translate(str.maketrans(",.-", ".,\N{MINUS SIGN}")),
        lambda number: f"{number:,.2f}".replace(",", "\N{NO-BREAK SPACE}").replace(".", ","),
    ],
)
def test_numbers_as_people_write_them(spell):
    data = load(labelled(map(spell, NUMBERS), "price"))
    assert data.learning_task.name == "regression" and data.row_targets.tolist() == NUMBERS


def test_a_number_that_can_be_read_in_two_ways_is_refused():
    with pytest.raises(DataError, match=r"'1,100', which can be 1100 or 1\.1"):
        load(labelled(f"{1100 + at:,}" for at in range(120)), task="regression")


def test_a_word_among_numbers_costs_its_row():
    data = load(labelled(["unknown", "", *NUMBERS[2:]]), task="regression")
    assert [row.line for row in data.sources["train"].dropped] == [2, 3] and data.row_targets.tolist() == NUMBERS[2:]


def conll(line, between=("",), above=()):
    return [*above, *(text for each in SENTENCES for text in (*map(line, range(1, 8), each), *between))]


def bioes(tag):
    return {"I-person": "E-person", "B-place": "S-place"}.get(tag, tag)


TAGGED_FILES = {
    "tabs.conll": conll(lambda _, pair: "\t".join(pair)),
    "spaces.txt": conll(lambda _, pair: " ".join(pair), between=("", "")),
    "lone_tab.tsv": conll(lambda _, pair: "\t".join(pair), between=("\t",)),
    "header.tsv": conll(lambda _, pair: "\t".join(pair), above=["token\ttag"]),
    "eng.train": conll(lambda _, pair: f"{pair[0]} NN B-NP {pair[1]}", above=["-DOCSTART- -X- -X- O", ""]),
    "numbered.iob2": conll(lambda at, pair: f"{at}\t{pair[0]}\t{pair[1]}", between=("", "# sent_id = 7")),
    "bioes.txt": conll(lambda _, pair: f"{pair[0]} {bioes(pair[1])}"),
    "iob1.txt": conll(lambda _, pair: f"{pair[0]} {pair[1].replace('B-', 'I-')}"),
    "lists.jsonl": [json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in zip(WORDS, TAGS, strict=True)],
    "spaced.jsonl": [
        json.dumps({"text": " ".join(words), "labels": " ".join(tags)}) for words, tags in zip(WORDS, TAGS, strict=True)
    ],
}


def assert_tagged(data):
    assert data.learning_task.name == "tagging" and not data.sources["train"].dropped
    assert [data.describe(row).split(" ") for row in range(len(data.texts))] == WORDS
    assert [[data.labels[tag] for tag in target] for target in data.row_targets] == TAGS


@pytest.mark.parametrize("name", TAGGED_FILES)
def test_tagged_words(name):
    assert_tagged(load(written(name, TAGGED_FILES[name])))


def test_tagged_words_as_pandas_and_kaggle_have_them():
    assert_tagged(load(tiny.write_csv("lists.csv", zip(WORDS, TAGS, strict=True), header=("words", "tags"))))
    rows = [(f"Sentence: {n}" * (at == 0), *pair) for n, each in enumerate(SENTENCES) for at, pair in enumerate(each)]
    assert_tagged(load(tiny.write_csv("ner.csv", rows, header=("Sentence #", "Word", "Tag"))))


def test_numbered_tags_need_their_names():
    names = ["O", "B-person", "I-person", "B-place"]
    records = [{"tokens": words, "ner_tags": list(map(names.index, TAGS[0]))} for words in WORDS]
    path = written("rows.jsonl", map(json.dumps, records))
    with pytest.raises(DataError, match=r"data\.tag_names"):
        load(path)
    assert_tagged(load(path, tag_names=names))
    named = written("named.jsonl", (json.dumps(record | {"ner_tags": TAGS[0]}) for record in records))
    assert_tagged(load(named, tag_names=names))


def test_a_sentence_with_no_words_or_with_lines_for_a_word_is_dropped():
    words = [[""] * 7, [*WORDS[1][:6], "a,O\nb"], *WORDS[2:]]
    data = load(tiny.write_csv("lists.csv", zip(words, TAGS, strict=True), header=("words", "tags")))
    assert [row.line for row in data.sources["train"].dropped] == [2, 3] and len(data.texts) == 38


def test_a_sentence_with_a_tag_too_few_is_dropped_whole():
    lines = TAGGED_FILES["tabs.conll"].copy()
    lines[9] = "Lee"
    data = load(written("rows.conll", lines))
    assert data.sources["train"].dropped == [(9, "its line 10 has 1 field, not 2")] and len(data.texts) == 39


@pytest.mark.parametrize(
    "header", [("sentence1", "sentence2"), ("Premise", "Hypothesis"), ("text_a", "text_b"), ("question1", "question2")]
)
def test_usual_pairs_need_no_setting(header, bert):
    rows = [(text, other, at % 2) for at, (text, other) in enumerate(zip(TEXTS, reversed(TEXTS), strict=True))]
    data = load(tiny.write_csv("rows.csv", rows, header=(*header, "label")), tokenizer=str(bert))
    expected = AutoTokenizer.from_pretrained(bert)(TEXTS[:9], TEXTS[::-1][:9], padding=True)
    names = "input_ids", "attention_mask", "token_type_ids"
    assert [each.tolist() for each in data.inputs(np.arange(9))] == [expected[name] for name in names]


def test_a_pair_with_no_label_is_refused():
    with pytest.raises(DataError, match="label"):
        load(tiny.write_csv("rows.csv", zip(TEXTS, reversed(TEXTS), strict=True), header=("sentence1", "sentence2")))


def test_all_but_the_last_of_several_columns_are_joined_and_one_left_out_is_named():
    rows = [(f"title of box {at}", text, f"a reply to order {at}", at % 2) for at, text in enumerate(TEXTS)]
    path = tiny.write_csv("rows.csv", rows, header=("title", "text", "summary", "label"))
    data = load(path, text_column=["title", "text", "summary"])
    assert data.describe(0) == f"title of box 0 {TEXTS[0]} | a reply to order 0" and "left out" not in data.said
    data = load(path)
    assert "'title', 'summary', which is left out" in data.said
    assert data.summary()["text_columns_left_out"] == ["title", "summary"]


def test_equal_texts_with_different_labels_are_named():
    data = load(tiny.write_csv("rows.csv", [*tiny.review_rows(120), (TEXTS[0].upper(), "good")]))
    assert data.summary()["rows_conflicting"] == 2 and "has a different label" in data.said


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("rating", [1 + at % 5 for at in range(120)]),
        ("rating", [0.5 + at % 10 / 2 for at in range(120)]),
        ("label", [at % 30 for at in range(120)]),
        ("label", [["Sports|Tennis", "Sports|Golf", "News|World"][at % 3] for at in range(120)]),
        ("label", [["Yes, mostly", "No, never", "Yes"][at % 3] for at in range(120)]),
        ("label", [["very good", "good", "very bad", "bad"][at % 4] for at in range(120)]),
        ("label", [["C#", "F#", "Q&A", "C", "Home & Garden", "DESC:def", "DESC:why"][at % 7] for at in range(120)]),
        ("label", [["A-list", "B-list", "O"][at % 3] for at in range(120)]),
    ],
)
def test_what_only_looks_like_another_task_stays_classes(name, labels):
    data = load(labelled(labels, name))
    assert data.learning_task.name == "classification" and len(data.labels) == len(set(labels))


@pytest.mark.parametrize(
    ("name", "labels", "tasks"),
    [
        ("score", [40 + at % 43 for at in range(120)], ["classification", "regression"]),
        ("label", ["a;b", "b;a", *["a", "b"] * 59], ["classification", "multi_label"]),
        ("label", [["1", "2", "1,2", "2,3", "3"][at % 5] for at in range(120)], ["multi_label", "regression"]),
    ],
)
def test_a_file_that_could_be_either_stops_the_run_and_lists_the_choices(name, labels, tasks):
    with pytest.raises(DataError, match="(?s)" + ".*".join(f"data.task={task}" for task in tasks)):
        load(labelled(labels, name))
    assert [load(labelled(labels, name), task=task).learning_task.name for task in tasks] == tasks


def test_an_unknown_task_lists_the_known_ones():
    with pytest.raises(ConfigError, match=r"classification, .*multi_label, .*regression, tagging"):
        TextData(task="ner")


@pytest.mark.parametrize(
    ("write", "warning"),
    [
        (
            lambda path: tiny.write_csv(
                path, zip(TEXTS, TEXTS[::-1], [0, 1] * 60, strict=True), ("text", "hypothesis", "label")
            ),
            "also has text in 'hypothesis'",
        ),
        (files.write_label_lists, "data.task=multi_label"),
        (files.write_prices, "data.task=regression"),
        (lambda path: written(path, (f"Ann{at}\tB-person\nsang{at}\tO\n" for at in range(60))), "data.task=tagging"),
    ],
)
def test_read_labelled_text_warns_of_what_is_not_one_text_and_one_class(write, warning):
    with pytest.warns(FineTuneWarning) as caught:
        read_labelled_text(write("rows.txt"))
    assert any(warning in str(each.message) for each in caught)


def test_a_usual_name_among_many_flags_leaves_doubt():
    rows = [(text, at % 2, at // 2 % 2, at // 4 % 2) for at, text in enumerate(TEXTS)]
    with pytest.raises(DataError, match=r"(?s)'feedback'.*'bug'.*data.task=multi_label"):
        load(tiny.write_csv("rows.csv", rows, header=("text", "bug", "feedback", "question")))
    assert load(tiny.write_csv("rows.csv", rows, header=("text", "bot", "label", "long"))).labels == ["0", "1"]


def test_a_held_out_file_needs_all_flags():
    rows = [(text, at % 2, at // 2 % 2, at // 4 % 2) for at, text in enumerate(TEXTS)]
    training = tiny.write_csv("rows.csv", rows[:80], header=("text", "price", "size", "smell"))
    test = tiny.write_csv("test.csv", [row[:3] for row in rows[80:]], header=("text", "price", "size"))
    with pytest.raises(DataError, match="lacks the label columns 'smell'"):
        load(training, test_path=str(test))


def test_lists_with_a_fixed_first_label_leave_doubt():
    cells = ["toxic", "toxic,obscene", "toxic,insult", "toxic,obscene,insult"]
    with pytest.raises(DataError, match=r"data\.task=multi_label"):
        load(labelled(30 * cells))


def test_each_file_has_its_own_separator():
    training = tiny.write_csv("rows.csv", zip(TEXTS[:80], map("|".join, LISTS), strict=False), header=("text", "tags"))
    test = tiny.write_csv("test.csv", zip(TEXTS[80:], map(",".join, LISTS), strict=False), header=("text", "tags"))
    assert load(training, test_path=str(test)).labels == ["price", "size", "smell"]


def test_fasttext_labels_before_a_tab():
    cells = 40 * ["__label__a", "__label__a __label__b", "__label__c"]
    assert load(written("rows.txt", map("\t".join, zip(cells, TEXTS, strict=True)))).labels == ["a", "b", "c"]


@pytest.mark.parametrize("tags", [["NOUN", "VERB", "ADJ"], ["b-per", "i-per", "o"]])
def test_a_word_per_line_needs_no_full_stops(tags):
    lines = [f"w{at}x{place}\t{tag}" if tag else "" for at in range(40) for place, tag in enumerate([*tags, None])]
    assert load(written("rows.txt", lines)).learning_task.name == "tagging"


def test_a_tag_for_each_word_of_a_plain_text():
    records = [{"text": text, "labels": [["O", "PER"][len(word) % 2] for word in text.split()]} for text in TEXTS]
    assert load(written("rows.jsonl", map(json.dumps, records))).learning_task.name == "tagging"


def test_two_counts_of_votes_are_no_tags_for_names_of_two_words():
    records = [
        {"name": f"Reviewer {at}", "helpful": [at % 3, 4], "reviewText": text, "overall": 1 + at % 5}
        for at, text in enumerate(TEXTS)
    ]
    assert load(written("rows.jsonl", map(json.dumps, records))).labels == list("12345")


def test_a_query_of_one_recurring_word_is_half_of_a_pair(bert):
    rows = [(["tea", "jam", "salt"][at % 3], text, at % 2) for at, text in enumerate(TEXTS)]
    data = load(tiny.write_csv("rows.csv", rows, header=("query", "document", "label")), tokenizer=str(bert))
    assert data.row_encoder.column_names == ["query", "document"]


def test_a_point_that_may_separate_thousands_is_refused():
    prices = [f"{101 + 70 * at:,}".replace(",", ".") for at in range(len(TEXTS))]
    with pytest.raises(DataError, match=r"can be 1\.011 or 1011"):
        load(labelled(prices, "price"), task="regression")
