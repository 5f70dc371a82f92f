"""docs/recipes.md. The server's test is in tests/projects, whose environment has LitServe."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn.functional import cross_entropy

from tests.examples.pages import code_blocks, run_lines
from tests.forks import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_gpt2(folder):
    """Like the real one, it has no pad token."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    GPT2Tokenizer(vocab={token: at for at, token in enumerate(tokens)}, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": len(tokens), "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 256}
    GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)


@pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")
def test_lora_learns_the_texts_and_their_end_and_the_merged_model_equals_the_adapter(capfd):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    _, _, block, _ = code_blocks("docs/recipes.md")
    write_gpt2(name := block.split()[2])
    Path("texts.txt").write_text("fresh tea\n\nvery tasty coffee\n" * 80)
    run_lines(block, capfd)

    ids = torch.tensor([[*AutoTokenizer.from_pretrained("tuned/merged")("fresh tea")["input_ids"], 0]])
    base = AutoModelForCausalLM.from_pretrained(name)
    before, merged = base(ids).logits, AutoModelForCausalLM.from_pretrained("tuned/merged")(ids).logits
    torch.testing.assert_close(merged, PeftModel.from_pretrained(base, "tuned/adapter")(ids).logits, atol=1e-4, rtol=0)
    assert not Path("tuned/merged/adapter_config.json").exists()
    old, new = (cross_entropy(each[0, :-1], ids[0, 1:], reduction="none") for each in (before, merged))
    assert new.mean() < 0.8 * old.mean() and new[-1] < 0.8 * old[-1]

    with pytest.raises(AssertionError, match="tuned exists"):
        run_lines(block, capfd)


def test_the_workflow_fails_until_the_script_is_mended():
    line = code_blocks("docs/recipes.md")[-1].strip()
    assert {"run": line} in yaml.safe_load((ROOT / "examples/check_training.yml").read_text())["jobs"]["check"]["steps"]
    program, *arguments = shlex.split(line)
    assert program == "lightning-finetune-check"

    def check(script):
        Path("train.py").write_text(script)
        status = subprocess.run([sys.executable, "-m", "lightning_finetune.commands.check", *arguments]).returncode
        return status, {each["check"] for each in json.loads(Path("findings.json").read_text())["findings"]}

    faulty = (ROOT / "examples/plain_training.py").read_text()
    assert check(faulty) == (1, {"softmax-twice", "never-zeroed"})
    assert check(faulty.replace(", nn.Softmax(-1)", "").replace(".step()", ".step(); model.zero_grad()")) == (0, set())
    assert check("") == (2, set())
