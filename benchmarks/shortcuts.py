"""What each shortcut saves: the same work with that one turned off."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import llama
from anyshard import _C, comm
from model import example
from timing import Contender, Row, compare


def _with_shortcuts(contender: Contender, *flags: bool) -> Contender:
    def run() -> Any:
        _C.use_shortcuts(*flags)
        return contender()

    return run


def each_turned_off() -> Iterator[Row]:
    x, framed = torch.ones(1024), inspect.unwrap(comm.all_reduce)
    peers: dict[str, Contender] = {"with a Python frame": lambda: framed(x)}
    yield from compare("all-reduce 4 KiB", lambda: comm.all_reduce(x), peers, rounds=31)

    model = example.load(llama.NAME, dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    generate = llama.generate(model, torch.arange(example.PROMPT)[None])
    peers = {
        "with torch parsing each call": _with_shortcuts(generate, False, True),
        "with local calls through Python": _with_shortcuts(generate, True, False),
    }
    ours = _with_shortcuts(generate, True, True)
    yield from llama.per_token(compare("SmolLM2, a token of generate", ours, peers, rounds=15))
