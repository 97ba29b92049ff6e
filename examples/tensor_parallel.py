"""Fine-tunes an unmodified `transformers` model with its heads, MLP and vocabulary all sharded.

    python examples/tensor_parallel.py --ranks 5 --save checkpoint
    python examples/tensor_parallel.py --ranks 2 --resume checkpoint
    python examples/tensor_parallel.py --ranks 4 --data-parallel 2
    python examples/tensor_parallel.py --model HuggingFaceTB/SmolLM2-135M-Instruct --ranks 4

The plan is derived from the model. The unsharded model runs afterwards, to compare with.
"""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh

import anyshard
from anyshard import Replicate, Shard
from gpt2_vocab_parallel import read_text

BATCH, LENGTH, PROMPT, NEW_TOKENS = 3, 16, 8, 12


def load(name: str, mesh: DeviceMesh | None = None) -> Any:
    """Cut along the mesh's last dimension, with any before it for the batch; or else unsharded."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Dropout stays off, so that the two runs can be compared.
    if mesh is None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return anyshard.models.load(name, mesh, dtype=torch.float32)


class Outcome(NamedTuple):
    losses: list[float]
    generated: list[int]
    first_step: int = 0


def fine_tune(
    model: Any, tokens: Tensor, args: argparse.Namespace, mesh: DeviceMesh | None
) -> Outcome:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    first = restore(model, optimizer, args.resume) if mesh and args.resume else 0
    losses = []
    for step in range(first, first + args.steps):
        starts = (step * BATCH + torch.arange(BATCH)) * LENGTH
        batch = tokens[(starts[:, None] + torch.arange(LENGTH + 1)) % len(tokens)]
        if mesh and mesh.ndim == 2:  # three rows do not split evenly, and need not
            batch = anyshard.distribute(batch, mesh, [Shard(0), Replicate()], src_data_rank=None)
        hidden = model.base_model(batch[:, :-1], use_cache=False)[0].flatten(0, 1)
        head, target = model.get_output_embeddings().weight, batch[:, 1:].flatten()
        if hasattr(F, "linear_cross_entropy"):  # torch 2.11 has none
            loss = F.linear_cross_entropy(hidden, head, target)
        else:
            loss = F.cross_entropy(F.linear(hidden, head), target)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if mesh and dist.get_rank() == 0:
            print(f"step {step + 1:3}  loss {losses[-1]:.5f}", flush=True)
    if mesh and args.save:
        weights, state = get_state_dict(model, optimizer)
        progress = {"model": weights, "optimizer": state, "step": first + args.steps}
        dcp.save(progress, checkpoint_id=args.save)
    prompt = tokens[None, :PROMPT]
    generated = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    return Outcome(losses, generated[0].tolist(), first)


def restore(model: Any, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    weights, state = get_state_dict(model, optimizer)
    progress: dict[str, Any] = {"model": weights, "optimizer": state, "step": 0}
    dcp.load(progress, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=progress["optimizer"]
    )
    return int(progress["step"])


def on_rank(tokens: Tensor, args: argparse.Namespace) -> Outcome:
    rows, ranks = args.data_parallel, dist.get_world_size()
    mesh = dist.init_device_mesh("cpu", (rows, ranks // rows) if rows > 1 else (ranks,))
    return fine_tune(load(args.model, mesh), tokens, args, mesh)


def compare(sharded: Outcome, tokens: Tensor, args: argparse.Namespace, tokenizer: Any) -> None:
    print(f"generated: {tokenizer.decode(sharded.generated)!r}")
    from_the_start = argparse.Namespace(**{**vars(args), "steps": sharded.first_step + args.steps})
    alone = fine_tune(load(args.model), tokens, from_the_start, None)
    pairs = zip(sharded.losses, alone.losses[sharded.first_step :], strict=True)
    difference = max((abs(ours - theirs) for ours, theirs in pairs), default=0.0)
    same = sharded.generated == alone.generated
    print(f"largest difference from the unsharded loss: {difference:.1e}")
    print(f"the unsharded model generates {'the same' if same else 'other'} tokens")
    if not (difference < 1e-3 and same):
        raise SystemExit("the sharded model strayed from the unsharded one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
    parser.add_argument("--ranks", type=int, default=5, help="under torchrun, that decides")
    parser.add_argument("--data-parallel", type=int, default=1, help="ways to split the batch")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", type=Path, help="a folder for a checkpoint")
    parser.add_argument("--resume", type=Path, help="a checkpoint, from any number of ranks")
    args = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", args.ranks))
    if min(ranks, args.data_parallel) < 1 or ranks % args.data_parallel or args.steps < 0:
        parser.error(
            "--ranks must be a positive multiple of --data-parallel, and --steps 0 or more"
        )
    if args.resume and not (args.resume / ".metadata").exists():
        parser.error(f"{args.resume} holds no checkpoint")
    try:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        tokens = torch.tensor(tokenizer.encode(read_text(args.text)))
    except ImportError as error:
        parser.error(f'{error}. Install it with: pip install ".[examples]"')
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        sharded = on_rank(tokens, args)
        dist.destroy_process_group()
    else:
        sharded = anyshard.spawn(on_rank, ranks, tokens, args)[0]
    if int(os.environ.get("RANK", 0)) == 0:
        compare(sharded, tokens, args, tokenizer)


if __name__ == "__main__":
    main()
