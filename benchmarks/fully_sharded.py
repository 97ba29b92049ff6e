"""Fully sharded training against FSDP2, Muon, and the job "sequence"."""

import copy
import ctypes
import functools
import gc
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed import fsdp

import anyshard
from anyshard import comm, models
from llama import NAME, ONE_THREAD, alone
from long_inputs import growth
from timing import Contender, Row, compare

FSDP2, ON_GLOO, IN_ROUNDS = "FSDP2 on anyshard's backend", "FSDP2 on Gloo", "anyshard, in rounds"
ROWS, TOKENS = 2, 64
DOCUMENTS = (3000, 130, 1500, 60, 900, 400, 1700, 502)  # 8,192 tokens


@functools.cache
def _mesh(backend: str = "anyshard") -> dist.DeviceMesh:
    return dist.DeviceMesh.from_group(dist.new_group(backend=backend), "cpu")


def _gpt(layers: int = 6) -> Any:
    """DistilGPT2, without dropout. More than its six layers repeat them."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    blocks = model.transformer.h
    blocks.extend(copy.deepcopy(blocks[i % 6]) for i in range(layers - 6))
    model.config.use_cache, model.config.n_layer, model.loss_type = False, layers, "ForCausalLM"
    return copy.deepcopy(model)  # which no longer maps the checkpoint's file


def _theirs(model: Any, backend: str = "anyshard") -> Any:
    for module in (*model.transformer.h, model):
        fsdp.fully_shard(module, mesh=_mesh(backend))
    return model


def _batch(rows: int, length: int) -> Tensor:
    return torch.randint(50_257, (rows, length), generator=torch.manual_seed(dist.get_rank()))


def _stepping(model: Any, backward: Callable[[], Tensor]) -> Contender:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> Tensor:
        loss = backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step()  # so that the loss that is compared depends on the gradients' reduction
    return step


def _plain_step(model: Any, batches: Sequence[Tensor]) -> Contender:
    """Each pass is weighted by its tokens. All ranks have as many in all."""
    counts = [x[:, 1:].numel() for x in batches]

    def backward() -> Tensor:
        total = torch.zeros(())
        for x, count in zip(batches, counts, strict=True):
            loss = model(x, labels=x).loss * (count / sum(counts))
            loss.backward()
            total += loss.detach()
        return comm.all_reduce(total, "avg")

    return _stepping(model, backward)


def _accumulating(model: Any, batches: Sequence[Tensor]) -> Contender:
    def backward() -> Tensor:
        with anyshard.accumulate(model) as step:
            for x in batches:
                step.backward(model(x, labels=x).loss, x[:, 1:].numel())
        return step.loss

    return _stepping(model, backward)


def _in_rounds(step: Contender) -> Contender:
    def deterministic() -> Any:
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(True)
        try:
            return step()
        finally:
            torch.use_deterministic_algorithms(False)

    return deterministic


def _ours(model: Any, **options: Any) -> Any:
    """On a group of its own, since a session serves all the modules of its group."""
    return anyshard.fully_shard(model, _mesh.__wrapped__(), **options)


def equal_batches() -> Iterator[Row]:
    batches = [_batch(ROWS, TOKENS)]
    peers = {
        FSDP2: _plain_step(_theirs(_gpt()), batches),
        ON_GLOO: _plain_step(_theirs(_gpt(), "gloo"), batches),
        IN_ROUNDS: _in_rounds(_plain_step(_ours(_gpt()), batches)),
    }
    work, ours = f"DistilGPT2, {ROWS} x {TOKENS} tokens a rank", _plain_step(_ours(_gpt()), batches)
    yield from compare(work, ours, peers, {FSDP2: 1.2, ON_GLOO: 1.8}, tolerance=1e-4, rounds=7)


def tenfold() -> Iterator[Row]:
    """One after the other, since each side needs about 10 GiB."""
    batches, results = [_batch(ROWS, TOKENS)], []
    for wrap in (_ours, _theirs):
        step = _plain_step(wrap(_gpt(60)), batches)
        runs = [_once(step) for _ in range(3)]
        results.append((runs[0][0], statistics.median(seconds for _, seconds, _ in runs)))
        del step
        _free_memory()
    (loss, ours), (expected, theirs) = results
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
    yield Row(f"DistilGPT2, 60 layers, {ROWS} x {TOKENS} tokens a rank", FSDP2, ours, theirs)


def unequal_passes() -> Iterator[Row]:
    batches = [_batch(ROWS, 224), _batch(ROWS, 32)][:: -1 if dist.get_rank() else 1]
    ours = _accumulating(_ours(_gpt()), batches)
    peers = {FSDP2: _plain_step(_theirs(_gpt()), batches)}
    peers[IN_ROUNDS] = _in_rounds(_accumulating(_ours(_gpt()), batches))
    work = f"two passes, of {ROWS} x 224 and {ROWS} x 32 tokens, in opposite orders"
    yield from compare(work, ours, peers, {FSDP2: 1.4}, tolerance=1e-4, rounds=5)


def _slowed(model: Any, step: Contender) -> Contender:
    """On the second rank, each stretch of work is followed by a sleep of its own length."""
    latest = [0.0]

    def pause(*_: Any) -> None:
        time.sleep(time.thread_time() - latest[0])
        latest[0] = time.thread_time()

    def pause_in_backward(_: Any, __: Any, result: Any) -> None:
        pause()
        (result[0] if isinstance(result, tuple) else result).register_hook(pause)

    def slow_step() -> Any:
        latest[0] = time.thread_time()
        loss = step()
        pause()
        return loss

    if dist.get_rank() == 0:
        return step
    for module in (model.transformer.wte, *model.transformer.h, model.lm_head):
        module.register_forward_hook(pause_in_backward)
    return slow_step


def slow_rank() -> Iterator[Row]:
    """A rank's own throughput is that of the same step while the other makes no pass."""
    counts, model = (4, 2), _ours(_gpt(), shares=(2, 1))
    own, batches = [_batch(ROWS, TOKENS)] * counts[dist.get_rank()], list[Tensor]()
    step = _slowed(model, _accumulating(model, batches))

    def with_passes_on(*ranks: int) -> Any:
        batches[:] = own if dist.get_rank() in ranks else []
        return step()

    limits: dict[str, Contender] = {
        str(rank): functools.partial(with_passes_on, rank) for rank in range(2)
    }
    rows = compare("", functools.partial(with_passes_on, 0, 1), {}, limits=limits, rounds=9)
    rate = sum(count / row.theirs for count, row in zip(counts, rows, strict=True))
    work = f"a rank at half speed, shares (2, 1), 4 and 2 passes of {ROWS} x {TOKENS} tokens"
    yield Row(work, "their summed throughput", rows[0].ours, sum(counts) / rate, 0.9)
    yield Row("the same", "the slower of the two alone", rows[0].ours, max(x.theirs for x in rows))


def muon() -> Iterator[Row]:
    def stepping(model: Any) -> Contender:
        x = torch.arange(TOKENS)[
            None
        ]  # on both ranks, so that their mean is one process's gradient
        model(x, labels=x).loss.backward()
        weights = [x for x in model.transformer.h.parameters() if x.dim() == 2]
        optimizer = torch.optim.Muon(weights)
        return lambda: optimizer.step() or weights[0].detach()

    ours, theirs = stepping(_ours(_gpt())), stepping(_gpt())
    first = theirs()
    assert torch.equal(ours().full_tensor(), first)
    limits = {ONE_THREAD: alone(theirs, 1, first), FSDP2: stepping(_theirs(_gpt()))}
    work = "Muon's step on DistilGPT2's blocks"
    yield from compare(work, ours, {}, {ONE_THREAD: 1.7}, limits=limits, rounds=5)


def _free_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _held() -> int:
    """This process's memory, with a page that ranks share divided among them."""
    text = Path("/proc/self/smaps_rollup").read_text()
    return sum(int(n) << 10 for n in re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text))


def _peak(make: Callable[[], Contender]) -> float:
    """The mean over the ranks of the most that each holds in two steps, sampled every 5 ms."""
    _free_memory()
    before, step, is_done = _held(), make(), threading.Event()
    gc.collect()
    dist.barrier()
    samples = [_held()]

    def sample() -> None:
        while not is_done.wait(0.005):
            samples.append(_held())

    (sampler := threading.Thread(target=sample)).start()
    for _ in range(2):
        step()
    is_done.set()
    sampler.join()
    return comm.all_reduce(torch.tensor(float(max(samples) - before)), "avg").item()


def memory() -> Iterator[Row]:
    batches = [_batch(ROWS, TOKENS)]
    _plain_step(_theirs(_gpt()), batches)  # the first use of torch's kernels takes memory too
    theirs = _peak(lambda: _plain_step(_theirs(_gpt()), batches))
    work = f"DistilGPT2 with AdamW, a rank of {dist.get_world_size()}"
    ours = _peak(lambda: _plain_step(_ours(_gpt()), batches))
    yield Row(work, FSDP2, ours, theirs, 1, "bytes")
    ours = _peak(lambda: _in_rounds(_plain_step(_ours(_gpt()), batches)))
    yield Row("the same, in rounds", FSDP2, ours, theirs, 1, "bytes")


def _packed_steps(documents: Sequence[int], model: Any, whole: Any) -> tuple[Contender, Contender]:
    """A step on the packed row, and one process's on a document at a time, with one backward."""
    ids = torch.randint(49_152, (1, sum(documents)), generator=torch.manual_seed(0))
    positions = torch.cat(list(map(torch.arange, documents)))[None]
    labels = ids.masked_fill(positions == 0, -100)

    def finished(module: nn.Module, loss: Tensor) -> Any:
        loss.backward()
        grad = module.get_parameter("model.layers.0.self_attn.k_proj.weight").grad
        module.zero_grad()
        return loss.detach(), grad

    def packed() -> Any:
        return finished(model, model(ids, position_ids=positions, labels=labels).loss)

    def one_by_one() -> Any:
        options = {"use_cache": False, "num_items_in_batch": (labels >= 0).sum()}
        losses = [whole(x, labels=x, **options).loss for x in ids.split(list(documents), 1)]
        return finished(whole, torch.stack(losses).sum())

    return packed, one_by_one if dist.get_rank() == 0 else lambda: None


def _once(step: Contender) -> tuple[Any, float, int]:
    """Its result, its seconds, and the most that it adds to a rank's memory."""
    results = []
    dist.barrier()
    start = time.perf_counter()
    grown = growth(lambda: results.append(step()))
    return results[0], time.perf_counter() - start, grown


def _long_context() -> tuple[Row, Row]:
    """A step takes minutes and about 15 GiB, so each side runs one, after a short one."""
    model = models.load(NAME, parallel="sequence", dtype=torch.float32)
    whole = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    for step in _packed_steps((40, 24), model, whole):
        step()
    results = []
    for step in _packed_steps(DOCUMENTS, model, whole):
        _free_memory()
        results.append(_once(step))
    ours, theirs = results
    for found, expected in zip(ours[0], theirs[0] or ours[0], strict=True):
        assert (found - expected).abs().max() <= 1e-3 * expected.abs().max()
    work = f"SmolLM2, {sum(DOCUMENTS):,} tokens in {len(DOCUMENTS)} documents"
    peer = f"{ONE_THREAD}, a document at a time"
    seconds = Row(work, peer, ours[1], theirs[1], 1.7)
    return seconds, Row(f"{work}, activations", peer, ours[2], theirs[2], 1 / 0.6, "bytes")


def long_context_time() -> Iterator[Row]:
    yield _long_context()[0]


def long_context_memory() -> Iterator[Row]:
    yield _long_context()[1]
