"""Keras, with a model file for each epoch, or with --backup its BackupAndRestore callback."""

import argparse
import hashlib
from pathlib import Path

import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--backup", action="store_true")
args = parser.parse_args()

keras.utils.set_random_seed(0)
points = np.random.default_rng(0).normal(size=(8, 4))

saved = sorted(Path("out").glob("epoch-*.keras"))
if saved:
    model = keras.models.load_model(saved[-1])
    done = int(saved[-1].stem.removeprefix("epoch-"))
else:
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    done = 0

progress = keras.callbacks.LambdaCallback(on_epoch_begin=lambda at, _: print(f"step {at + 1}"))
if args.backup:
    saving = keras.callbacks.BackupAndRestore("out/backup")
else:
    saving = keras.callbacks.ModelCheckpoint("out/epoch-{epoch:02}.keras")
model.fit(
    points,
    np.ones(8),
    epochs=3,
    initial_epoch=done,
    shuffle=False,
    verbose=0,
    callbacks=[progress, saving],
)

weights = np.concatenate([each.ravel() for each in model.get_weights()])
print(f"weights {hashlib.sha256(weights).hexdigest()}")
