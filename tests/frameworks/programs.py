"""The training programs under test, and how a user would submit each."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = os.environ.get("FETCH_ML_TEST_TORCH")
OUT = "out"
"""The folder that every script saves in. Each prints `step N`, saves, and at last prints its weights."""
STEPS = 3
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "KERAS_BACKEND": "torch",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Program:
    name: str
    command: str
    saves: str
    """A regular expression for the paths under `OUT` that the script can resume from."""
    if_exists: str | None = None
    """The job's `resume.if_exists`, if the script does not look for its own checkpoint."""
    option: str | None = None
    """The script's option for the checkpoint to resume from."""
    nodes: int = 1
    tmp_is_apart: bool = False
    """Its temporary folder is on another file system, so that a move from there is a copy."""

    @property
    def script(self):
        return self.command.split()[0]

    @property
    def arguments(self):
        return self.command.split()[1:]

    @property
    def keys(self):
        """The keys of its job."""
        if not self.if_exists:
            return {"nodes": self.nodes}
        resume = {"if_exists": self.if_exists, "args": [self.option, "{checkpoint}"]}
        return {"nodes": self.nodes, "resume": resume}

    def is_save(self, path):
        return bool(re.fullmatch(f"{OUT}/{self.saves}", path))


PROGRAMS = {
    each.name: each
    for each in (
        Program("orbax", "with_orbax.py", r"\d+"),
        Program("trainer", "with_trainer.py", r"checkpoint-\d+"),
        Program("trainer-limit", "with_trainer.py --save-total-limit 1", r"checkpoint-\d+"),
        Program("dcp", "with_dcp.py", r"step-\d+", "out/step-*", "--resume", nodes=2),
        Program(
            "accelerate",
            "with_accelerate.py",
            r"step_\d+",
            "out/step_*",
            "--resume-from-checkpoint",
        ),
        Program("lightning", "with_lightning.py", r".*\.ckpt", "out/**/*.ckpt", "--ckpt-path"),
        Program("lightning-last", "with_lightning.py --last", r"last\.ckpt", tmp_is_apart=True),
        Program("keras", "with_keras.py", r"epoch-\d+\.keras"),
        Program("keras-backup", "with_keras.py --backup", "backup"),
        Program("torch", "with_torch.py", r"checkpoint\.pt"),
    )
}
