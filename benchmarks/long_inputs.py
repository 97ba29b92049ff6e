"""One large image, or one long sequence, on several ranks against one process."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import anyshard
from anyshard import Shard, comm, sequence
from growth import forget_peak, resident
from timing import Contender, Row, compare

SIDE, TOKENS, HEADS, WIDTH = 1021, 8191, 3, 64
DOCUMENTS = [97, 5003, 311, 1200, 45, 640, 29, 866]
ALONE = "one process, one thread"


@functools.cache
def _mesh() -> Any:
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def _alone(step: Contender, threads: int = 1) -> Contender:
    """The first rank runs it, while the others sleep in their next call."""

    def run() -> Any:
        if dist.get_rank() == 0:
            torch.set_num_threads(threads)
            result = step()
            torch.set_num_threads(1)
            return result

    return run


def _check(ours: Contender, alone: Contender, tolerance: float) -> None:
    """Each tensor may be off by `tolerance` times its norm."""
    actual = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in ours()]
    for a, b in zip(actual, _alone(alone)() or actual, strict=True):
        assert (a - b).norm() <= tolerance * b.norm(), ((a - b).norm(), b.norm())


@functools.cache
def _pretrained() -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def resnet(side: int, *, sharded: bool, training: bool = True, **layout: Any) -> Contender:
    model = copy.deepcopy(_pretrained()).train(training).to(**layout or {"device": "cpu"})
    pixels = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    pixels = anyshard.distribute(pixels, _mesh(), [Shard(2)]) if sharded else pixels.clone(**layout)

    def step() -> tuple[Tensor, Tensor]:
        output = model(pixels, labels=torch.tensor([281]))
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        return output.logits.detach(), gradients[0]

    return step


def resnet_time() -> Iterator[Row]:
    for training in (True, False):
        make = functools.partial(resnet, SIDE, training=training)
        ours, plain = make(sharded=True), make(sharded=False)
        # In training, float32 rounding alone moves the first layer's gradient by about 1%.
        _check(ours, plain, 0.05 if training else 0.005)
        peers = {
            ALONE: _alone(plain),
            f"{ALONE}, channels last": _alone(
                make(sharded=False, memory_format=torch.channels_last)
            ),
            "one process, two threads": _alone(plain, 2),
        }
        work = f"ResNet-50, {SIDE:,} x {SIDE:,}, {'training' if training else 'frozen norms'}"
        yield from compare(work, ours, {}, {ALONE: 1.7}, limits=peers, rounds=5)


def interpolation_time() -> Iterator[Row]:
    whole = torch.randn(1, 32, 511, 511, generator=torch.Generator().manual_seed(0))
    piece = anyshard.distribute(whole, _mesh(), [Shard(2)])

    def step(x: Tensor, mode: str) -> tuple[Tensor, ...]:
        y = F.interpolate(x.requires_grad_(), scale_factor=2, mode=mode)
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    for mode in ("nearest", "bilinear"):
        ours, plain = (functools.partial(step, x, mode) for x in (piece, whole))
        _check(ours, plain, 1e-6)
        yield from compare(
            f"{mode} x 2, 32 x 511 x 511", ours, {}, limits={ALONE: _alone(plain)}, rounds=5
        )


def _attention(tokens: int, shard: Shard | None, attend: Callable[..., Tensor]) -> Contender:
    """The query, key, value and the result's gradient are made within a step, as activations are."""
    whole = torch.randn(4, 1, HEADS, tokens, WIDTH, generator=torch.Generator().manual_seed(0))
    kept = [
        anyshard.distribute(x, _mesh(), [shard], src_data_rank=None) if shard else x for x in whole
    ]

    def step() -> tuple[Tensor, ...]:
        inputs = [x.clone().requires_grad_() for x in kept[:3]]
        y = attend(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, kept[3].clone())

    return step


_causal = functools.partial(F.scaled_dot_product_attention, is_causal=True)


def _zigzag(tokens: int) -> Shard:
    return sequence.balance(2, [tokens], dist.get_world_size(), causal=True)


def attention_time() -> Iterator[Row]:
    def gathering_keys(q: Any, k: Any, v: Any) -> Tensor:
        return _causal(q, *(x.redistribute([anyshard.Replicate()]) for x in (k, v)))

    ours, plain = _attention(TOKENS, _zigzag(TOKENS), _causal), _attention(TOKENS, None, _causal)
    _check(ours, plain, 1e-5)
    peers = {
        "an even split": _attention(TOKENS, Shard(2), _causal),
        "gathering the keys": _attention(TOKENS, _zigzag(TOKENS), gathering_keys),
    }
    for peer in peers.values():
        _check(peer, plain, 1e-5)
    peers = {ALONE: _alone(plain), "one process, two threads": _alone(plain, 2), **peers}
    yield from compare(f"causal attention, {TOKENS:,} tokens", ours, {}, {ALONE: 1.7}, limits=peers)


def documents_time() -> Iterator[Row]:
    def one_by_one(*inputs: Tensor) -> Tensor:
        return torch.cat(list(map(_causal, *(x.split(DOCUMENTS, 2) for x in inputs))), 2)

    packed = functools.partial(sequence.attention, documents=DOCUMENTS, causal=True)
    balanced = sequence.balance(2, DOCUMENTS, dist.get_world_size(), causal=True)
    ours, even = (_attention(TOKENS, shard, packed) for shard in (balanced, Shard(2)))
    plain = _attention(TOKENS, None, one_by_one)
    _check(ours, plain, 1e-5)
    _check(even, plain, 1e-5)
    peers = {"an even split": even, f"{ALONE}, a document at a time": _alone(plain)}
    yield from compare(
        f"{len(DOCUMENTS)} packed documents, {TOKENS:,} tokens", ours, {}, limits=peers
    )


def growth(step: Contender) -> int:
    """The most that the step adds to any rank's resident memory."""
    forget_peak()
    before = resident("VmRSS")
    step()
    grown = torch.tensor(resident("VmHWM") - before)
    dist.barrier()
    return int(comm.all_reduce(grown, "max"))


def _memory(work: str, ours: Contender, plain: Callable[[], Contender], most: float | None) -> Row:
    alone = _alone(plain() if dist.get_rank() == 0 else lambda: None)
    work = f"{work}, a rank of {dist.get_world_size()}"
    return Row(work, "one process", growth(ours), growth(alone), most and 1 / most, "bytes")


def _memories(side: int, tokens: int, most: tuple[float | None, float | None]) -> Iterator[Row]:
    plain_resnet = functools.partial(resnet, side, sharded=False)
    yield _memory(
        f"ResNet-50, {side:,} x {side:,}", resnet(side, sharded=True), plain_resnet, most[0]
    )
    ours = _attention(tokens, _zigzag(tokens), _causal)
    work = f"causal attention, {tokens:,} tokens"
    yield _memory(work, ours, lambda: _attention(tokens, None, _causal), most[1])


def memory() -> Iterator[Row]:
    """A first pass loads the kernels, whose code would count as growth."""
    most = {2: (0.6, 0.75), 8: (None, 0.25)}.get(dist.get_world_size(), (None, None))
    list(_memories(SIDE, TOKENS, most))
    yield from _memories(SIDE, TOKENS, most)


def tenfold_memory() -> Iterator[Row]:
    """Ten times the pixels, and the tokens. Each side of the comparison needs about 18 GiB."""
    list(_memories(SIDE // 4, TOKENS, (None, None)))
    yield from _memories(3229, 10 * TOKENS + 9, (None, None))
