"""Exports real architectures, with export_model and with torch's own tools, and judges each file on fresh inputs.

python benchmarks/export_zoo.py [NAME ...] [--part 1/8] [--tools pt onnx pt2 trace torch.onnx] [--again VERDICT ...]

It needs timm and torchvision, which `make zoo` installs. Each verdict is kept in --results, so a run goes on where the
last one stopped. It ends with the table of all verdicts there, and fails if one of ours is bad.
"""

import argparse
import copy
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from export_zoo_models import ZOO
from torch import nn

from lightning_finetune import ExportError, FineTuneWarning, export_model
from lightning_finetune.export.model.calls import output_tensors
from lightning_finetune.export.routes.runtime import load_forward
from lightning_finetune.extras import import_onnxruntime
from lightning_finetune.torchscript import access

OURS = {"pt": ".pt", "onnx": ".onnx", "pt2": ".pt2"}
PLAIN = {"trace": ".pt", "torch.onnx": ".onnx"}
RIGHT, ONE_SIZE, REFUSED, FAILS, WRONG, CRASHED = VERDICTS = (
    "right",
    "one size",
    "refused",
    "fails later",
    "wrong",
    "crashed",
)
TOLERANCE = 1e-3
SECONDS_PER_EXPORT = 600


def trained_looking(model, example):
    """Fresh weights are small or zero, which would hide a fault. Norm layers get the statistics of an input."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1 and weight.is_floating_point():
                weight.normal_(0, (1.5 / weight[0].numel()) ** 0.5)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.1)
        model.eval()
        for part in model.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm):
                part.train().momentum = 1.0
        model(**example)
        for part in model.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm):
                part.running_var.add_(0.1)
    return model.eval()


def flat(inputs):
    return tuple(output_tensors(inputs).values())


def answers(model, all_inputs):
    """The inputs that an untouched model takes, each with its outputs."""
    found = []
    for inputs in all_inputs:
        try:
            with torch.no_grad():
                found.append((inputs, flat(copy.deepcopy(model)(**inputs))))
        except (RuntimeError, ValueError, AssertionError):
            if len(found) < 2:
                raise
    return found


class Flat(nn.Module):
    """What a careful user wraps around a model for torch's tools."""

    def __init__(self, model, example):
        super().__init__()
        self.model, self.is_list = model, {name: isinstance(value, list) for name, value in example.items()}

    def forward(self, *tensors):
        pairs = zip(self.is_list.items(), tensors, strict=True)
        return flat(self.model(**{name: [tensor] if is_list else tensor for (name, is_list), tensor in pairs}))


def export_plainly(tool, model, path, cases):
    example = cases[0][0]
    model, inputs = Flat(model, example).eval(), flat(example)
    if tool == "trace":
        with torch.no_grad():
            access.save(access.trace(model, inputs, check_trace=False), path)
        return
    # torch.export takes a size of 1 for a constant, so the example gets two rows. Each axis that will vary is declared.
    inputs = tuple(torch.cat([each, each]) if len(each) == 1 else each for each in inputs)
    shapes = [[tensor.shape for tensor in column] for column in zip(*(flat(case) for case, _ in cases), strict=True)]
    varying = [[dim for dim, sizes in enumerate(zip(*each, strict=True)) if len(set(sizes)) > 1] for each in shapes]
    dynamic = tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in varying)
    torch.onnx.export(model, inputs, path, dynamic_shapes=(dynamic,), external_data=False, verbose=False)


def judge(path, cases, order, said):
    """A wrong answer outranks an error. An error is in order at another size than the example's, if we said so."""
    forward, verdict = load_forward(str(path)), (RIGHT, "")
    usual = [tensor.shape[1:] for tensor in flat(cases[0][0])]
    for inputs, expected in cases:
        shapes = [list(tensor.shape) for tensor in flat(inputs)]
        try:
            with torch.no_grad():
                actual = flat(forward(*flat([inputs[name] for name in order])))
        except Exception as error:
            is_announced = "takes only" in said and [tensor.shape[1:] for tensor in flat(inputs)] != usual
            if verdict[0] != FAILS:
                verdict = ONE_SIZE if is_announced else FAILS, f"on {shapes}: {str(error).strip()[-200:]}"
            continue
        try:
            torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)
        except AssertionError as error:
            return WRONG, f"on {shapes}: {' '.join(str(error).split())[:200]}"
    return verdict


def trial(name, tool):
    torch.manual_seed(0)
    all_inputs = ZOO[name].inputs()
    model = trained_looking(ZOO[name].build(), all_inputs[1])
    cases, order, said, route = answers(model, all_inputs), list(all_inputs[0]), "", ""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        path, started = Path(folder, f"model{(OURS | PLAIN)[tool]}"), time.perf_counter()
        try:
            if tool in OURS:
                report = export_model(model, path, cases[0][0])
                order = [line.rpartition(" as ")[2].partition("[")[0] for line in report.inputs]
                said = "\n".join(str(each.message) for each in caught if each.category is FineTuneWarning)
                route = report.route
            else:
                export_plainly(tool, model, path, cases)
        except Exception as error:
            if tool in OURS and not isinstance(error, ExportError):
                raise
            return {"verdict": REFUSED, "detail": str(error)[:3000], "seconds": time.perf_counter() - started}
        seconds = time.perf_counter() - started
        try:
            verdict, detail = judge(path, cases, order, said)
        except Exception as error:
            verdict, detail = FAILS, f"it does not load: {error}"[:300]
    return {"verdict": verdict, "detail": f"{route} {said} {detail}".strip(), "seconds": seconds}


def record(name, tool, file):
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    try:
        result = trial(name, tool)
    except Exception:
        result = {"verdict": CRASHED, "detail": traceback.format_exc()[-2000:], "seconds": 0}
    file.write_text(json.dumps(result))


def in_own_process(name, tool, file):
    file.unlink(missing_ok=True)
    process = multiprocessing.get_context("fork").Process(target=record, args=(name, tool, file))
    process.start()
    process.join(SECONDS_PER_EXPORT)
    process.kill()
    if not file.exists():
        file.write_text(json.dumps({"verdict": CRASHED, "detail": "the process died or hung", "seconds": 0}))
    return json.loads(file.read_text())


def print_table(folder):
    print(f"\n| tool | {' | '.join(VERDICTS)} |\n|{'---|' * (len(VERDICTS) + 1)}")
    for tool in OURS | PLAIN:
        files = [folder / f"{name}.{tool}.json" for name in ZOO]
        counts = Counter(json.loads(file.read_text())["verdict"] for file in files if file.exists())
        if counts:
            print(f"| {tool} | {' | '.join(str(counts[verdict]) for verdict in VERDICTS)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(ZOO)}")
    parser.add_argument("--part", default="1/1", help="K/N takes every Nth model, from the Kth on")
    parser.add_argument("--tools", nargs="+", choices=[*OURS, *PLAIN], default=[*OURS, *PLAIN])
    parser.add_argument("--results", type=Path, default=Path("build/export-zoo"))
    parser.add_argument("--again", nargs="+", choices=VERDICTS, default=[], help="replace these verdicts")
    options = parser.parse_args()
    if unknown := set(options.names) - ZOO.keys():
        parser.error(f"no such model: {', '.join(unknown)}")
    first, step = map(int, options.part.split("/"))

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    import_onnxruntime("The zoo")
    # What is slow only the first time happens here, and not in each fork.
    for module in ("transformers.modeling_utils", "timm", "torchvision"):
        importlib.import_module(module)
    if {"onnx", "torch.onnx"} & set(options.tools):
        torch.onnx.export(nn.ReLU().eval(), (torch.ones(2),), verbose=False)
    options.results.mkdir(parents=True, exist_ok=True)
    bad = 0
    for name in (options.names or list(ZOO))[first - 1 :: step]:
        for tool in options.tools:
            file = options.results / f"{name}.{tool}.json"
            result = json.loads(file.read_text()) if file.exists() else None
            if result is None or result["verdict"] in options.again:
                result = in_own_process(name, tool, file)
            detail = result["detail"].partition("\n")[0][:150]
            print(f"{name:24} {tool:10} {result['verdict']:11} {result['seconds']:4.0f} s  {detail}", flush=True)
            bad += tool in OURS and result["verdict"] in (FAILS, WRONG, CRASHED)
    print_table(options.results)
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
