"""Trains a network on two spirals with DistributedDataParallel, and saves sharded checkpoints.

Each batch depends only on the step and the rank, so a resumed run ends as an undisturbed one does.
"""

import argparse
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    label, turn = torch.arange(64) % 2, torch.rand(64, generator=generator) * 9 + 1
    angle = turn + torch.pi * label
    points = torch.stack([angle.cos(), angle.sin()], 1) * turn[:, None] / 4
    return points + 0.1 * torch.randn(64, 2, generator=generator), label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--resume", type=Path)
    args = parser.parse_args()

    local_rank, has_gpu = int(os.environ["LOCAL_RANK"]), torch.cuda.is_available()
    device = torch.device("cuda", local_rank) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
    torch.manual_seed(0)
    layers = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer, done = torch.optim.Adam(model.parameters(), 3e-3), 0

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    if args.resume:
        dcp.load(saved := state(0), checkpoint_id=args.resume)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        done = saved["step"]
        print(f"resuming after step {done}")

    for step in range(done + 1, args.steps + 1):
        points, labels = batch(step)
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.save_every == 0:
            dcp.save(state(step), checkpoint_id=args.out / f"step-{step}")
            # Each node has a disk of its own, so each deletes its own old shards.
            if local_rank == 0:
                shutil.rmtree(args.out / f"step-{step - 3 * args.save_every}", ignore_errors=True)
            dist.all_reduce(mean := loss.detach() / dist.get_world_size())
            if dist.get_rank() == 0:
                print(f"step {step}  loss: {mean.item():.8f}")

    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), args.out / "model.pt")


if __name__ == "__main__":
    main()
    # Only once the model is gone: PyTorch can deadlock if the model is the last to hold the group.
    dist.destroy_process_group()
