"""The functions that only some releases of PyTorch have, as the table of rules names them."""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def _those_in(owner: object, prefix: str, names: str) -> str:
    return " ".join(prefix + name for name in names.split() if hasattr(owner, name))


CONST_DATA_PTR = _those_in(torch.Tensor, "", "const_data_ptr")
LINEAR_CROSS_ENTROPY = _those_in(F, "F.", "linear_cross_entropy")
SINGLE_COLLECTIVES = _those_in(dist, "distributed.", "all_gather_single reduce_scatter_single")
