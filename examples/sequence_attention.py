"""Attention that swaps an uneven shard of the sequence for an uneven shard of the heads, and back."""

import torch
import torch.nn.functional as F

import anyshard
from anyshard import comm

SEQUENCE = [9, 2, 6]
HEADS = [3, 2, 2]


def main() -> float:
    torch.manual_seed(0)
    qkv = torch.randn(3, sum(HEADS), sum(SEQUENCE), 16, requires_grad=True)
    mine = comm.split(qkv, -2, sizes=SEQUENCE)  # all the heads, of some of the positions

    q, k, v = comm.all_to_all(mine, -3, -2, sizes=HEADS)  # some heads, of all the positions
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    y = comm.all_to_all(attended, -2, -3, sizes=SEQUENCE)
    (gradient,) = torch.autograd.grad(y.square().sum(), qkv)

    alone = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
    (expected,) = torch.autograd.grad(alone.square().sum(), qkv)
    differences = [comm.all_gather(y, -2) - alone, gradient - expected]
    return max(difference.abs().max().item() for difference in differences)


if __name__ == "__main__":
    print("largest difference from one process:", max(anyshard.spawn(main, len(HEADS))))
