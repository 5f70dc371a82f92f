"""With no Trainer: a repair of inference tensors, a penalty, and no step on a NaN."""

import torch
from torch import nn

from lightning_finetune import Penalty, clone_inference_tensors, collect_gradients, gather_parameters

if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.inference_mode():  # as code that was written for serving would load them
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        features = torch.randn(256, 8)
        labels = (features[:, 0] > 0).long()

    clone_inference_tensors(model)
    optimizer = torch.optim.Adam(gather_parameters(model), lr=0.02)
    penalty = Penalty(l2=1e-4)

    for batch in list(zip(features.split(32), labels.split(32), strict=True)) * 5:
        inputs, targets = clone_inference_tensors(batch)
        with collect_gradients(model) as collector:
            collector.backward(nn.functional.cross_entropy(model(inputs), targets) + penalty(model[0].weight))
        if collector.finite:
            optimizer.step()
        collector.zero()

    with torch.no_grad():
        print(f"Accuracy: {(model(features).argmax(1) == labels).float().mean():.2f}")
