"""Trains a network to tell two spirals apart. On SIGTERM it finishes its epoch, saves and exits."""

import argparse
import signal
import sys
import threading
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def spirals(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    label, turn = torch.arange(count) % 2, torch.rand(count, generator=generator) * 9 + 1
    angle = turn + torch.pi * label
    points = torch.stack([angle.cos(), angle.sin()], 1) * turn[:, None] / 4
    return TensorDataset(points + 0.1 * torch.randn(count, 2, generator=generator), label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--resume", type=Path)
    args = parser.parse_args()
    asked_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)]
    model = nn.Sequential(*layers).to(device)
    optimizer, done = torch.optim.Adam(model.parameters(), args.lr), 0
    if args.resume:
        saved = torch.load(args.resume, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
        print(f"resuming after epoch {done}")

    loader = DataLoader(spirals(4000, 0), 64, shuffle=True, num_workers=2, persistent_workers=True)
    test_points, test_labels = (each.to(device) for each in spirals(1000, 1).tensors)
    args.out.mkdir(parents=True, exist_ok=True)
    for epoch in range(done + 1, args.epochs + 1):
        for points, labels in loader:
            loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, args.out / "checkpoint.part")
        (args.out / "checkpoint.part").replace(args.out / "checkpoint.pt")
        accuracy = (model(test_points).argmax(1) == test_labels).float().mean()
        print(f"epoch {epoch}  loss: {loss.item():.4f}  accuracy: {accuracy:.4f}")
        if asked_to_stop.is_set():
            sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
