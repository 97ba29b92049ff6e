"""anyshard's own methods and functions, in a form that Dynamo can put in a graph.

Each is one node. On Dynamo's fake tensors, which are whole, it only gives the result's shape.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _C, vocab
from anyshard._layouts.placements import Partial, Replicate, Shard
from anyshard._sharded.core.tensor import Grad, ShardedTensor
from anyshard._torch.compiler import NODES, in_graph


def _like(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _on_one_rank(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs | {"group": _C.Group.stand_in()})


def _redistributed(x: ShardedTensor, described: Any) -> Any:
    def placement(kind: str, *fields: Any) -> Any:
        if kind == "shard":
            return Shard(*fields[:3], unit=fields[3], shares=fields[4])
        return Partial(*fields) if fields else Replicate()

    return x.redistribute([placement(*each) for each in described])


NODES["full_tensor"] = ShardedTensor.full_tensor, _like
NODES["to_local"] = ShardedTensor.to_local, _like  # capture.py cuts it to the piece's shape
NODES["redistribute"] = _redistributed, _like
for _name in vocab.__all__:
    NODES[f"vocab.{_name}"] = getattr(vocab, _name), partial(_on_one_rank, getattr(vocab, _name))


def _full_tensor(x: Any, *, grad: Grad = "local") -> Any:
    return in_graph("full_tensor", x, grad=grad)


def _to_local(x: Any, *, grad: Grad = None) -> Any:
    return in_graph("to_local", x, grad=grad)


def _redistribute(x: Any, device_mesh: Any = None, placements: Any = None) -> Any:
    given = device_mesh if placements is None else placements
    is_same_mesh = placements is None or device_mesh is None or device_mesh is x.device_mesh
    if not (
        is_same_mesh
        and isinstance(given, list | tuple)
        and all(isinstance(p, Shard | Partial | Replicate) for p in given)
    ):
        return ShardedTensor.redistribute(x, device_mesh, placements)  # which runs eagerly
    return in_graph("redistribute", x, tuple([_described(p) for p in given]))


def _described(p: Any) -> tuple[Any, ...]:
    if isinstance(p, Shard):
        return "shard", p.dim, p.sizes, p.repeat, p.unit, p.shares
    return ("partial", p.op) if isinstance(p, Partial) else ("replicate",)


def _item(x: Any) -> Any:
    return x.detach().full_tensor().item()


def _tolist(x: Any) -> Any:
    return x.detach().full_tensor().tolist()


METHODS = {
    "full_tensor": _full_tensor, "to_local": _to_local, "redistribute": _redistribute,
    "item": _item, "tolist": _tolist,
}  # fmt: skip
PROPERTIES = {"device_mesh", "placements", "sharding"}
# These reach autograd or memory and call no operator, so a graph would lose them.
EAGER = {
    "_base", "backward", "data_ptr", "detach_", "grad_fn", "numpy", "register_hook",
    "register_post_accumulate_grad_hook", "requires_grad_", "retain_grad", "storage", "storage_offset",
    "untyped_storage", "_spec", "_copy",
    *(name for name, member in vars(ShardedTensor).items() if inspect.isfunction(member)),
} - {*METHODS}  # fmt: skip
