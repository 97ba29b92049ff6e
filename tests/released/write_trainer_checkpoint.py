"""Writes one format version of the Trainer's checkpoints, on 2 ranks, and the losses of the run
that went on from it. Run it in this folder with that version's build, and never edit its output.

torchrun --nproc-per-node 2 write_trainer_checkpoint.py trainer-v1
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from anyshard import models


def noisy_loss(outputs, labels, **_):
    """It needs the stored random state."""
    return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten()) * (1 + torch.rand(()))


def trainer_in(folder):
    config = transformers.GPT2Config(
        vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0,
        embd_pdrop=0, attn_pdrop=0, resid_pdrop=0,
    )  # fmt: skip
    args = transformers.TrainingArguments(
        folder, max_steps=5, save_steps=2, logging_steps=1, learning_rate=0.02,
        per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    rows = torch.arange(80).view(10, 8) ** 2 // 3 % 11
    data = [{"input_ids": row, "labels": row} for row in rows]
    model = models.shard(transformers.GPT2LMHeadModel(config))
    return models.Trainer(model, args, train_dataset=data, compute_loss_func=noisy_loss)


def losses_of(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


if __name__ == "__main__":
    trainer = trainer_in(sys.argv[1])
    trainer.train()
    if trainer.is_world_process_zero():
        Path(sys.argv[1], "losses.json").write_text(json.dumps(losses_of(trainer)) + "\n")
        for step in (4, 5):
            shutil.rmtree(Path(sys.argv[1], f"checkpoint-{step}"))
