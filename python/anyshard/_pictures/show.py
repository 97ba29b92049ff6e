"""python -m anyshard show."""

import argparse
import ast
import dataclasses
import functools
import re
import sys
from pathlib import Path

from anyshard._errors import ViewError
from anyshard._layouts.layout import Layout
from anyshard._layouts.placements import Partial, Placement, Replicate, Shard
from anyshard._pictures import terminal
from anyshard._pictures.subject import Subject, subject_of

_KINDS = {kind.__name__: kind for kind in (Shard, Replicate, Partial)}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", required=True, type=_lengths, help="as in 8,6")
    parser.add_argument("--mesh", required=True, type=_lengths, help="as in 2,2")
    parser.add_argument(
        "--placements", required=True, type=_placements, help='as in "Shard(0), Shard(1, (4, 2))"'
    )
    parser.add_argument(
        "--view", type=_lengths, help="a shape to view it as; the exit status is 1 if it cannot be"
    )
    parser.add_argument("--output", type=Path, help="a .txt, .html, .png, .svg or .pdf file")
    parser.set_defaults(run=functools.partial(_show, parser))


def _lengths(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(word) for word in re.split(r"[\s,x()\[\]]+", text) if word)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!a} is not a list of lengths, as in 8,6") from None


def _placements(text: str) -> list[Placement]:
    """Parses the text and never runs it: only these three names, with literal arguments."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        placements = []
        for call in tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]:
            if not isinstance(call, ast.Call) or getattr(call.func, "id", "") not in _KINDS:
                raise ValueError("each must be Shard(...), Replicate() or Partial(...)")
            try:
                arguments = [ast.literal_eval(argument) for argument in call.args]
                keywords = {str(k.arg): ast.literal_eval(k.value) for k in call.keywords}
            except ValueError:
                raise ValueError("arguments must be plain numbers, tuples or strings") from None
            placements.append(_KINDS[ast.unparse(call.func)](*arguments, **keywords))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text[:200]!a}: {error}") from None
    return placements


def _show(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    refused = False
    try:
        before = subject_of(Layout(arguments.shape, arguments.mesh, arguments.placements))
        items: list[Subject | str] = [before]
        if arguments.view is not None:
            try:
                after = before.layout.view(arguments.view)
                items += [f"Viewed as {after.shape}, with no data moved:", subject_of(after)]
            except ViewError as error:
                refused = True
                items = [
                    dataclasses.replace(before, boundary=error._boundary),
                    f"ViewError: {error}",
                ]
        write(items, arguments.output)
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        parser.error(str(error))
    if refused:
        sys.exit(1)


def write(items: list[Subject | str], path: Path | None) -> None:
    if path is None:
        terminal.show(items, sys.stdout)
    elif path.suffix.lower() in ("", ".txt"):
        with path.open("w", encoding="utf-8") as file:
            terminal.show(items, file)
    elif path.suffix.lower() == ".html":
        path.write_text(f'<meta charset="utf-8">\n{terminal.to_html(items)}', encoding="utf-8")
    else:
        from anyshard._pictures import figure

        figure.draw(items).savefig(path, dpi=150)
