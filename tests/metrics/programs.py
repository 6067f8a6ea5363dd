"""Small programs that log metrics with real tools, and leave the tool's own account in `told.json`.

`python -m tests.metrics.programs` runs them, and records their files in `samples/` for quick tests.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SAMPLES = Path(__file__).with_name("samples")

TRAINER = """
import json, os, sys, torch
from transformers import Trainer, TrainerCallback, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).pow(2).mean()}

class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5 and os.environ.get("FETCH_ML_ATTEMPT") == "1":
            os._exit(1)

torch.manual_seed(0)
data = [{"x": x, "labels": x.sum()} for x in torch.randn(16, 2)]
arguments = TrainingArguments(
    "out", max_steps=6, logging_steps=1, save_steps=2, eval_strategy="steps", eval_steps=2, use_cpu=True
)
trainer = Trainer(Model(2, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=[Crash])
trainer.train(resume_from_checkpoint=os.path.exists("out/checkpoint-2"))
trainer.save_state()
history = trainer.state.log_history
told = {name: [[e["step"], e[name]] for e in history if name in e] for name in ("loss", "eval_loss", "train_loss")}
json.dump(told, open("told.json", "w"))
"""

LIGHTNING = """
import json, lightning, torch
from lightning.pytorch.loggers import CSVLogger

told = {"train_loss": [], "val_loss": []}

class Logger(CSVLogger):
    def log_metrics(self, metrics, step):
        for name in told.keys() & metrics.keys():
            told[name].append([step, metrics[name]])
        super().log_metrics(metrics, step)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, x):
        self.log("train_loss", loss := self.layer(x).pow(2).mean())
        return loss

    def validation_step(self, x):
        self.log("val_loss", self.layer(x).pow(2).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

torch.manual_seed(0)
data = torch.utils.data.DataLoader(torch.randn(6, 2), batch_size=2)
lightning.Trainer(max_epochs=2, log_every_n_steps=1, accelerator="cpu", logger=Logger(".")).fit(Model(), data, data)
json.dump(told, open("told.json", "w"))
"""

WANDB = """
import json, numpy, wandb

quiet = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, disable_git=True, host="node")
run = wandb.init(mode="offline", id="sample", project="study", settings=quiet)
for step in (0, 10, 20):
    picture = wandb.Histogram([1, 2, 3], num_bins=1)
    text = "long enough to cross a block " * 700
    run.log({"loss": 8 / (step + 2), "val": {"acc": numpy.float32(0.5)}, "h": picture, "note": text}, step=step)
run.log({"loss": float("nan")}, step=30, commit=True)
run.summary["best"] = 0.75
run.finish()
told = {
    "loss": [[0, 4], [10, 8 / 12], [20, 8 / 22], [30, None]],
    "val.acc": [[0, 0.5], [10, 0.5], [20, 0.5]],
    "best": [[30, 0.75]],
}
json.dump(told, open("told.json", "w"))
"""

OFFLINE = {"WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}


def told(path):
    """Reads a `told.json` into the form of a job's history."""
    return {name: list(map(tuple, points)) for name, points in json.loads(path.read_text()).items()}


def run(program, folder, **variables):
    environment = os.environ | OFFLINE | variables
    subprocess.run([sys.executable, "-c", program], cwd=folder, env=environment, check=True)


def record():
    frameworks = os.environ["FETCH_ML_TEST_TORCH"]
    for name, program, patterns in (
        ("trainer", TRAINER, ["out/**/trainer_state.json"]),
        ("lightning", LIGHTNING, ["lightning_logs/*/metrics.csv"]),
        ("wandb", WANDB, ["wandb/offline-run-*/*.wandb"]),
    ):
        shutil.rmtree(SAMPLES / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            run(program, scratch, PYTHONPATH="" if name == "wandb" else frameworks)
            for pattern in ("told.json", *patterns):
                for file in Path(scratch).glob(pattern):
                    target = SAMPLES / name / file.relative_to(scratch)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, target)


if __name__ == "__main__":
    record()
