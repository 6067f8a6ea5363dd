"""JAX with Orbax's CheckpointManager, which keeps one checkpoint and resumes from it."""

import hashlib
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

gradient = jax.jit(jax.grad(lambda weights, points: ((points @ weights - 1) ** 2).mean()))
state = {"weights": jax.device_put(np.zeros(4, np.float32))}

options = ocp.CheckpointManagerOptions(max_to_keep=1)
with ocp.CheckpointManager(Path("out").resolve(), options=options) as manager:
    done = manager.latest_step() or 0
    if done:
        state = manager.restore(done, args=ocp.args.StandardRestore(state))

    for step in range(done + 1, 4):
        points = np.random.default_rng(step).normal(size=(8, 4))
        change = 0.1 * np.asarray(gradient(state["weights"], points))
        state = {"weights": jax.device_put(np.asarray(state["weights"]) - change)}
        print(f"step {step}")
        manager.save(step, args=ocp.args.StandardSave(state))
        manager.wait_until_finished()

print(f"weights {hashlib.sha256(np.asarray(state['weights'])).hexdigest()}")
