"""Trains a small block-sparse network to imitate a random function, then saves and loads it."""

import torch
from torch import nn

from opkit.torch import BlockSparseLinear

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def network(density):
    return nn.Sequential(
        BlockSparseLinear(32, 128, block=8, density=density, activation="relu"),
        BlockSparseLinear(128, 32, block=8, density=density),
    ).to(device)


x = torch.randn(64, 32, device=device)
y = torch.tanh(x @ torch.randn(32, 32, device=device) / 6)

model, losses = network(density=0.5), []
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(60):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")

fresh = network(density=0)  # it takes its layouts from what it loads
fresh.load_state_dict(model.state_dict())
torch.testing.assert_close(fresh(x), model(x))
print("The loaded model agrees with the trained one.")
