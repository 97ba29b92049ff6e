"""Runs an unmodified pretrained model on one input that is cut in space or time, and checks its
outputs and gradients against one process.

    python examples/space_and_sequence.py image               # ResNet-50, the height on 3 ranks
    python examples/space_and_sequence.py image --mesh 2 2    # the height and the width
    python examples/space_and_sequence.py audio               # wav2vec 2.0, the time on 3 ranks
    python examples/space_and_sequence.py text                # SmolLM2, in zigzag on 3 ranks
    python examples/space_and_sequence.py text --mesh 3 2     # and its heads on 2
"""

import argparse
import math
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import anyshard
from anyshard import Replicate, Shard

Outcome = dict[str, Tensor]


def image(size: int, mesh: DeviceMesh | None) -> tuple[Any, Any]:
    """In training, so the batch norms take their statistics over all ranks. That is in float64:
    rounding in float32 moves these gradients by 1%, on one process too."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    pixels = torch.randn(1, 3, size, size, dtype=torch.float64)
    if mesh:
        pixels = anyshard.distribute(pixels, mesh, [Shard(2), Shard(3)][: mesh.ndim])
    return model, model.double().train()(pixels, labels=torch.tensor([281]))


def audio(seconds: int, mesh: DeviceMesh | None) -> tuple[Any, Any]:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    time = torch.arange(16_000 * seconds + 1) / 16_000
    samples = (torch.sin(900 * time + 40 * torch.sin(7 * time)) + torch.randn(len(time)) / 4)[None]
    if mesh:
        samples = anyshard.distribute(samples, mesh, [Shard(1)] * mesh.ndim)
    output = model(samples)
    output.loss = -output.logits.log_softmax(-1).mean()
    return model, output


def text(length: int, mesh: DeviceMesh | None) -> tuple[Any, Any]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if mesh and mesh.ndim == 2:  # this cuts the weights along the mesh's last dimension
        model = anyshard.models.load(name, mesh, dtype=torch.float32)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sample = Path(__file__).with_name("sample.txt").read_text(encoding="utf-8")
    words = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(sample))
    tokens = words[torch.arange(length) % len(words)][None]
    if mesh:
        zigzag = anyshard.sequence.balance(1, [length], mesh.size(0), causal=True)
        tokens = anyshard.distribute(tokens, mesh, [zigzag, Replicate()][: mesh.ndim])
    return model, model(tokens, labels=tokens, use_cache=False)


INPUTS = {"image": (image, 301), "audio": (audio, 30), "text": (text, 509)}


def outcome(kind: str, size: int, shape: list[int] | None) -> Outcome:
    """The logits, the loss and every gradient. Of a mesh's ranks, only the first gives them."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)  # for the input, and any weight that the checkpoint lacks
    mesh = dist.init_device_mesh("cpu", tuple(shape)) if shape else None
    with warnings.catch_warnings(action="error", category=anyshard.GatherWarning):
        model, output = INPUTS[kind][0](size, mesh)
        output.loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    found |= {"logits": output.logits.detach(), "loss": output.loss.detach()}
    return anyshard.full_state_dict(found, group_dst=0) if mesh else found


def differences(actual: Outcome, expected: Outcome) -> dict[str, float]:
    """Each relative to the norm of what is expected."""
    assert actual.keys() == expected.keys()
    parts = {"logits": ["logits"], "loss": ["loss"], "gradients": list(expected)[:-2]}
    return {
        part: math.hypot(*((actual[name] - expected[name]).norm() for name in names))
        / math.hypot(*(expected[name].norm() for name in names))
        for part, names in parts.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("kind", choices=INPUTS)
    parser.add_argument(
        "--mesh", type=int, nargs="+", default=[3], help="one or two numbers of ranks"
    )
    parser.add_argument("--size", type=int, help="pixels a side, seconds or tokens")
    args = parser.parse_args()
    size = INPUTS[args.kind][1] if args.size is None else args.size
    if len(args.mesh) > 2 or min(*args.mesh, size) < 1:
        parser.error("--mesh takes one or two positive numbers, and --size one")
    expected = outcome(args.kind, size, None)
    actual = anyshard.spawn(outcome, math.prod(args.mesh), args.kind, size, args.mesh)[0]
    found = differences(actual, expected)
    for part, difference in found.items():
        print(f"{part:10} differ from one process by {difference:.1e}")
    if not all(difference < 1e-3 for difference in found.values()):
        raise SystemExit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
