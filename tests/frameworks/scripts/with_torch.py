"""Plain PyTorch, which saves over one file."""

import hashlib
from pathlib import Path

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(0.3), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
Path("out").mkdir(exist_ok=True)

done = 0
if Path("out/checkpoint.pt").exists():
    checkpoint = torch.load("out/checkpoint.pt")
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    torch.set_rng_state(checkpoint["random"])
    done = checkpoint["step"]

for step in range(done + 1, 4):
    optimizer.zero_grad()
    (model(torch.randn(8, 4)) - 1).square().mean().backward()
    optimizer.step()
    print(f"step {step}")
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "random": torch.get_rng_state(),
        "step": step,
    }
    torch.save(checkpoint, "out/checkpoint.pt")

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"weights {hashlib.sha256(weights).hexdigest()}")
