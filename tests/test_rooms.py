"""The layers that docs/architecture.md describes: each uses only those before it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "python" / "anyshard"
ROOMS = [
    "_build_check _errors _version _C",
    "_torch",
    "_layouts",
    "_ranks",
    "_vocab",
    "comm ops devices vocab",
    "_sharded",
    "sequence models",
    "_pictures",
    "__init__ __main__",
]
FOLDERS = ["layout", "kernels", "comm", "autograd", "backend", "dispatch", "bindings"]
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
}


def imports_of(source):
    """Also those within functions, and those for the type checker."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            found |= {f"{alias.name}.*" for alias in node.names}
    return {module_of(name.removeprefix("anyshard.")) for name in found if name[:9] == "anyshard."}


def module_of(name):
    owner = name.rpartition(".")[0]
    candidates = name, f"{name}.__init__", owner, f"{owner}.__init__"
    return next((each for each in candidates if each in SOURCES or each == "_C"), "__init__")


def room_of(module):
    return next(i for i, names in enumerate(ROOMS) if module.partition(".")[0] in names.split())


IMPORTS = {module: imports_of(source) for module, source in SOURCES.items()}


def test_imports_are_found():
    source = "import anyshard\ndef f():\n from anyshard._sharded.rules import views, moves as m"
    assert imports_of(source) == {"__init__", "_sharded.rules.views", "_sharded.rules.moves"}


def test_each_room_uses_only_those_before_it():
    pairs = [(a, b) for a in IMPORTS for b in IMPORTS[a]]
    assert [(a, b) for a, b in pairs if room_of(b) > room_of(a)] == []


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(SOURCES)


def test_includes_run_one_way():
    pairs = {
        (path.relative_to(ROOT / "csrc").parts[0], folder)
        for path in (ROOT / "csrc").rglob("*.*")
        for folder in re.findall(r'#include "(\w+)/', path.read_text())
    }
    assert pairs and [(a, b) for a, b in pairs if FOLDERS.index(b) > FOLDERS.index(a)] == []


def private_uses(source):
    """Private names in imports from torch, and private attributes that anyshard never defines."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            if node.attr not in OWN_NAMES:
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = (
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
            )
            yield from (name for name in names if re.match(r"torch(\.\w+)*\._", name))


def defined_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", getattr(node, "id", None))


# Those in models/ hold what transformers and accelerate keep private.
INSIDE = (
    "_torch",
    "models._private",
    "models._trainer",
    "models._checkpoints",
    "models._one_process",
)
OUTSIDE = {name: source for name, source in SOURCES.items() if not name.startswith(INSIDE)}
# The others belong to Python: a named tuple's, and os._exit.
OWN_NAMES = {"_replace", "_fields", "_exit"}.union(*map(defined_names, OUTSIDE.values()))


@pytest.mark.parametrize("source", ["torch._C.f()", "x._version", "from torch._dynamo import f"])
def test_private_uses_are_found(source):
    assert list(private_uses(source))


def test_torchs_private_api_is_used_in_one_room():
    assert {name: uses for name in OUTSIDE if (uses := list(private_uses(OUTSIDE[name])))} == {}


def test_no_rule_turns_torch_functions_off_or_labels():
    for name in (name for name in SOURCES if name.startswith("_sharded.rules.")):
        assert not re.search(r"as_pieces|\blabel\(|\._spec = |import.*\bpieces\b", SOURCES[name]), (
            name
        )


def test_only_what_reports_on_cuda_or_wraps_it_names_it():
    """The rest asks `torch.accelerator` or the tensor, and so runs on the stand-in too."""
    naming = {name for name, text in SOURCES.items() if re.search(r'torch\.cuda|"cuda|nccl', text)}
    assert naming == {"_pictures.cli", "_torch.hooks", "models._private"}
