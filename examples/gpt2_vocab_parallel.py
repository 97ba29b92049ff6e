"""Scores and fine-tunes a pretrained language model whose vocabulary is sharded, with no padding.

    python examples/gpt2_vocab_parallel.py --ranks 3
    torchrun --nproc-per-node 3 examples/gpt2_vocab_parallel.py

Every rank runs the same transformer blocks. The tied embedding and head, nearly half of DistilGPT2's
weights, are cut into one piece a rank.
"""

import argparse
import codecs
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel
from tqdm import trange

import anyshard
from anyshard import comm, vocab

WINDOW = 256  # tokens in one forward pass


class VocabParallel(nn.Module):
    """Takes over a `transformers` language model, and keeps one piece of its vocabulary."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        table, ranks = model.get_input_embeddings().weight.detach(), dist.get_world_size()
        self.sizes = [len(piece) for piece in table.tensor_split(ranks)]
        self.table = nn.Parameter(comm.split(table, sizes=self.sizes))
        self.blocks = model.base_model
        self.blocks.set_input_embeddings(None)

    def hidden(self, tokens: Tensor) -> Tensor:
        embedded = vocab.embedding(tokens, self.table, sizes=self.sizes)
        states: Tensor = self.blocks(inputs_embeds=embedded[None], use_cache=False)[0]
        return states[0]

    def forward(self, tokens: Tensor) -> Tensor:
        # Head and loss together: not even this rank's logits exist whole.
        hidden = self.hidden(tokens[:-1])
        return vocab.linear_cross_entropy(hidden, self.table, tokens[1:], sizes=self.sizes)


def unsharded_loss(model: Any, tokens: Tensor) -> Tensor:
    return F.cross_entropy(model(tokens[None, :-1], use_cache=False).logits[0], tokens[1:])


@torch.no_grad()
def mean_loss(loss_of: Callable[[Tensor], Tensor], windows: list[Tensor]) -> float:
    total = sum(loss_of(window).item() * (len(window) - 1) for window in windows)
    return total / sum(len(window) - 1 for window in windows)


def compare(model: Any, windows: list[Tensor]) -> VocabParallel:
    """Shards `model`, and shows that its loss and gradients stay the same."""
    expected = mean_loss(lambda window: unsharded_loss(model, window), windows)
    unsharded_loss(model, windows[0]).backward()
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    table_gradient = gradients.pop(model.get_input_embeddings().weight)
    model.zero_grad()

    sharded = VocabParallel(model)
    loss = mean_loss(sharded, windows)
    with anyshard.trace() as trace:
        sharded(windows[0]).backward()
    gradients[sharded.table] = comm.split(table_gradient, sizes=sharded.sizes)
    differences = [(p.grad - g).abs().max() for p, g in gradients.items() if g is not None]
    difference = comm.all_reduce(torch.stack(differences).max(), "max")

    report("vocabulary", f"{sum(sharded.sizes):,} = {' + '.join(f'{n:,}' for n in sharded.sizes)}")
    report("perplexity", f"{math.exp(loss):.4f} sharded, {math.exp(expected):.4f} unsharded")
    report("loss difference", f"{abs(loss - expected):.1e}")
    report("largest gradient difference", f"{difference:.1e}")
    logit_bytes = 4 * (len(windows[0]) - 1) * (sum(sharded.sizes) - sharded.sizes[0])
    report(
        "bytes received in a step",
        f"{trace.received_bytes:,} in {len(trace.calls)} collectives "
        f"(gathering the logits would take {logit_bytes:,})",
    )
    if not abs(loss - expected) <= 1e-4:
        raise RuntimeError(f"the sharded loss is {loss}, but the unsharded one is {expected}")
    return sharded


def fine_tune(model: VocabParallel, windows: list[Tensor], steps: int) -> None:
    # Dropout stays off: the blocks must compute the same on every rank.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    bar = trange(steps, desc="fine-tuning", disable=dist.get_rank() != 0 or steps == 0)
    for step in bar:
        optimizer.zero_grad()
        loss = model(windows[step % len(windows)])
        loss.backward()
        optimizer.step()
        bar.set_postfix(loss=f"{loss.item():.3f}")
    report(f"perplexity after {steps} steps", f"{math.exp(mean_loss(model, windows)):.4f}")


@torch.no_grad()
def score_sentences(model: VocabParallel, sentences: list[Tensor], tokenizer: Any) -> None:
    """Each rank runs the blocks on its own sentences only, so all the lengths differ."""
    share = torch.arange(len(sentences)).tensor_split(dist.get_world_size())[dist.get_rank()]
    mine = [sentences[i] for i in share]

    # The head needs every rank's tokens, whatever their number. A rank with none passes None.
    def everyones(pieces: list[Tensor]) -> tuple[Tensor, list[int]]:
        whole, sizes = comm.all_gather(torch.cat(pieces) if pieces else None, return_sizes=True)
        return whole, sizes

    tokens, sizes = everyones([sentence[:-1] for sentence in mine])
    embedded = comm.split(vocab.embedding(tokens, model.table, sizes=model.sizes), sizes=sizes)
    inputs = embedded.split([len(sentence) - 1 for sentence in mine]) if mine else []
    hidden, _ = everyones([model.blocks(inputs_embeds=x[None])[0][0] for x in inputs])
    targets, _ = everyones([sentence[1:] for sentence in mine])
    scores = vocab.linear_log_probs(hidden, model.table, targets, sizes=model.sizes)

    report("sentence tokens on each rank", ", ".join(map(str, sizes)))
    per_sentence = scores.split([len(sentence) - 1 for sentence in sentences])
    for sentence, score in zip(sentences, per_sentence, strict=True):
        text = tokenizer.decode(sentence[1:]).strip()
        shown = text if len(text) <= 48 else text[:45] + "..."
        report(f"  {len(score):3} tokens, mean {score.mean():.2f}", shown)


def time_the_loss(model: VocabParallel, tokens: Tensor) -> None:
    # DTensor cuts as torch.chunk does, so both losses get the logits cut that way.
    with torch.no_grad():
        whole, target = comm.all_gather(model.hidden(tokens[:-1]) @ model.table.T, -1), tokens[1:]
    logits = comm.split(whole, -1).requires_grad_()
    sizes = comm.all_gather(torch.tensor(logits.shape[-1])).tolist()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))

    def ours() -> None:
        vocab.cross_entropy(logits, target, sizes=sizes).backward()

    def theirs() -> None:
        x = DTensor.from_local(logits, mesh, [Shard(1)], shape=whole.shape, stride=whole.stride())
        with loss_parallel():
            F.cross_entropy(x, target).backward()

    def milliseconds(step: Callable[[], None]) -> float:
        times = []
        for _ in range(5):
            logits.grad = None
            dist.barrier()
            start = time.perf_counter()
            step()
            times.append(1e3 * (time.perf_counter() - start))
        return float(comm.all_reduce(torch.tensor(times), "max").median())

    fast, slow = milliseconds(ours), milliseconds(theirs)
    report(
        "loss forward and backward",
        f"{fast:.1f} ms, and {slow:.1f} ms with DTensor's loss_parallel ({slow / fast:.1f}x)",
    )


def report(name: str, value: str) -> None:
    if dist.get_rank() == 0:
        print(f"{name:<30}{value}", flush=True)


def run(name: str, text: str, steps: int) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    head = model.get_output_embeddings()
    if head.weight is not model.get_input_embeddings().weight or head.bias is not None:
        raise ValueError(f"this example needs a head tied to the embedding, which {name} lacks")

    def encode(text: str) -> Tensor:
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return torch.tensor([start, *tokenizer.encode(text, add_special_tokens=False)])

    tokens = encode(text)
    width = min(WINDOW, model.config.max_position_embeddings)
    windows = [tokens[at : at + width + 1] for at in range(0, len(tokens) - 1, width)]
    sentences = [encode(s)[: width + 1] for s in re.split(r"(?<=[.!?])\s+|\n+", text)[:5]]

    report("model", f"{name}, on {len(tokens) - 1:,} tokens")
    report("ranks", f"{dist.get_world_size()}, over {comm.transport()}")
    sharded = compare(model, windows)
    fine_tune(sharded, windows, steps)
    score_sentences(sharded, sentences, tokenizer)
    time_the_loss(sharded, windows[0])


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 with its byte-order mark, with any kind of line ending."""
    utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = path.read_text("utf-16" if utf16 else "utf-8-sig").strip()
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if not text:
        raise ValueError(f"{path} has no text")
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--ranks", type=int, default=3, help="under torchrun, that decides")
    parser.add_argument("--steps", type=int, default=5, help="of fine-tuning")
    args = parser.parse_args()
    if args.ranks < 1 or args.steps < 0:
        parser.error("--ranks must be 1 or more, and --steps 0 or more")
    try:
        import transformers

        text = read_text(args.text)
        transformers.AutoConfig.from_pretrained(args.model)  # a wrong name fails once, and here
    except ImportError as error:
        parser.error(f'{error}. Install it with: pip install ".[examples]"')
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        run(args.model, text, args.steps)
        dist.destroy_process_group()
    else:
        anyshard.spawn(run, args.ranks, args.model, text, args.steps)


if __name__ == "__main__":
    main()
