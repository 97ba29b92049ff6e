"""The layers that docs/reference/architecture.md describes: each uses only those before it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from anyshard._torch import patches

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "anyshard"
ROOMS = [
    "_build_check _errors _version _C",
    "_torch",
    "_layouts",
    "_ranks",
    "_vocab",
    "comm ops devices vocab",
    "_sharded.core",
    "_sharded.rules.engine",
    "_sharded.rules",
    "_sharded.rules.table _sharded.rules.__init__",
    "_sharded.interop",
    "_sharded.storage",
    "_sharded.api",
    "_sharded",
    "_fully_sharded",
    "_compile",
    "sequence models",
    "_pictures",
    "__init__ __main__",
]
FOLDERS = "layout kernels comm autograd process_group dispatch patches bindings".split()
FAMILIES = ["index", "math", "nn", "shape", "tensor"]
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
    """The number of the room whose name is the longest start of the module's."""
    rooms = {name: i for i, names in enumerate(ROOMS) for name in names.split()}
    return rooms[max((name for name in rooms if f"{module}.".startswith(f"{name}.")), key=len)]


def family_of(module):
    return next((name for name in FAMILIES if module.startswith(f"_sharded.rules.{name}.")), None)


IMPORTS = {module: imports_of(source) for module, source in SOURCES.items()}


def test_imports_are_found():
    source = "import anyshard\ndef f():\n from anyshard._sharded.core import spec, moves as m"
    assert imports_of(source) == {"__init__", "_sharded.core.spec", "_sharded.core.moves"}


def test_each_room_uses_only_those_before_it():
    pairs = [(a, b) for a in IMPORTS for b in IMPORTS[a]]
    assert [(a, b) for a, b in pairs if room_of(b) > room_of(a)] == []


def test_no_family_of_rules_imports_another():
    folders = {path.parent.name for path in PACKAGE.glob("_sharded/rules/*/__init__.py")}
    assert folders == {"engine", *FAMILIES}
    pairs = [(a, b) for a in IMPORTS for b in IMPORTS[a] if family_of(a) and family_of(b)]
    assert pairs and [(a, b) for a, b in pairs if family_of(a) != family_of(b)] == []


def test_no_rule_decides_by_a_functions_name():
    parsing = r"__name__|\bname\w*(\(func\))?(\.(starts|ends|remove|split|[lr]?strip)|\[| [=!]= )"
    assert [name for name in SOURCES if family_of(name) and re.search(parsing, SOURCES[name])] == []


def patches_in(source):
    """Calls of the native patches, and assignments to what was imported from torch."""
    yield from re.findall(r"_C\.(?:intercept|replace_member|watch_results|add_\w*shortcut)", source)
    nodes, imported = list(ast.walk(ast.parse(source))), {"torch", "dist", "F"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            imported |= {alias.asname or alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            node = node.args[0]
        elif not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)):
            continue
        if ast.unparse(node).partition(".")[0] in imported:
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "source", ["torch.a.b = f", "from torch import T\nsetattr(T, n, f)", "_C.intercept(f, g)"]
)
def test_patches_are_found(source):
    assert list(patches_in(source))


def test_all_patches_are_in_one_folder_and_in_its_table():
    others = (name for name in SOURCES if not name.startswith("_torch.patches."))
    assert {name: found for name in others if (found := list(patches_in(SOURCES[name])))} == {}
    table = (PACKAGE / "_torch/patches/README.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)` \| .+ \| .+ \|$", table, re.M)) == patches.__all__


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
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", getattr(node, "id", None))


# Those in models/ hold what transformers and accelerate keep private.
INSIDE = (
    "_torch",
    "models._private",
    "models._serving.client",
    "models._serving.manager",
    "models._serving.server",
    "models._training.trainer",
    "models._training.checkpoints",
    "models._training.one_process",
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
    assert naming == {
        "_pictures.cli",
        "_sharded.rules.table",
        "_torch.patches.native_calls",
        "models._private",
    }
