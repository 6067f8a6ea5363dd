"""Lightning, which resumes from the path that it is given, or with --last from last.ckpt."""

import argparse
import hashlib

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

parser = argparse.ArgumentParser()
parser.add_argument("--ckpt-path")
parser.add_argument("--last", action="store_true")
args = parser.parse_args()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 8)

    def training_step(self, points):
        print(f"step {self.global_step + 1}")
        return (self.layer(points) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


lightning.seed_everything(0)
model = Model()
trainer = lightning.Trainer(
    default_root_dir="out",
    accelerator="cpu",
    max_epochs=3,
    callbacks=[ModelCheckpoint("out", save_last=True)] if args.last else [],
    logger=lightning.pytorch.loggers.CSVLogger("out"),
    enable_progress_bar=False,
    enable_model_summary=False,
)
data = torch.utils.data.DataLoader(torch.randn(8, 4), 8)
trainer.fit(model, data, ckpt_path="last" if args.last else args.ckpt_path)

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"weights {hashlib.sha256(weights).hexdigest()}")
