"""An unmodified SmolLM2 on ShardedTensors, against hand-placed collectives and no sharding."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import anyshard
from anyshard import comm, vocab
from model import example
from timing import Contender, Row, compare

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
BY_HAND, ONE_THREAD, TWO_THREADS = (
    "collectives by hand",
    "unsharded, 1 thread",
    "unsharded, 2 threads",
)
# By its name alone, since released.py runs this file on a build that has it in another folder.
caches = next(
    m for name, m in sys.modules.items() if name.startswith("anyshard.") and "caches" in name
)


def _by_hand(ours: Any, training: bool) -> Any:
    """The same pieces as plain tensors, with the fewest collectives, and no hooks."""
    model = example.load(NAME)
    table = ours.lm_head.weight
    model.sizes = sizes = [table.sharding.local_shape(r)[0] for r in range(dist.get_world_size())]
    for name, p in ours.named_parameters():
        if isinstance(p, anyshard.ShardedTensor):
            model.get_parameter(name).data = p.to_local().detach().clone()
    model.sharded = [p for p in model.parameters() if p.dim() > 1]

    def follow(module: Any, then: Callable[[Tensor], Tensor]) -> None:
        forward = module.forward
        module.forward = lambda x: then(forward(x))

    for name, module in model.named_modules():
        if name.endswith(("o_proj", "down_proj")):
            follow(module, functools.partial(comm.all_reduce, grad="local"))
        elif name.endswith("layernorm") and training:
            follow(module, comm.sum_grad)
    embedding = model.base_model.embed_tokens
    embedding.forward = functools.partial(vocab.embedding, weight=embedding.weight, sizes=sizes)
    follow(model.lm_head, functools.partial(comm.all_gather, dim=-1, sizes=sizes))
    return model


def generate(model: Any, prompt: Tensor) -> Contender:
    def generate() -> Any:
        caches.clear()  # else each length of the key-value cache would be known from the last call
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        tokens = model.generate(prompt, do_sample=False, pad_token_id=0, **options)
        return torch.tensor(tokens.tolist())

    return generate


def per_token(rows: list[Row]) -> Iterator[Row]:
    for row in rows:
        row.ours, row.theirs = row.ours / NEW_TOKENS, row.theirs / NEW_TOKENS
        yield row


def alone(contender: Contender, threads: int, expected: Any = None) -> Contender:
    """On the first rank, while the others sleep and give what is `expected`."""
    expected = contender() if expected is None else expected

    def run() -> Any:
        if dist.get_rank() != 0:
            return expected
        torch.set_num_threads(threads)
        try:
            return contender()
        finally:
            torch.set_num_threads(1)

    return run


def step(model: Any, batch: Tensor, by_hand: bool) -> Contender:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=2e-5, fused=True)
    head, target = model.lm_head.weight, batch[:, 1:].flatten()

    def norm_by_hand() -> Tensor:
        own = nn.utils.get_total_norm([p.grad for p in model.sharded])
        whole = nn.utils.get_total_norm([p.grad for p in parameters if p.dim() == 1])
        return (comm.all_reduce(own.square()) + whole.square()).sqrt()

    def once() -> Any:
        hidden = model.base_model(batch[:, :-1], use_cache=False)[0].flatten(0, 1)
        if by_hand:
            loss = vocab.linear_cross_entropy(hidden, head, target, sizes=model.sizes)
            loss.backward()
            nn.utils.clip_grads_with_norm_(parameters, 1.0, norm_by_hand())
        else:
            loss = F.linear_cross_entropy(hidden, head, target)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    once()  # so that the loss that is compared depends on the gradients too
    return once


def beside_hand_placed() -> Iterator[Row]:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    plain, ours = example.load(NAME), example.load(NAME, mesh)
    torch.manual_seed(0)
    batch = torch.randint(plain.config.vocab_size, (example.BATCH, example.LENGTH + 1))
    prompt = batch[:1, : example.PROMPT]
    peers = {
        BY_HAND: generate(_by_hand(ours, training=False), prompt),
        ONE_THREAD: alone(generate(plain, prompt), 1),
        TWO_THREADS: alone(generate(plain, prompt), 2),
    }
    targets = {BY_HAND: 0.9, ONE_THREAD: 1.15, TWO_THREADS: 1.1}
    yield from per_token(
        compare("SmolLM2, a token of generate", generate(ours, prompt), peers, targets)
    )
    theirs = step(_by_hand(ours, training=True), batch, by_hand=True)
    yield from compare(
        f"SmolLM2, a step on {example.BATCH} x {example.LENGTH} tokens",
        step(ours, batch, by_hand=False), {BY_HAND: theirs}, {BY_HAND: 0.95}, tolerance=1e-4,
    )  # fmt: skip
