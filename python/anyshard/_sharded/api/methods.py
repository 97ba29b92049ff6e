"""The rows for calls that are no operations on values: autograd, memory, files and layouts."""

from anyshard._sharded import storage
from anyshard._sharded.api import distribute
from anyshard._sharded.interop import bypasses, checkpoint, dtensor, gradients, memory, node_hooks
from anyshard._sharded.rules.engine.rows import Row, direct, each
from anyshard._torch.dispatching import Function


def _method(name: str, body: Function) -> Row:
    return direct(f"ShardedTensor.{name}", lambda _, *args: body(*args))


# fmt: off
_COLLECTIVES = [
    "all_gather", "all_gather_coalesced", "all_gather_into_tensor", "all_gather_single", "all_reduce",
    "all_reduce_coalesced", "all_to_all", "all_to_all_single", "broadcast", "gather", "irecv", "isend",
    "recv", "reduce", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor", "scatter",
    "send",
]
# fmt: on

TABLE = [
    direct(["Tensor.grad", "Tensor._grad"], gradients.get_grad),
    direct(["Tensor.grad=", "Tensor._grad="], gradients.set_grad),
    direct("Tensor.register_hook", gradients.register_hook),
    direct(["Tensor.backward", "autograd.backward"], gradients.backward),
    direct("autograd.grad", gradients.grad),
    direct("Tensor.retain_grad", gradients.retain_grad),
    direct("Tensor.grad_fn", node_hooks.grad_fn),
    direct(["data_ptr", "const_data_ptr"], memory.address),
    direct(["untyped_storage", "Tensor.storage"], memory.storage),
    direct(["Tensor.numpy", "Tensor.__array__"], memory.as_array),
    direct(["Tensor.__dlpack__", "Tensor.__dlpack_device__"], memory.export),
    direct("Tensor.data=", memory.assign_data),
    direct(each("distributed.{}", _COLLECTIVES), bypasses.collective),
    _method("full_tensor", distribute.full_tensor),
    _method("to_local", distribute.to_local),
    _method("redistribute", distribute.redistribute),
    _method("set_", memory.set_),
    _method("to_dtensor", dtensor.to_dtensor),
    _method("__deepcopy__", storage.deep_copy),
    _method("__copy__", storage.shallow_copy),
    _method("__reduce_ex__", storage.pickled),
    _method("__create_write_items__", checkpoint.write_items),
    _method("__create_chunk_list__", checkpoint.chunks_to_load),
    _method("__get_tensor_shard__", checkpoint.chunk_at),
]
