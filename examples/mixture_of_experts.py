"""Sends each token to its expert and back. One expert a rank, and the last gets no token."""

import torch
import torch.distributed as dist

import anyshard
from anyshard import comm

TOKENS = [4, 7, 2]


def main() -> float:
    torch.manual_seed(0)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    experts = torch.randn(ranks, 8, 8, requires_grad=True)
    tokens = torch.randn(sum(TOKENS), 8, requires_grad=True)
    routes = torch.randint(ranks - 1, (sum(TOKENS),))
    x, route = comm.split(tokens, sizes=TOKENS), routes.split(TOKENS)[rank]

    order = route.argsort(stable=True)
    counts = route.bincount(minlength=ranks).tolist()
    arrived, came_from = comm.all_to_all(x[order], sizes=counts, return_sizes=True)
    # The idle expert runs too, on no rows: that keeps its rank in the backward pass.
    computed = (arrived @ experts[rank]).tanh()
    y = comm.all_to_all(computed, sizes=came_from, recv_sizes=counts)[order.argsort()]
    got = torch.autograd.grad(y.square().sum(), [tokens, experts])

    alone = torch.einsum("ti,tio->to", tokens, experts[routes]).tanh()
    want = torch.autograd.grad(alone.square().sum(), [tokens, experts])
    differences = [y - alone.split(TOKENS)[rank], got[0] - want[0], got[1][rank] - want[1][rank]]
    return max(difference.abs().max().item() for difference in differences)


if __name__ == "__main__":
    print("largest difference from one process:", max(anyshard.spawn(main, len(TOKENS))))
