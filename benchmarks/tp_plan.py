"""anyshard.models against the tensor parallelism of `transformers`, on a model that it can divide."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers

import anyshard
from growth import forget_peak, resident
from llama import NAME, generate, per_token
from timing import Contender, Row, compare

PEER, BATCH, LENGTH, PROMPT = 'tp_plan="auto"', 2, 64, 8
# SmolLM2's weights, read as 12 heads and 4 key heads. Its own 9 and 3 do not divide by 2.
OPTIONS = {
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 48,
    "dtype": torch.float32,
}


def load_ours() -> Any:
    return anyshard.models.load(NAME, **OPTIONS)


def load_theirs() -> Any:
    config = transformers.distributed.DistributedConfig(
        tp_plan="auto", tp_size=dist.get_world_size()
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        NAME, distributed_config=config, **OPTIONS
    )


def _batch() -> torch.Tensor:
    transformers.logging.disable_progress_bar()
    return torch.randint(49_152, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))


def training_step(model: Any, batch: torch.Tensor) -> Contender:
    """A fused optimizer takes DTensors and plain tensors only in groups of their own."""
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [x for x in model.parameters() if type(x) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, lr=2e-5, fused=True)

    def step() -> Any:
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step()  # so that the loss that is compared depends on the gradients too
    return step


def speed() -> Iterator[Row]:
    batch, ours, theirs = _batch(), load_ours(), load_theirs()
    prompt = batch[:1, :PROMPT]
    peers = {PEER: generate(theirs, prompt)}
    yield from per_token(
        compare("a token of generate", generate(ours, prompt), peers, {PEER: 2}, rounds=5)
    )
    work, peers = f"a step on {BATCH} x {LENGTH} tokens", {PEER: training_step(theirs, batch)}
    yield from compare(work, training_step(ours, batch), peers, {PEER: 1.3}, tolerance=1e-4)


def memory() -> Iterator[Row]:
    """Needs MALLOC_MMAP_THRESHOLD_, so that what one model frees leaves the process."""
    batch = _batch()
    works: dict[str, Callable[[Any], Any]] = {
        "load and generate": lambda model: generate(model, batch[:1, :PROMPT])(),
        "load and train": lambda model: training_step(model, batch)(),
    }

    def peak(load: Callable[[], Any], work: Callable[[Any], Any]) -> float:
        gc.collect()
        forget_peak()
        work(load())
        most = torch.tensor(resident("VmHWM") - before)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return most.item()

    for work in works.values():  # the first use of torch's kernels takes memory too
        work(load_theirs())
    gc.collect()
    before = resident("VmRSS")
    # Theirs goes first, or it would pay for the freed blocks that anyshard keeps.
    theirs = {name: peak(load_theirs, work) for name, work in works.items()}
    for name, work in works.items():
        yield Row(f"{name}, peak memory", PEER, peak(load_ours, work), theirs[name], 1, "bytes")
