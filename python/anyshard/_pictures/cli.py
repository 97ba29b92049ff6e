"""The subcommands of python -m anyshard."""

import argparse
import os
import sys

import torch

from anyshard import _C, _build_check, _version
from anyshard._pictures import plan, serve, show

_DESCRIPTION = "Fast, differentiable operations on tensors that do not split evenly."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m anyshard", description=_DESCRIPTION)
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser("info", help="show what this build and this machine can do")
    info.set_defaults(run=_info)
    show.add_command(commands.add_parser("show", help="draw a layout, and a view of it"))
    plan.add_command(commands.add_parser("plan", help="show how a model would be cut"))
    serve.add_command(commands.add_parser("serve", help="serve a model with OpenAI's API"))
    # argparse would take the "-1,4" of "--view -1,4" for an option.
    words = "\0".join(sys.argv[1:]).replace("--view\0-", "--view=-")
    arguments = parser.parse_args(words.split("\0") if words else [])
    arguments.run(arguments)


def _info(_: argparse.Namespace) -> None:
    instructions = {"AVX512": "AVX-512", "DEFAULT": "baseline"}
    devices = f"{torch.cuda.device_count()} devices" if torch.version.cuda else "none in this torch"
    rows = {
        "anyshard": _version.__version__,
        "torch built against": _build_check.BUILT_WITH,
        "torch running": torch.__version__,
        "vector instructions": instructions.get(_C.vector_instructions(), _C.vector_instructions()),
        "threads": torch.get_num_threads(),
        "CUDA": devices,
        "CUDA kernels": "built" if _C.built_with_cuda() else "not built",
        "shared memory": _shared_memory(),
        "ANYSHARD_TRANSPORT": _C.wished_transport(),
    }
    for name, value in rows.items():
        print(f"{name:<21}{value}")


def _shared_memory() -> str:
    try:
        segment = _C.Segment.create("anyshard-info", 2, False)
        _C.Segment.open("anyshard-info", 2, False, os.getpid(), segment.fd).claim(0)
    except OSError as error:
        return f"unavailable ({error})"
    return "available"
