"""Pre-trains a small GPT on documents of mixed lengths, on a 2 x 2 mesh, and checks it against one
process. Each copy of the model takes its own number of documents, with no padding.

    python examples/pretrain.py
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import anyshard
from anyshard import models

VOCABULARY, WIDTH, HEADS, LONGEST = 101, 48, 3, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        parts = self.qkv(self.first_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks, self.norm = nn.ModuleList(Block() for _ in range(2)), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, ids: Tensor) -> Any:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def loss_of(model: nn.Module, document: Tensor) -> Tensor:
    return F.cross_entropy(model(document[None, :-1])[0], document[1:])


def documents_of(step: int) -> list[Tensor]:
    """Each counts up by threes, which the model can learn."""
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(2, LONGEST, (2 + step % 4,), generator=generator).tolist()
    return [(7 * length + 3 * torch.arange(length)) % VOCABULARY for length in lengths]


def dealt(documents: list[Tensor], copies: int) -> list[list[Tensor]]:
    """The longest first, each to the copy that has the fewest tokens."""
    shares: list[list[Tensor]] = [[] for _ in range(copies)]
    for document in sorted(documents, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(document)
    return shares


def main(steps: int = 30) -> tuple[float, float, float]:
    """Gives the first loss, the last, and the largest difference from one process."""
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = GPT().double()
    reference = copy.deepcopy(model)
    models.shard(model, mesh, parallel=("data", "tensor"), example_inputs=(torch.arange(9)[None],))
    reference.load_state_dict(anyshard.full_state_dict(model))
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in (model, reference)]
    losses, difference = [], 0.0
    for number in range(steps):
        documents = documents_of(number)
        with anyshard.accumulate(model) as step:
            for document in dealt(documents, 2)[mesh.get_local_rank("data")]:
                step.backward(loss_of(model, document), weight=len(document) - 1)

        tokens = sum(len(each) - 1 for each in documents)
        loss = (
            torch.stack([loss_of(reference, each) * (len(each) - 1) for each in documents]).sum()
            / tokens
        )
        loss.backward()

        for each, optimizer in zip((model, reference), optimizers, strict=True):
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(step.loss.item())
        difference = max(difference, abs(losses[-1] - loss.item()))
    for name, weight in anyshard.full_state_dict(model).items():
        difference = max(difference, (weight - reference.get_parameter(name)).abs().max().item())
    assert difference < 1e-6, difference
    if dist.get_rank() == 0:
        print(f"loss {losses[0]:.2f} to {losses[-1]:.2f}, within {difference:.0e} of one process")
    return losses[0], losses[-1], difference


if __name__ == "__main__":
    anyshard.spawn(main, 4)
