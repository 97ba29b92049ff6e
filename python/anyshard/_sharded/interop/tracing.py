"""`make_fx` of a sharded program. The graph holds this rank's operators on pieces, and gets one more
node at each end, so that it takes and gives what the traced function did."""

from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.tensor import ShardedTensor, alias, spec_or_none
from anyshard._torch import patches
from anyshard._torch.dispatching import Function


def _input_node(spec: Spec | None, requires_grad: bool) -> Function:
    def piece_of_input(x: Tensor) -> Tensor:
        own = spec_or_none(x)
        if own and not (spec and _facts(own) == _facts(spec)):
            traced = spec.layout if spec else "a plain tensor"
            raise ValueError(
                f"this graph was traced for {traced} with its strides, not {own.layout}"
            )
        if x.requires_grad and torch.is_grad_enabled() and not requires_grad:
            raise RuntimeError(
                "this graph was traced for an input that needs no gradient, so it lacks the "
                "collectives that a backward needs. Trace it on an input that requires grad."
            )
        return x.to_local(grad="local") if type(x) is ShardedTensor else x

    return piece_of_input


def _facts(spec: Spec) -> tuple[Any, ...]:
    return spec.mesh, spec.shape, spec.parts, spec.strides, spec.seams


def _output_node(spec: Spec) -> Function:
    def sharded_output(piece: Tensor) -> ShardedTensor:
        if list(piece.shape) != spec.local_shape():
            raise RuntimeError(f"this graph was traced for a result of shape {spec.shape}")
        return origins.adopted(alias(piece), spec, "a traced graph")

    return sharded_output


on_first_mesh.append(
    lambda: patches.follow_make_fx(ShardedTensor, spec_or_none, _input_node, _output_node)
)
