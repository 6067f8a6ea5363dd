"""Trains a small neural network to read the 8x8 digits that come with scikit-learn."""

import argparse
import pickle
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier


def save(value: object, path: Path) -> None:
    draft = path.with_suffix(".part")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--resume", type=Path)
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(images / 16, labels, random_state=0)
    if args.resume:
        done, model = pickle.loads(args.resume.read_bytes())
    else:
        done = 0
        model = MLPClassifier(
            (args.width,), learning_rate_init=args.lr, batch_size=8, random_state=args.seed
        )

    args.out.mkdir(parents=True, exist_ok=True)
    for epoch in range(done + 1, args.epochs + 1):
        model.partial_fit(train_x, train_y, classes=np.arange(10))
        print(
            f"epoch {epoch}  loss: {model.loss_:.4f}  accuracy: {model.score(test_x, test_y):.4f}"
        )
        save((epoch, model), args.out / "checkpoint.pkl")
    save(model, args.out / "model.pkl")


if __name__ == "__main__":
    main()
