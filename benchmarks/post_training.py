"""A step of TRL's SFTTrainer with LoRA on SmolLM2, against the stock one in one process."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import anyshard
from llama import NAME, ONE_THREAD, TWO_THREADS, alone
from timing import Contender, Row, compare

STEPS = 2  # in one call, so that the loss that is compared depends on the gradients too
# Rows, tokens, the layers that get an adapter, and whether activations are computed again. The first
# has the defaults of TRL and PEFT.
SETTINGS = [(2, 128, None, True), (2, 128, "all-linear", False)]


def _training(folder: str, is_sharded: bool, setting: tuple[int, int, Any, bool]) -> Contender:
    import datasets
    import peft
    import trl

    rows, length, targets, recomputes = setting
    kind, load = trl.SFTTrainer, transformers.AutoModelForCausalLM.from_pretrained
    if is_sharded:
        kind, load = type("Sharded", (anyshard.models.Trainer, kind), {}), anyshard.models.load
    args = trl.SFTConfig(
        folder, max_steps=STEPS, per_device_train_batch_size=rows, learning_rate=1e-3, bf16=False,
        gradient_checkpointing=recomputes, save_strategy="no", use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    tokens = torch.randint(49_152, (STEPS * rows, length), generator=torch.manual_seed(0))
    trainer = kind(
        load(NAME, dtype=torch.float32), args,
        train_dataset=datasets.Dataset.from_dict({"input_ids": tokens.tolist()}),
        peft_config=peft.LoraConfig(target_modules=targets, task_type="CAUSAL_LM"),
    )  # fmt: skip
    trainer.remove_callback(transformers.PrinterCallback)
    adapters = {x: x.detach().clone() for x in trainer.model.parameters() if x.requires_grad}

    def train() -> Any:
        with torch.no_grad():
            for weight, start in adapters.items():
                weight.copy_(start)
        trainer.optimizer = None
        return torch.tensor(trainer.train().training_loss)

    return train


def beside_one_process() -> Iterator[Row]:
    os.environ["CI"] = "1"  # or TRL would report to the hub
    for name in ("LOCAL_RANK", "WORLD_SIZE"):  # so that the stock trainer is one process
        os.environ.pop(name, None)
    for setting in SETTINGS:
        with tempfile.TemporaryDirectory() as folder:
            stock, ours = _training(folder, False, setting), _training(folder, True, setting)
            peers = {ONE_THREAD: alone(stock, 1), TWO_THREADS: alone(stock, 2)}
            layers = setting[2] or "q and v"
            work = f"SFTTrainer, LoRA on {layers}, a step on {setting[0]} x {setting[1]} tokens"
            for row in compare(work, ours, peers, {ONE_THREAD: 1.6}, tolerance=1e-4, rounds=5):
                row.ours, row.theirs = row.ours / STEPS, row.theirs / STEPS
                yield row
