"""Shards every causal language model class of `transformers` on 3 ranks, and compares each with
the unsharded model: make census OF=model_census ARGS="[--compiled] [CLASS ...]"
"""

import collections
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import anyshard
import gpus
import pool
from small_models import assert_same_step, held, sample, sharded_copy, small_config, small_model

RANKS, MOST_HELD, MOST_WEIGHTS = 3, 0.55, 30_000_000


def why_not_built(name):
    try:
        with torch.device("meta"):
            model_class = getattr(transformers, name)
            count = model_class(small_config(model_class.config_class)).num_parameters()
        if count > MOST_WEIGHTS:
            return f"it still has {count} weights"
        model = small_model(name)
        loss = model(**sample(model)).loss
        loss.backward()
        return None if loss.isfinite() else "its loss is not finite"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def on_rank(group, name):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    if reason := why_not_built(name):
        return "not built", reason
    plain = small_model(name)
    model = sharded_copy(group, plain)
    inputs = {key: pool.on_device(x) for key, x in sample(plain).items()}
    most = float(anyshard.comm.all_reduce(torch.tensor(held(model)), op="max", group=group))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", anyshard.GatherWarning)
        try:
            assert_same_step(model, plain.to(pool.device()), inputs)
        except AssertionError as error:
            return "wrong", str(error)
    gathers = sorted({str(each.message).split()[0] for each in caught})
    return "matches" if most <= MOST_HELD else "holds too much", f"{most:.2f} {' '.join(gathers)}"


def compiled_on_rank(group, name):
    """The step that is compared has other tokens and weights than the one that was compiled."""
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", anyshard.GatherWarning)
    if reason := why_not_built(name):
        return "not built", reason
    plain = small_model(name)
    model = sharded_copy(group, plain, shares=(2, 1))
    torch.compiler.reset()
    fast, inputs = anyshard.compile(model, backend="aot_eager", fullgraph=True), sample(plain)
    try:
        with warnings.catch_warnings(record=True) as caught:
            fast(**inputs)
        outcome = (
            "matches",
            " ".join({str(x.message) for x in caught if x.category is anyshard.GatherWarning}),
        )
    except Exception as error:
        if reason := why_torch_breaks(plain):
            return "not built", reason
        torch.compiler.reset()
        fast, outcome = anyshard.compile(model, backend="aot_eager"), ("breaks", str(error))
    with torch.no_grad():
        for weight in (*model.parameters(), *plain.parameters()):
            weight.mul_(0.9)
    inputs |= {key: inputs[key].flip(1) for key in ("input_ids", "labels")}
    try:
        assert_same_step(model, plain, inputs, through=fast)
    except AssertionError as error:
        return "wrong", str(error)
    except RuntimeError:
        if reason := why_torch_breaks(plain):
            return "not built", reason
        raise
    return outcome


def why_torch_breaks(model):
    torch.compiler.reset()
    try:
        torch.compile(model, backend="aot_eager", fullgraph=True)(**sample(model)).loss.backward()
    except Exception as error:
        return f"torch itself: {error}"
    return None


def outcome_of(name, transport, is_compiled):
    """The worst of the ranks' outcomes: "wrong" sorts last."""
    body, ranks = (compiled_on_rank, 2) if is_compiled else (on_rank, RANKS)
    return max(pool.run(body, ranks, transport, name=name))


def main():
    counts, transport = collections.Counter(), "gpu" if gpus.COUNT else "shm"
    names = [name for name in sys.argv[1:] if name != "--compiled"]
    for name in names or sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())):
        try:
            outcome, detail = outcome_of(name, transport, "--compiled" in sys.argv)
        except AssertionError as error:
            outcome, detail = "raises", str(error).strip().splitlines()[-1]
        counts[outcome] += 1
        print(f"{outcome:15} {name:45} {' '.join(detail.split())[:200]}", flush=True)
    built = counts.total() - counts["not built"]
    print(
        f"transformers {transformers.__version__}: {counts['matches']} of {built} match. {dict(counts)}"
    )
    sys.exit(counts["wrong"] > 0 or counts["matches"] < 0.9 * built)


if __name__ == "__main__":
    main()
