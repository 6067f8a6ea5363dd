"""torch.distributed.checkpoint, with which each rank writes its own shard."""

import argparse
import hashlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()


def train():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    saved = state(0)
    if args.resume:
        dcp.load(saved, checkpoint_id=args.resume)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )

    for step in range(saved["step"] + 1, 4):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        optimizer.zero_grad()
        (model(torch.randn(8, 4)) - 1).square().mean().backward()
        optimizer.step()
        print(f"step {step}")
        dcp.save(state(step), checkpoint_id=f"out/step-{step}")

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"weights {hashlib.sha256(weights).hexdigest()}")


dist.init_process_group("gloo")
train()
dist.destroy_process_group()
