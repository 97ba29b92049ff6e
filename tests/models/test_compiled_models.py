"""The usual ways to compile a model from `anyshard.models`, and `generate` with a static cache."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import anyshard
import gpus
import jobs
import model_census
import pool
from anyshard import MismatchError, ShardedTensor
from compiling import Counting, compiled, counting_repeats
from pool import GPU, on_device, on_ranks, seed_apart
from small_models import assert_same_step, sample, sharded_copy, small_model, with_lora

models = pytest.importorskip("anyshard.models")  # which needs accelerate
jobs.preload("anyshard.models", "small_models", "peft", "torch._inductor.compile_fx")
pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:.* stay replicated")]
IDS = torch.randint(5, 100, (2, 9), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


def both(group, name="LlamaForCausalLM", **changes):
    plain = small_model(name, **changes)
    model = sharded_copy(group, plain)
    seed_apart()
    return model, plain.to(pool.device())


def in_place(model, **options):
    model.compile(**options)
    return model


def its_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


WAYS = {
    "anyshard.compile": anyshard.compile,
    "torch.compile": torch.compile,
    "model.compile": in_place,
    "its forward": its_forward,
    "within a function": lambda model, **options: torch.compile(lambda **x: model(**x), **options),
}


@pytest.mark.parametrize("way", WAYS)
@on_ranks(3, transports=["shm"])
def test_each_way_gives_one_graph_of_the_whole_step(group, way):
    (model, plain), backend = both(group, num_hidden_layers=1), Counting("eager")
    fast = WAYS[way](model, backend=backend, fullgraph=True)
    for ids in (IDS, IDS.flip(1)):
        assert_same_step(model, plain, {"input_ids": ids, "labels": ids}, through=fast)
    assert (len(backend.graphs), backend.runs) == (1, 2)
    assert type(fast(input_ids=IDS, labels=IDS).loss) is torch.Tensor
    with pytest.raises(MismatchError, match="embedding"):
        fast(input_ids=IDS + group.rank(), labels=IDS)


@pytest.mark.parametrize("way", ["torch.compile", "within a function"])
@on_ranks(2, transports=["shm"])
def test_training_with_dropout_checkpointing_and_a_new_adapter(group, way):
    model = with_lora(
        both(group, "GPT2LMHeadModel", n_layer=1)[0], lora_dropout=0.1, fan_in_fan_out=True
    ).train()
    model.gradient_checkpointing_enable()
    backend = Counting()
    fast = WAYS[way](model, backend=backend)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.02)
    losses = []
    for _ in range(12):
        losses.append(fast(input_ids=IDS, labels=IDS, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.2 and "anyshard.all_reduce.default" in backend.operators()
    anyshard.full_state_dict(model.state_dict())  # which raises if replicas have trained apart


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "MistralForCausalLM", "T5ForConditionalGeneration"]
)
@on_ranks(3, transports=["shm", GPU])
def test_a_static_cache_is_sharded_by_key_heads(group, name):
    model, plain = both(group, name, **{"sliding_window": 4} if "Mistral" in name else {})
    options = GREEDY | {
        "return_dict_in_generate": True,
        "cache_implementation": "static",
        "decoder_start_token_id": 0,
    }
    ours, theirs = (each.generate(on_device(IDS), **options) for each in (model, plain))
    assert_close(ours.sequences, theirs.sequences)
    caches = [
        next(x for x in each.values() if isinstance(x, transformers.Cache))
        for each in (ours, theirs)
    ]
    layers = [getattr(each, "self_attention_cache", each).layers[0] for each in caches]
    assert isinstance(layers[0].keys, ShardedTensor) and layers[0].keys.placements[0].dim == 1
    assert_close(layers[0].values.full_tensor(), layers[1].values, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", ["anyshard.compile", "torch.compile", "model.compile"])
@on_ranks(3, transports=["shm"])
def test_generate_decodes_through_the_compiled_step(group, way):
    (model, plain), backend = both(group, num_hidden_layers=1), Counting("eager")
    fast = WAYS[way](model, backend=backend, fullgraph=True)
    for length in range(2, 9):
        assert_close(*(each.generate(IDS[:, :length], **GREEDY) for each in (fast, plain)))
    if way == "model.compile":  # which compiles the prompt's pass too, as it does in torch
        assert (len(backend.graphs), backend.runs) == (3, 7 * 6)
    else:
        assert (len(backend.graphs), backend.runs) == (1, 7 * 5)
        model.generate(IDS, **GREEDY)
        assert backend.runs == 7 * 5
    assert model.generation_config.cache_implementation is None


@on_ranks(2, transports=["shm"])
def test_other_ways_of_decoding(group):
    (model, plain), backend = both(group, num_hidden_layers=1), Counting("eager")
    fast, mask = (
        anyshard.compile(model, backend=backend),
        (torch.arange(9) >= torch.tensor([[0], [3]])).long(),
    )
    for options in (
        lambda: {"attention_mask": mask, "do_sample": True},
        lambda: {"num_beams": 2},
        lambda: {"cache_implementation": "dynamic"},
        lambda: {"past_key_values": transformers.StaticCache(plain.config, 20)},
        lambda: {"prefill_chunk_size": 4, "cache_implementation": "static"},
        lambda: {"prompt_lookup_num_tokens": 2, "inputs": IDS[:1].repeat(1, 2)},
    ):
        results, runs = [], backend.runs
        for each in (fast, plain):
            torch.manual_seed(0)
            results.append(each.generate(**{"inputs": IDS} | GREEDY | options()))
        assert_close(*results)
        assert backend.runs > runs
        torch.compiler.reset()


class Changing:
    """Changes the model at the fifth token, as a logits processor, a streamer or a hook."""

    def __init__(self, model):
        self.layer, self.count = model.model.layers[0].mlp, 0

    def put(self, _):
        self.count += 1
        if self.count == 5:
            self.layer.act_fn = torch.nn.Softplus()

    def end(self):
        pass

    def __call__(self, _, scores):
        self.put(scores)
        return scores


def changed_by(way, model):
    """Gives the options for `generate`."""
    change = Changing(model)
    if way == "a hook":
        model.register_forward_pre_hook(lambda *_: change.put(None))
        return {}
    return {"streamer": change} if way == "a streamer" else {"logits_processor": [change]}


LONGER = GREEDY | {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}


@on_ranks(2, transports=["shm"])
def test_generate_repeats_its_step_without_guards_where_nothing_can_change(group):
    (model, plain), backend = both(group, num_hidden_layers=1), Counting("eager")
    fast = anyshard.compile(model, backend=backend)
    for _ in range(2):
        with counting_repeats() as repeated:
            ours, theirs = (each.generate(IDS, **LONGER) for each in (fast, plain))
        assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
        assert repeated.call_count == 8 - 3  # all but the prompt and two steps
        for each in (model, plain):  # the next call must notice
            each.model.layers[0].mlp.act_fn = torch.nn.Softplus()
    seen = []
    model.model.norm.register_forward_hook(lambda *call: seen.append(call[2]))
    torch.compiler.reset()
    fast.generate(IDS, **LONGER)
    assert len(seen) == 8


@pytest.mark.parametrize("way", ["a processor", "a streamer", "a hook"])
@on_ranks(2, transports=["shm"])
def test_a_change_to_the_model_between_two_tokens_takes_effect(group, way):
    model, plain = both(group, num_hidden_layers=1)
    fast, unchanged = compiled(model, "eager"), plain.generate(IDS, **LONGER)
    ours = fast.generate(IDS, **LONGER, **changed_by(way, model))
    theirs = plain.generate(IDS, **LONGER, **changed_by(way, plain))
    assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
    assert (theirs.logits[-1] - unchanged.logits[-1]).abs().max() > 1e-3


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.long)], ids=str
)
@on_ranks(3, transports=["shm"])
def test_inductor_decodes_with_the_kernels_for_few_rows(group, dtype):
    model, plain = (
        each.to(dtype) for each in both(group, num_hidden_layers=1, attention_bias=True)
    )
    torch.compiler.reset()
    fast = anyshard.compile(model, fullgraph=True)
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 3}
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    ours, code = run_and_get_code(fast.generate, IDS, attention_mask=mask, **options)
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    assert_close(
        ours.logits,
        plain.generate(IDS, attention_mask=mask, **options).logits,
        rtol=0,
        atol=tolerance,
    )
    has_heads = model.model.layers[0].self_attn.k_proj.weight.to_local().numel() > 0
    assert "linear_of_few.direct" in code[0] and (
        not has_heads or "attention_of_one.direct" in code[0]
    )


def decoding_step(group):
    model, plain = both(group)
    torch.compiler.reset()
    fast = anyshard.compile(model, backend="aot_eager", fullgraph=True)
    caches = [transformers.StaticCache(plain.config, 32) for _ in range(2)]
    tokens = [on_device(IDS[:, -1:].clone()) for _ in range(2)]

    @torch.no_grad()
    def step(each, i):
        token = each(tokens[i], past_key_values=caches[i]).logits.argmax(-1)
        tokens[i].copy_(token.to_local() if isinstance(token, ShardedTensor) else token)

    with torch.no_grad():
        for each, cache in zip((model, plain), caches, strict=True):
            each(on_device(IDS[:, :-1]), past_key_values=cache)
    return lambda: step(fast, 0), lambda: step(plain, 1), tokens


@gpus.needs_nccl
@on_ranks(3, transports=[GPU, pool.ACROSS_HOSTS[1]])
def test_a_compiled_step_of_decoding_never_waits_for_the_device(group):
    ours, theirs, tokens = decoding_step(group)
    ours()
    with gpus.counting_waits() as waits:
        for _ in range(3):
            ours()
        assert waits() == 0
    for _ in range(4):
        theirs()
    assert_close(*tokens)


@pytest.mark.cuda
@gpus.needs_nccl
@on_ranks(2, transports=[GPU])
def test_a_cuda_graph_replays_that_step_with_its_collectives(group):
    ours, theirs, tokens = decoding_step(group)
    ours()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        ours()
    for _ in range(3):
        graph.replay()
    for _ in range(4):
        theirs()
    assert_close(*tokens)


@pytest.mark.parametrize(
    "name", ["MixtralForCausalLM", pytest.param("MambaForCausalLM", marks=pytest.mark.long)]
)
def test_a_sample_of_the_census(name):
    outcome = model_census.outcome_of(name, "shm", is_compiled=True)
    if outcome[0] == "not built":
        pytest.skip("these releases do not compile it unsharded either")
    assert outcome == ("matches", "")


START = """
import torch, anyshard

def main():
    from anyshard._compile import progress
    progress._QUIET = 0.05
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    x = anyshard.distribute(torch.ones(5), mesh, [anyshard.Shard(0)]).requires_grad_()
    anyshard.compile(lambda x: x.softmax(0)[1:].sum(), fullgraph=True)(x).backward()
    return torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]

if __name__ == "__main__":
    print(anyshard.spawn(main, 2))
"""


@pytest.mark.long
def test_one_rank_shows_progress_and_a_second_start_reads_the_cache(tmp_path):
    (script := tmp_path / "start.py").write_text(START)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (
        subprocess.run(
            [sys.executable, script], env=environment, capture_output=True, text=True, check=True
        )
        for _ in range(2)
    )
    assert (first.stdout, second.stdout) == ("[0, 0]\n", "[1, 1]\n")
    assert first.stderr.count("anyshard: compiling a graph") == 1


@on_ranks(2, transports=["shm"])
def test_a_copy_of_a_compiled_model_is_a_model_of_its_own(group):
    model, plain = both(group, num_hidden_layers=1)
    fast = anyshard.compile(model, backend="eager")
    fast.generate(IDS, **GREEDY)
    twin = copy.deepcopy(fast)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    assert_close(twin(**sample(plain)).loss, plain(**sample(plain)).loss)
    assert_close(*(each.generate(IDS, **GREEDY) for each in (twin, plain)))
