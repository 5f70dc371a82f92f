"""A case for each route, which `make test-torch-versions` runs. The file's name keeps a plain `pytest` from it."""

import pytest

from lightning_finetune import export_model, load_torchscript
from lightning_finetune.export.search import FORMAT_OF_SUFFIX
from tests.export import models
from tests.export.models import assert_agrees, other_series, other_tokens, series, tokens

SERIES, TEXT = (series, other_series), (lambda: tokens(4), other_tokens)
CASES = {
    ".pt": {
        "script": (models.Branch, SERIES),
        "trace with scripted parts": (models.LoopInChild, SERIES),
        "trace": (models.Packed, TEXT),
        "trace with dynamic numbers": (models.SizesAsNumbers, SERIES),
        "script with traced parts": (models.BranchAroundPython, SERIES),
    },
    ".pt2": {
        "torch.export": (models.Plain, SERIES),
        "torch.export with rewrites": (models.Packed, TEXT),
        "torch.export from size 1": (models.SizesAsNumbers, SERIES),
    },
}
CASES[".onnx"] = CASES[".pt2"] | {
    "script": (models.Branch, SERIES),
    "trace": (models.Plain, SERIES),
}


@pytest.mark.parametrize(
    ("suffix", "name"),
    [(suffix, route.name) for suffix in FORMAT_OF_SUFFIX for route in FORMAT_OF_SUFFIX[suffix].routes],
)
def test_a_route_alone_writes_a_file_that_is_right_on_other_inputs(suffix, name, path, monkeypatch):
    build, (example, others) = CASES[suffix][name]
    model = source = build()
    if (suffix, name) == (".onnx", "script"):  # It takes archives only.
        export_model(model, path, example())
        source = load_torchscript(path)
    models.keep_only_route(monkeypatch, suffix, name)
    assert export_model(source, path.with_suffix(suffix), example()).route == name
    assert_agrees(path.with_suffix(suffix), model, others())


@pytest.mark.parametrize("suffix", FORMAT_OF_SUFFIX)
def test_bert_finds_a_route(suffix, path):
    model = models.tiny_bert()
    export_model(model, path.with_suffix(suffix), tokens(4))
    assert_agrees(path.with_suffix(suffix), model, other_tokens())
