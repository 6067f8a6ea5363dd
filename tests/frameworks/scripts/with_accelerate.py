"""Accelerate's `save_state`, with a folder for each step."""

import argparse
import hashlib

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--resume-from-checkpoint")
args = parser.parse_args()

set_seed(0)
accelerator = Accelerator(cpu=True)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

done = 0
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    done = int(args.resume_from_checkpoint.rpartition("step_")[2])

for step in range(done + 1, 4):
    optimizer.zero_grad()
    accelerator.backward((model(torch.randn(8, 4)) - 1).square().mean())
    optimizer.step()
    scheduler.step()
    print(f"step {step}")
    accelerator.save_state(f"out/step_{step}")

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"weights {hashlib.sha256(weights).hexdigest()}")
