"""An ordinary training script with two faults. Its loss falls, and it knows nothing of this package."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(1024, 20)
loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=16, shuffle=True)

model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 3), nn.Softmax(-1))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    for inputs, labels in loader:
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
    print(f"Epoch {epoch}: loss {loss.item():.2f}")
torch.save(model.state_dict(), "classifier.pt")
