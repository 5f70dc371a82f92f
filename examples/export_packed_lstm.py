"""A packed LSTM that averages its best-scoring steps: a plain trace is silently wrong, and export_model is right."""

import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_finetune import export_model, load_torchscript
from lightning_finetune.torchscript.access import trace  # torch.jit.trace, which torch 2.16 no longer offers


class BestSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 8)
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.embedding(ids), lengths.tolist(), batch_first=True, enforce_sorted=False)
        steps, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=ids.size(1))
        scores = steps.norm(dim=-1)
        best = torch.zeros_like(scores).scatter(1, scores.topk(2).indices, 1.0)
        return (steps * best.unsqueeze(-1)).sum(1) / 2


def main():
    torch.manual_seed(0)
    model = BestSteps().eval()
    example = torch.randint(100, (1, 6)), torch.tensor([2])
    longer = torch.randint(100, (1, 9)), torch.tensor([9])
    batch = torch.randint(100, (3, 7)), torch.tensor([4, 7, 2])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = trace(model, example)
    with tempfile.TemporaryDirectory() as folder:
        export_model(model, Path(folder, "model.pt"), example)
        exported = load_torchscript(Path(folder, "model.pt"))

    for name, module in [("plain trace", traced), ("export_model", exported)]:
        off = (module(*longer) - model(*longer)).abs().max()
        print(f"{name}: off by {off:.2f} on a longer row, gives {len(module(*batch))} of 3 rows of a batch")


if __name__ == "__main__":
    main()
