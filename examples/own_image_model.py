"""Put the preprocessing inside your own image model, so that its exported file takes raw pixels of any size.

The model here is random. Give Preprocess the size, the filter, the mean and the deviation that yours was trained with.
"""

from collections import OrderedDict

import torch
from torch import nn

from lightning_finetune import Preprocess, export_model, load_torchscript

if __name__ == "__main__":
    yours = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 4 * 4, 2))
    # As torchvision's Resize(36), CenterCrop(32), ToTensor() and Normalize(mean, std).
    preprocess = Preprocess(32, resize=36, resample="bilinear", mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))
    model = nn.Sequential(OrderedDict(preprocess=preprocess, model=yours)).eval()

    example = torch.randint(256, (2, 48, 64, 3), dtype=torch.uint8)
    # For ONNX, end the path in .onnx.
    report = export_model(model, "model.pt", example, dynamic_axes={"input": {0: "batch", 1: "height", 2: "width"}})
    print(*report.inputs)

    photo = torch.randint(256, (1, 1200, 900, 3), dtype=torch.uint8)
    print(
        "The file agrees on a large photo:",
        torch.allclose(load_torchscript("model.pt")(photo), model(photo), atol=1e-5),
    )
