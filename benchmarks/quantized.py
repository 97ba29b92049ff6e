"""SmolLM2 in 8 and 4 bits: a token of `generate` with its perplexity, and the product alone."""

import functools
import importlib.util
import math
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import anyshard
from anyshard import _C
from compiled import (
    READING,
    TOKENS,
    counting_prompt,
    generating,
    on_first_rank,
    per_token,
    plain_model,
    reading,
)
from llama import NAME
from llama_cpp_peer import CONTEXT, Llama
from timing import Row, compare

FLOAT, ONCE = "anyshard, compiled, float32", "reading its weights once"
_WINDOWS = 16


def _windows() -> Tensor:
    """Of Python's own manual, which every machine has."""
    text = "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))
    tokens = transformers.AutoTokenizer.from_pretrained(NAME).encode(text[: 8 * _WINDOWS * CONTEXT])
    return torch.tensor(tokens[: _WINDOWS * CONTEXT]).view(_WINDOWS, CONTEXT)


@torch.no_grad()
def _perplexity(model: Any) -> float:
    return math.exp(sum(model(x[None], labels=x[None]).loss.item() for x in _windows()) / _WINDOWS)


def _load(config: Any) -> Any:
    return anyshard.models.load(NAME, dtype=torch.float32, quantization_config=config)


def decoding() -> Iterator[Row]:
    floats = _load(None)
    in_floats, exact = (
        generating(anyshard.compile(floats, fullgraph=True), TOKENS),
        _perplexity(floats),
    )
    for bits, target in [(8, 0.6), (4, 0.5)]:
        model = _load({"bits": bits, "embeddings": True})
        ours, own = generating(anyshard.compile(model, fullgraph=True), TOKENS), _perplexity(model)
        name, peers = f"llama.cpp, Q{bits}_0, 2 threads", {FLOAT: in_floats}
        yield Row(f"perplexity, {bits} bits", "float32", own, exact, unit="perplexity")
        if importlib.util.find_spec("llama_cpp"):
            theirs = functools.cache(
                functools.partial(Llama, plain_model(torch.float32), 2, f"Q{bits}_0")
            )
            peers[name] = on_first_rank(lambda x=theirs: x().generate(counting_prompt(), TOKENS), 2)
            if dist.get_rank() == 0:
                loss = sum(map(theirs().loss, _windows())) / _WINDOWS
                yield Row(f"perplexity, {bits} bits", name, own, math.exp(loss), unit="perplexity")
        else:
            print("llama.cpp is left out: llama-cpp-python is not installed", file=sys.stderr)
        targets = {name: target, FLOAT: 1.7 if bits == 8 else None}
        rows = compare(
            f"a token, {bits} bits", ours, peers, targets, limits={READING: reading(model)}
        )
        yield from per_token(rows, TOKENS)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for form, config in [("4 bits", {"bits": 4}), ("NF4", nf4)]:
        work = f"perplexity, {form}, with a float embedding"
        yield Row(work, "float32", _perplexity(_load(config)), exact, unit="perplexity")


def _product(form: str, code: int, group: int, rows: int, width: int, count: int) -> list[Row]:
    """`count` weights, which together are several times the cache."""
    codes = torch.randint(127, (count, rows, width // (1 if code < 2 else 2)), dtype=torch.uint8)
    scales = torch.rand(count, rows, -(-width // group)).half().view(torch.int16)
    block, x = torch.ones((codes.nbytes + scales.nbytes) // 4), torch.randn(1, width)
    _C.use_huge_pages([codes, scales, block])
    weights = [
        (*pair, None, code, group, torch.float16) for pair in zip(codes, scales, strict=True)
    ]

    def ours() -> Tensor:
        return [_C.direct.packed_linear(x, *each, False) for each in weights][-1]  # type: ignore[no-any-return]

    expected = x @ torch.ops.anyshard.unpack(*weights[-1], torch.float32).t()
    torch.testing.assert_close(ours(), expected, rtol=0, atol=1e-5 * expected.abs().max().item())
    work, targets = f"one row by {rows} x {width}, {form}", {ONCE: 0.7 if code == 0 else None}
    return list(per_token(compare(work, ours, {}, targets, limits={ONCE: block.sum}), count))


def products() -> Iterator[Row]:
    for form, code, group in [
        ("8 bits", 0, 32),
        ("FP8", 1, 128),
        ("4 bits", 2, 32),
        ("NF4", 3, 64),
    ]:
        yield from _product(form, code, group, 768, 576, 600)
        yield from _product(form, code, group, 4096, 4096, 16)
