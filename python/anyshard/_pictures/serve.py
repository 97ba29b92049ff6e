"""python -m anyshard serve."""

import argparse
import functools
import os

from anyshard._pictures.plan import as_text, numbers

_MOST_RANKS = 256


def add_command(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the hub, or a folder")
    add("--ranks", type=_count, help="how many to start. Under torchrun it may be left out.")
    add("--shares", type=numbers, help="one for each rank, as in 2,1,1")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000, help="0 takes any free one")
    add("--api-key", default=os.environ.get("ANYSHARD_API_KEY"), help="or set ANYSHARD_API_KEY")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto")
    add("--bits", type=int, choices=(4, 8), help="quantizes a float checkpoint as it is read")
    add(
        "--max-length",
        type=_count,
        help="tokens of a prompt and its answer; by default the model's",
    )
    add("--max-requests", type=_count, default=256, help="open at a time; more get 503")
    add("--cache-tokens", type=_count, help="of the paged cache, for all requests together")
    parser.set_defaults(run=functools.partial(_serve, parser))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!a} is not a positive number")
    return int(text)


def _serve(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if "RANK" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
        if options.ranks not in (None, ranks):
            parser.error(f"--ranks is {options.ranks}, but the launcher has started {ranks}")
        options.ranks = ranks
    elif options.ranks is None or options.ranks > _MOST_RANKS:
        parser.error(f"--ranks must be from 1 to {_MOST_RANKS}")
    if options.api_key == "" or not options.host or options.port not in range(2**16):
        parser.error("--api-key and --host must not be empty, and --port must be from 0 to 65535")
    try:
        from anyshard.models._planning.plans import fractions_of
        from anyshard.models._private import check_release_for_batching

        fractions_of(options.shares, options.ranks)
        check_release_for_batching()
        from anyshard.models._serving.launch import serve
    except ImportError as error:
        parser.error(f'{error}. The server needs the extra: pip install "anyshard[serve]"')
    except ValueError as error:
        parser.error(str(error))
    del options.run  # the rest goes to other processes
    try:
        serve(options)
    except (OSError, ValueError, RuntimeError) as error:
        parser.exit(1, "error: " + "\n".join(map(as_text, str(error).split("\n"))) + "\n")
