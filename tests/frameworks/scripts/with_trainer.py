"""The Trainer of transformers, which resumes from the last checkpoint in its folder."""

import argparse
import hashlib

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--save-total-limit", type=int)
args = parser.parse_args()


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}")


transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=16, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
data = [{"input_ids": text, "labels": text} for text in torch.randint(16, (6, 4))]
arguments = transformers.TrainingArguments(
    output_dir="out",
    max_steps=3,
    save_steps=1,
    save_total_limit=args.save_total_limit,
    per_device_train_batch_size=2,
    learning_rate=0.01,
    disable_tqdm=True,
    use_cpu=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print(f"weights {hashlib.sha256(weights).hexdigest()}")
