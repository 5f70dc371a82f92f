import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from lightning_finetune import ConfigError
from lightning_finetune.data.text.encoder import write_tokenizer_files
from lightning_finetune.model_folder import read_model_config, write_model_config

TRANSLATOR = {"translatorFactory": "TextClassificationTranslatorFactory"}


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "[PAD]": 1, "good": 2, "tea": 3}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def test_labels_come_back_in_order_with_the_other_settings(tmp_path):
    labels = ["très bien", *map(str, range(11, 0, -1))]
    write_model_config(tmp_path, task="ranking", labels=labels, columns=["user"])
    config = json.loads((tmp_path / "config.json").read_text(encoding="utf-8"))
    (tmp_path / "config.json").write_text(json.dumps(config, sort_keys=True))
    config = read_model_config(tmp_path)
    assert (config["labels"], config["task"], config["columns"]) == (labels, "ranking", ["user"])
    assert config["label2id"]["11"] == 1


def test_the_saved_tokenizer_truncates_and_pads_and_the_given_one_is_unchanged(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.enable_padding(length=9)
    before = tokenizer.to_str()
    (tmp_path / "model.pt").touch()
    write_tokenizer_files(tmp_path, tokenizer, translator=TRANSLATOR, max_length=3, pad_token_id=1)
    saved = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert [row.ids for row in saved.encode_batch(["tea", "good good tea tea"])] == [[3, 1, 1], [2, 2, 3]]
    assert saved.encode("tea").ids == [3]
    assert tokenizer.to_str() == before
    assert "\nmaxLength=3\n" in (tmp_path / "serving.properties").read_text()


@pytest.mark.parametrize(("file", "engine"), [("model.pt", "PyTorch"), ("model.onnx", "OnnxRuntime")])
def test_serving_properties_has_the_engine_of_the_file_that_is_there(tmp_path, file, engine):
    (tmp_path / file).touch()
    write_tokenizer_files(tmp_path, word_tokenizer(), translator=TRANSLATOR, max_length=3, pad_token_id=1)
    assert (tmp_path / "serving.properties").read_text().startswith(f"engine={engine}\noption.modelName=model\n")


@pytest.mark.parametrize(
    ("inputs", "name_in_format_1"),
    [("text", "text-classification"), ("table", "tabular-classification"), (None, "classification")],
)
def test_a_new_folder_has_the_newest_format_and_reads_as_one_of_format_1(tmp_path, inputs, name_in_format_1):
    write_model_config(tmp_path, task="classification", inputs=inputs, labels=["a", "b"])
    written, read = json.loads((tmp_path / "config.json").read_text()), read_model_config(tmp_path)
    assert (written["format_version"], written["task"], written.pop("inputs")) == (3, "classification", inputs)
    (tmp_path / "config.json").write_text(json.dumps(written | {"format_version": 1, "task": name_in_format_1}))
    assert read_model_config(tmp_path) == read | {"format_version": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"format_version": 1, "ta', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[]", "no format_version"),
        (b'{"model_type": "bert"}', "no format_version"),
        (b'{"format_version": 4}', "format 4.*\nUpgrade"),
        (b'{"format_version": 1, "id2label": {"0": "a"}}', "no task"),
        (b'{"format_version": 1, "task": "t", "id2label": {"0": "a", "2": "b"}}', "id2label"),
        (b'{"format_version": 1, "task": "t"}', "id2label"),
    ],
)
def test_a_config_that_cannot_be_used_is_named(text, message, tmp_path):
    (tmp_path / "config.json").write_bytes(text)
    with pytest.raises(ConfigError, match=message):
        read_model_config(tmp_path)


def test_a_wrong_path_leads_to_the_folder(tmp_path):
    for path, message in [(tmp_path / "model", "does not exist"), (tmp_path, "holds no config.json")]:
        with pytest.raises(ConfigError, match=message):
            read_model_config(path)
    write_model_config(tmp_path / "model", task="t", labels=["a", "b"])
    (tmp_path / "model" / "model.pt").touch()
    for path in (tmp_path, tmp_path / "model" / "model.pt"):
        with pytest.raises(ConfigError) as raised:
            read_model_config(path)
        assert str(raised.value).endswith(f"Use '{tmp_path / 'model'}'.")


def test_a_folder_that_would_mislead_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="once"):
        write_model_config(tmp_path, task="t", labels=["a", "a"])
    with pytest.raises(ValueError, match="format_version"):
        write_model_config(tmp_path, task="t", labels=["a"], format_version=7)
    with pytest.raises(ValueError, match="pad_token_id=9"):
        write_tokenizer_files(tmp_path, word_tokenizer(), translator=TRANSLATOR, max_length=3, pad_token_id=9)
    assert not list(tmp_path.iterdir())


def test_needs_no_torch():
    code = "import sys, lightning_finetune.model_folder; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
