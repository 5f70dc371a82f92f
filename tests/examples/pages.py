"""Runs the code blocks of the manual as they are printed, in the current folder."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import yaml

from tests import tiny
from tests.forks import ROOT

_COMMAND = re.compile(r"lightning-finetune(?:-(predict|evaluate))?")


def code_blocks(page):
    return re.findall(r"(?ms)^ *```[^\n]*\n(.*?)^ *```$", (ROOT / page).read_text(encoding="utf-8"))


def default_folder(model):
    """transformers takes a folder of the model's name before it asks the hub."""
    return Path(yaml.safe_load((ROOT / f"conf/model/{model}.yaml").read_text())["name"])


def write_default_encoder():
    return tiny.write_bert(default_folder("bert"), layers=1)


def run_lines(block, capfd):
    """Returns what they print. Our programs run in this process, which saves the seconds of their imports."""
    capfd.readouterr()
    for line in block.splitlines():
        words = shlex.split(line, comments=True)
        with mock.patch.object(sys, "argv", words[words[0] == "python" :]), mock.patch.dict(os.environ):
            try:
                if ours := _COMMAND.fullmatch(words[0]):
                    import_module(f"lightning_finetune.commands.{ours[1] or 'train'}").main()
                elif words[0] == "python":
                    runpy.run_path(str(ROOT / words[1]), run_name="__main__")
                else:
                    subprocess.run(line, shell=True, check=True)
            except SystemExit as ended:
                assert not ended.code, "".join(capfd.readouterr())
    return "".join(capfd.readouterr())
