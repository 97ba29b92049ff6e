"""SmolLM2 under `anyshard.compile`: a token of `generate`, and a training step."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import anyshard
import deepspeed_shm
import llama_cpp_peer
import tp_plan
from anyshard import _C
from llama import NAME, alone
from timing import Contender, Row, compare

# Its continuation is so certain that all peers pick the same tokens, in bfloat16 too.
PROMPT = "1, 2, 3,"
TOKENS, FEWER_TOKENS, BATCH, LENGTH = 128, 32, 4, 128
READING, LLAMA_CPP = "reading each rank's weights once", "llama.cpp, 2 threads"
UNSHARDED, EAGER, AUTO_TP = (
    "unsharded, compiled, 2 threads",
    "anyshard, eager",
    "DeepSpeed's AutoTP",
)
SUMMED, DTENSOR = f"{UNSHARDED}, with Inductor's own products", "DTensor, compiled"


def counting_prompt() -> Tensor:
    transformers.logging.disable_progress_bar()
    return torch.tensor([transformers.AutoTokenizer.from_pretrained(NAME).encode(PROMPT)])


def plain_model(dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)


def generating(model: Any, count: int, **options: Any) -> Contender:
    prompt = counting_prompt()
    options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return lambda: torch.tensor(model.generate(prompt, pad_token_id=0, **options).tolist())


def per_token(rows: list[Row], count: int) -> Iterator[Row]:
    for row in rows:
        row.ours, row.theirs = row.ours / count, row.theirs / count
        yield row


def reading(model: Any) -> Contender:
    """As many bytes as this rank's weights, in one block of huge pages."""
    pieces = [x.detach().to_local() if hasattr(x, "to_local") else x for x in model.parameters()]
    block = torch.ones(sum(x.nbytes for x in pieces) // 4)
    _C.use_huge_pages([block])
    return lambda: [block.sum() for _ in range(TOKENS)]


def on_first_rank(make: Any, threads: int) -> Contender:
    """Only the first rank makes this peer and runs it. The others sleep, and get its tokens."""
    torch.set_num_threads(threads)
    contender = make() if dist.get_rank() == 0 else None
    tokens = [contender and contender()]
    torch.set_num_threads(1)
    dist.broadcast_object_list(tokens)
    return alone(contender or (lambda: tokens[0]), threads, tokens[0])


def _llama_cpp(dtype: torch.dtype) -> dict[str, Contender]:
    if not importlib.util.find_spec("llama_cpp"):
        print("llama.cpp is left out: llama-cpp-python is not installed", file=sys.stderr)
        return {}
    return {
        LLAMA_CPP: on_first_rank(
            lambda: llama_cpp_peer.Llama(plain_model(dtype), 2).generate(counting_prompt(), TOKENS),
            2,
        )
    }


class _SummedLinear(torch.nn.Linear):
    """Makes Inductor write the product itself, where it would call MKL."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return (x[..., None, :] * self.weight).sum(-1)
        return super().forward(x)


def _unsharded_compiled(*, with_mkl: bool) -> Contender:
    """As `transformers` compiles on a GPU: the prompt eagerly, then steps on a static cache."""
    model = plain_model(torch.float32)
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and not with_mkl:
            layer.__class__ = _SummedLinear
    eager = model.forward
    step = torch.compile(eager, fullgraph=True)

    def forward(input_ids: Tensor, **kwargs: Any) -> Any:
        return (step if input_ids.shape[1] == 1 else eager)(input_ids, **kwargs)

    model.forward = functools.update_wrapper(forward, eager)
    return generating(model, TOKENS, cache_implementation="static")


def decoding() -> Iterator[Row]:
    for dtype, targets in [
        (torch.float32, {READING: 0.6, LLAMA_CPP: 0.85, UNSHARDED: 1.2, SUMMED: 1.2}),
        (torch.bfloat16, {LLAMA_CPP: 0.7}),
    ]:
        torch.compiler.reset()
        model = anyshard.models.load(NAME, dtype=dtype)
        ours = generating(anyshard.compile(model, fullgraph=True), TOKENS)
        peers = _llama_cpp(dtype) | {EAGER: generating(model, TOKENS)}
        if UNSHARDED in targets:
            for name, with_mkl in [(UNSHARDED, True), (SUMMED, False)]:
                make = functools.partial(_unsharded_compiled, with_mkl=with_mkl)
                peers[name] = on_first_rank(make, 2)
        work = f"a token, {str(dtype).removeprefix('torch.')}"
        rows = compare(work, ours, peers, targets, limits={READING: reading(model)}, rounds=9)
        yield from per_token(rows, TOKENS)
        if dtype == torch.float32:
            yield from _beside_auto_tp(model)


def _beside_auto_tp(model: Any) -> Iterator[Row]:
    with deepspeed_shm.all_reduce() as has_built:
        if has_built:
            import deepspeed

            with contextlib.redirect_stdout(sys.stderr):
                size = {"tp_size": dist.get_world_size()}
                theirs = deepspeed.init_inference(
                    plain_model(torch.float32), tensor_parallel=size, dtype=torch.float32
                )
            ours = generating(anyshard.compile(model, fullgraph=True), TOKENS)
            peers = {AUTO_TP: generating(theirs, TOKENS)}
            yield from per_token(
                compare("a token, float32", ours, peers, {AUTO_TP: 1.6}, rounds=3), TOKENS
            )


def beside_dtensor() -> Iterator[Row]:
    """With the heads read so that `tp_plan="auto"` can divide them."""
    torch.compiler.reset()
    ours = generating(anyshard.compile(tp_plan.load_ours(), fullgraph=True), FEWER_TOKENS)
    peers = {tp_plan.PEER: generating(tp_plan.load_theirs(), FEWER_TOKENS)}
    rows = compare("a token, float32, 12 heads", ours, peers, {tp_plan.PEER: 3}, rounds=3)
    yield from per_token(rows, FEWER_TOKENS)
    batch = torch.randint(49_152, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    steps = {
        EAGER: tp_plan.training_step(tp_plan.load_ours(), batch),
        DTENSOR: tp_plan.training_step(torch.compile(tp_plan.load_theirs()), batch),
    }
    yield from compare(
        f"a step on {BATCH} x {LENGTH} tokens, 12 heads",
        tp_plan.training_step(anyshard.compile(tp_plan.load_ours(), fullgraph=True), batch), steps,
        {EAGER: 1.1, DTENSOR: 1.3}, tolerance=1e-4, rounds=7,
    )  # fmt: skip
