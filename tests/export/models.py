"""Models that are easy to export wrongly. A `forward` with `**extra` is one that TorchScript cannot compile."""

import threading
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.utils import rnn

from lightning_finetune.export.model.calls import output_tensors
from lightning_finetune.export.search import FORMAT_OF_SUFFIX
from lightning_finetune.torchscript import access

WORDS, SIZE = 30, 4
FAR = 600


def series(batch=2, steps=5, scale=1.0):
    return (torch.randn(batch, steps, SIZE) * scale,)


def tokens(*lengths, width=None):
    mask = (torch.arange(width or max(lengths)) < torch.tensor(lengths).unsqueeze(1)).long()
    return torch.randint(1, WORDS, mask.shape) * mask, mask


def other_series():
    return [series(1, 1), series(6, 3, scale=30), series(3, 21), series(1, FAR + 50)]


def other_tokens():
    return [tokens(1), tokens(2, 11, 6, 6), tokens(3, 1, width=9), tokens(19, 19)]


def load(path):
    if path.suffix == ".pt":
        return access.load(path).forward
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [slot.name for slot in session.get_inputs()]
    return lambda *inputs: [
        torch.from_numpy(array) for array in session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))
    ]


def assert_agrees(path, model, inputs):
    forward = load(path)
    with torch.no_grad():
        for each in inputs:
            actual, expected = (list(output_tensors(f(*each)).values()) for f in (forward, model.eval()))
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(SIZE, 2)

    def forward(self, x):
        return self.out(x).mean(1)


def tame(x):
    if x.abs().sum() > 200:
        x = x.tanh()
    return x


class Branch(Plain):
    def forward(self, x):
        return self.out(tame(x)).mean(1)


class BranchInFunction(Plain):
    def forward(self, x, **extra):
        return self.out(tame(x)).mean(1)


class BranchToDict(Plain):
    def forward(self, x):
        return {"z": self.out(tame(x)), "a": x + 1}


@dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


class BranchToDataclass(Plain):
    def forward(self, x) -> Pair:
        return Pair(self.out(tame(x)), second=x + 1)


class BranchWithNone(Plain):
    def forward(self, x):
        return None, [self.out(tame(x)), x + 1]


class BranchUnderHooks(Branch):
    def __init__(self):
        super().__init__()
        self.register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,))
        self.register_forward_hook(lambda module, inputs, output: output.sigmoid())


class Recurrence(Plain):
    def forward(self, x):
        state = x[:, 0]
        for step in range(1, x.size(1)):
            state = (state * x[:, step]).cos()
        return self.out(state)


class LoopInChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = Recurrence()

    def forward(self, x, **extra):
        return self.child(x) + 1


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin() ** 3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * 3 * x.sin() ** 2 * x.cos()


cube = Cube.apply


class Cubed(Plain):
    def __init__(self):
        super().__init__()
        self.cube = Cube.apply

    def forward(self, x):
        return cube(self.out(x)) + self.cube(x[..., :2]) + Cube.apply(x[..., 2:])


class BranchAroundPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = Cubed()

    def forward(self, x):
        if x.size(0) > 3:
            x = -x
        return self.child(x)


class SizesAsNumbers(Plain):
    def forward(self, x, **extra):
        return self.out(x.reshape(len(x), -1, SIZE)).sum(1) / float(x.size(1)) + int(x.shape[0])


class SizeChangedInPlace(Plain):
    def forward(self, x, **extra):
        steps = doubled = x.shape[1]
        doubled *= 2
        return self.out(x).sum(1) / steps + doubled


class FarLimit(Plain):
    def forward(self, x, **extra):
        if x.size(1) > FAR:
            x = x[:, :FAR]
        return self.out(x).sum(1) / 10


class FilledCache(Plain):
    def __init__(self):
        super().__init__()
        self.ramp = None
        self(*series(steps=400))

    def forward(self, x, **extra):
        if self.ramp is None or len(self.ramp) < x.size(1):
            self.ramp = torch.arange(x.size(1)).unsqueeze(1).cos()
        return self.out(x * self.ramp[: x.size(1)])


class ChecksAndLogs(Plain):
    def forward(self, x, **extra):
        assert x.isfinite().all()
        if x.isnan().any():
            raise ValueError
        self.last_mean = x.mean().item()
        return self.out(x.data)


class BoolScalars(nn.Module):
    def forward(self, x, **extra):
        chosen = torch.full(x.shape, False).scatter(2, x.argmax(2, keepdim=True), True)
        return chosen, chosen.masked_fill(x < 0, True), x.scatter(2, x.argmin(2, keepdim=True), value=x.max())


class HardToCopy(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(SIZE)
        self.normalize = lambda x: self.norm(x.mean(1))
        self.lock = threading.Lock()
        self.with_history = [self.out.weight * 2]
        nn.utils.spectral_norm(self.out)

    def forward(self, x):
        return self.out(self.normalize(x))


class Positions(nn.Module):
    def forward(self, steps, device):
        return torch.arange(steps, device=device).unsqueeze(1)


class NamesDevices(Plain):
    def __init__(self, with_child=False):
        super().__init__()
        self.shift = torch.randn(SIZE)
        self.positions = Positions() if with_child else None

    def forward(self, x, **extra):
        x = x + self.shift.to(x.device) + torch.ones(x.size(1), 1, device=x.device)
        return self.out(x if self.positions is None else x + self.positions(x.size(1), x.device))


class RareBranch(Plain):
    def forward(self, x, **extra):
        if x.max() > 1e6:
            x = x.clamp(max=1e6)
        return self.out(x)


class RareBranchOnNumber(Plain):
    def forward(self, x, **extra):
        top = x.max().item()
        if top > 1e6:
            x = x / top
        return self.out(x)


class BatchOfOneBranch(Plain):
    def forward(self, x, **extra):
        if x.size(0) == 1:
            return self.out(x)
        return self.out(x - x.mean(0))


class ThroughNumpy(Plain):
    def forward(self, x):
        return self.out(torch.as_tensor(np.sin(x.numpy())))


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, SIZE)


class Packed(Words):
    def __init__(self, kind=nn.LSTM, layers=1):
        super().__init__()
        self.recurrent = kind(SIZE, 3, layers, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask):
        lengths = attention_mask.sum(1).cpu()
        packed = rnn.pack_padded_sequence(self.words(input_ids), lengths, batch_first=True, enforce_sorted=False)
        outputs, state = self.recurrent(packed)
        return rnn.pad_packed_sequence(outputs, batch_first=True)[0].mean(1), state


class PackedFromPython(Packed):
    def __init__(self, convert="tolist"):
        super().__init__(nn.GRU)
        self.convert = convert

    def forward(self, input_ids, attention_mask):
        lengths = getattr(attention_mask.sum(1).cpu(), self.convert)()
        packed = rnn.pack_padded_sequence(self.words(input_ids), lengths, batch_first=True, enforce_sorted=False)
        outputs, lengths = rnn.pad_packed_sequence(self.recurrent(packed)[0], batch_first=True)
        return outputs.sum(1) / lengths.unsqueeze(1)


class Trimmed(Words):
    def forward(self, input_ids, attention_mask, **extra):
        return self.words(input_ids[:, : int(attention_mask.sum(1).max())]).mean(1)


class SkipsFullMask(Words):
    def forward(self, input_ids, attention_mask, **extra):
        vectors = self.words(input_ids)
        if not attention_mask.all():
            vectors = vectors * attention_mask.unsqueeze(2)
        return vectors.sum(1)


def tiny_bert():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=WORDS, max_position_embeddings=20, initializer_range=0.5, **sizes)
    return transformers.BertForSequenceClassification(config)


class MaskedSum(Words):
    def forward(self, input_ids, attention_mask):
        return (self.words(input_ids) * attention_mask.unsqueeze(2)).sum(1)


def keep_only_route(monkeypatch, suffix, name):
    routes = [route for route in FORMAT_OF_SUFFIX[suffix].routes if route.name == name]
    monkeypatch.setitem(FORMAT_OF_SUFFIX, suffix, FORMAT_OF_SUFFIX[suffix]._replace(routes=routes))
