"""Continuous batching on ranks, against the plain model on each request alone."""

import collections
import random
import time
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import anyshard
import jobs
import pool
import quantized_checkpoints as written
from pool import mesh_of, on_ranks
from small_models import sharded_copy, small_model, with_lora

models = pytest.importorskip("anyshard.models")
pytest.importorskip("transformers", "5.27")
jobs.preload("anyshard.models", "small_models", "anyshard.models._serving.manager")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.* stay replicated", "error::anyshard.GatherWarning"
)
PROMPTS = [list(range(5, 16)), [9], [20, 21, 22, 23, 24], list(range(5, 14))]


def settings(**changes):
    small = {"page_size": 4, "max_batch_tokens": 8, "num_blocks": 64, "return_logprobs": True}
    return transformers.ContinuousBatchingConfig(**small | changes)


def greedy(**changes):
    return transformers.GenerationConfig(**{"max_new_tokens": 6, "eos_token_id": -1} | changes)


@torch.no_grad()
def log_probs(plain, prompt, answer):
    ids = torch.tensor([prompt + answer], device=plain.device)
    return plain(ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(-1).cpu()


def assert_greedy(plain, prompt, result, count=6):
    assert result.error is None and len(result.generated_tokens) == count
    found = log_probs(plain, prompt, result.generated_tokens)
    chosen = found[range(count), result.generated_tokens]
    assert_close([torch.tensor(result.logprobs), chosen], [found.amax(-1)] * 2, rtol=0, atol=1e-4)


def results_of(manager, count):
    found = {}
    while len(found) < count:
        result = manager.get_result(timeout=30)
        found |= {result.request_id: result} if result.is_finished() else {}
    return found


@on_ranks(3, transports=["shm", pool.GPU])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("LlamaForCausalLM", {}),  # a rank has no key head
        ("LlamaForCausalLM", {"num_key_value_heads": 1, "num_attention_heads": 8}),
        ("GPT2LMHeadModel", {}),
        ("Gemma2ForCausalLM", {"sliding_window": 4, "attn_logit_softcapping": 0.01}),
        ("GptOssForCausalLM", {"sliding_window": 4}),  # with sinks
        ("MistralForCausalLM", {"sliding_window": 3}),
        ("DeepseekV3ForCausalLM", {}),  # whose keys are wider than its values
    ],
)
def test_generate_batch_gives_every_rank_the_results(group, name, sizes):
    plain = small_model(name, **sizes)
    plain.set_attn_implementation("eager")
    model = sharded_copy(group, plain)
    pool.seed_apart()
    results = model.generate_batch(PROMPTS, greedy(), settings())
    for prompt, result in zip(PROMPTS, results.values(), strict=True):
        assert_greedy(plain, prompt, result)
    assert model.config._attn_implementation == "eager"


@on_ranks(2, 4, transports=[*pool.TRANSPORTS, "gateways", pool.GPU])
def test_requests_arrive_finish_and_are_cancelled_at_any_time(group):
    """The cache is so small that requests are also evicted, and share pages."""
    plain = small_model("LlamaForCausalLM")
    model, chance = sharded_copy(group, plain), random.Random(group.size())
    pool.seed_apart()
    with model.continuous_batching_context_manager(
        greedy(), continuous_batching_config=settings(num_blocks=12)
    ) as manager:
        heads = [keys.shape[1] for keys, _ in manager.steps.cache.layers]
        assert heads == [1, 1]  # of 2
        if group.rank():
            return
        asked, cancelled = {}, []
        for _ in range(41):
            prompt = PROMPTS[0][: chance.randrange(10)] + chance.choices(
                range(131), k=chance.randint(1, 9)
            )
            count = chance.randint(1, 20)
            name = manager.add_request(
                prompt, max_new_tokens=count, streaming=chance.random() < 0.5
            )
            asked[name] = prompt, count
            if chance.random() < 0.3:
                cancelled.append(
                    manager.add_request(prompt[:3], max_new_tokens=10**6, streaming=True)
                )
            time.sleep(chance.expovariate(100))
            if cancelled and chance.random() < 0.5:
                manager.cancel_request(cancelled.pop())
        for name in cancelled:
            manager.cancel_request(name)
        while asked:
            if (
                result := manager.get_result(timeout=30)
            ).is_finished() and result.request_id in asked:
                prompt, count = asked.pop(result.request_id)
                assert_greedy(plain, prompt, result, count)
        allocator = manager._allocator
    assert not allocator.block_table


@on_ranks(2, transports=["shm", pool.GPU])
def test_each_request_samples_by_its_own_settings(group):
    plain = small_model("LlamaForCausalLM", vocab_size=1500)
    plain.lm_head.weight.data *= 20
    model, prompt = sharded_copy(group, plain), PROMPTS[2]
    pool.seed_apart()
    options = {"max_new_tokens": 1, "do_sample": True}
    with model.continuous_batching_context_manager(
        greedy(), continuous_batching_config=settings(max_batch_tokens=512, num_blocks=512)
    ) as manager:
        if group.rank():
            return
        logits = log_probs(plain, prompt, [0])
        for given, warpers in [
            (
                {"top_k": 3, "temperature": 3},
                [transformers.TemperatureLogitsWarper(3.0), transformers.TopKLogitsWarper(3)],
            ),
            ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ]:
            expected = transformers.LogitsProcessorList(warpers)(None, logits).softmax(-1)[0]
            for _ in range(400):
                manager.add_request(prompt, **options, **given)
            results = list(results_of(manager, 400).values())
            tokens = torch.tensor([each.generated_tokens[0] for each in results])
            assert_close(
                torch.tensor([x.logprobs[0] for x in results]),
                expected[tokens].log(),
                rtol=0,
                atol=1e-3,
            )
            assert (
                (tokens.bincount(minlength=1500) / 400 - expected).abs().max()
                < 0.1
                < 1 - expected.max()
            )

        for name, given in {
            "a": {"do_sample": True, "seed": 1}, "b": {"do_sample": True, "seed": 2},
            "cold": {"do_sample": True, "temperature": 0}, "penalty": {"repetition_penalty": 50},
            "bias": {"logit_bias": {7: 200, 8: 100}, "frequency_penalty": 60},
        }.items():  # fmt: skip
            manager.add_request(prompt, name, **given)
        found = results_of(manager, 5)
        manager.add_request(prompt, "again", do_sample=True, seed=1)
        tokens = {name: x.generated_tokens for name, x in (found | results_of(manager, 1)).items()}
        assert tokens["again"] == tokens["a"] != tokens["b"]
        assert_greedy(plain, prompt, found["cold"])
        assert collections.Counter(tokens["bias"][:4]).keys() == {7, 8} and tokens["bias"][0] == 7
        expected = plain.generate(
            torch.tensor([prompt]), greedy(repetition_penalty=50.0, eos_token_id=0)
        )
        assert tokens["penalty"] == expected[0, len(prompt) :].tolist()


@on_ranks(2, transports=["shm"])
def test_forks_copy_their_pages_on_every_rank(group):
    plain = small_model("LlamaForCausalLM")
    config = greedy(do_sample=True, num_return_sequences=3)
    (model := sharded_copy(group, plain)).compile(fullgraph=True)  # which its steps leave aside
    results = model.generate_batch([PROMPTS[0]], config, settings(seed=0))
    assert len({tuple(each.generated_tokens) for each in results.values()}) == 3
    for each in results.values():
        expected = log_probs(plain, PROMPTS[0], each.generated_tokens)[
            range(6), each.generated_tokens
        ]
        assert_close(torch.tensor(each.logprobs), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("ranks", "transport"), [(3, "shm"), pytest.param(2, "gpu", marks=pytest.mark.gpu)]
)
def test_a_quantized_model_with_an_adapter(ranks, transport, tmp_path):
    folder = written.write(tmp_path, "gptq ordered")

    def body(group):

        model = with_lora(models.load(folder, mesh_of(group)))
        model.save_pretrained(tmp_path / "adapter")
        results = model.generate_batch(PROMPTS, greedy(), settings())
        plain = written.oracle_with_adapter(tmp_path)
        for prompt, result in zip(PROMPTS, results.values(), strict=True):
            assert_greedy(plain, prompt, result)

    pool.run(body, ranks, transport)


@on_ranks(2, transports=["shm"])
def test_a_bad_request_fails_alone(group):
    plain = small_model("LlamaForCausalLM")
    plain.model.embed_tokens.weight.data[77] = torch.nan
    with sharded_copy(group, plain).continuous_batching_context_manager(
        greedy(), continuous_batching_config=settings()
    ) as manager:
        bad = {
            "at least one token": ([], {}),
            "from 0 to 130": ([131], {}),
            "cannot be interpreted as an integer": ([0.5], {}),
            "has 64 tokens, and the limit is 64": ([5] * 64, {}),
            "must be positive": ([5], {"max_new_tokens": 0}),
            "not 'temprature'": ([5], {"temprature": 1.0}),
            "top_k must be": ([5], {"top_k": 1.5}),
            "strictly positive": ([5], {"do_sample": True, "temperature": -1}),
            "tokens below 131": ([5], {"logit_bias": {131: 1}}),
            "not finite": ([5, 77, 5], {}),
        }
        for name, (prompt, options) in bad.items():
            manager.add_request(prompt, name, **options)
        manager.add_request(PROMPTS[0], "good", max_new_tokens=1000)
        results = results_of(manager, len(bad) + 1)
        assert_greedy(plain, PROMPTS[0], results.pop("good"), 64 - 11)
        assert all(name in result.error for name, result in results.items())


@on_ranks(3, 4, transports=["shm"])
@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_in_a_step_ends_it_on_every_rank(group, failing):
    model = sharded_copy(group, plain := small_model("LlamaForCausalLM"))

    def hook(_, args):
        if group.rank() == failing and args[0].shape[1] == 8:
            raise MemoryError("no room")

    handle = model.model.layers[1].mlp.register_forward_pre_hook(hook)
    with pytest.raises(Exception, match="no room"), mock.patch("logging.Logger.error"):
        model.generate_batch(PROMPTS, greedy(), settings())
    handle.remove()
    assert_greedy(plain, [9], model.generate_batch([[9]], greedy(), settings())["req_0"])


def test_an_idle_manager_outlasts_the_timeout():
    def body(rank):
        plain = small_model("LlamaForCausalLM")
        model = models.shard(small_model("LlamaForCausalLM"))
        torch.distributed.barrier()
        with model.continuous_batching_context_manager(
            greedy(), continuous_batching_config=settings()
        ) as manager:
            start = time.process_time()
            time.sleep(4)
            assert time.process_time() - start < 0.8
            manager.add_request([9])
            assert_greedy(plain, [9], results_of(manager, 1)["req_0"])

    jobs.run(body, 2, timeout=3)


@on_ranks(2, transports=["shm"])
def test_models_that_it_would_get_wrong_are_refused(group):
    for name, message in [
        ("BartForCausalLM", "does not number its tokens"),
        ("RobertaForCausalLM", "does not number its tokens"),
        ("Qwen3NextForCausalLM", "layers of the type 'linear_attention'"),
        ("BloomForCausalLM", "no decoder whose only state"),
        ("DogeForCausalLM", "takes a mask"),
    ]:
        with pytest.raises(Exception, match=f"cannot be batched continuously: .*{message}"):
            sharded_copy(group, small_model(name)).init_continuous_batching()
    with pytest.raises(ValueError, match='only the job "tensor"'):
        sharded_copy(group, small_model("LlamaForCausalLM"), parallel="data").generate_batch([[5]])
    assert anyshard.comm.all_reduce(torch.ones(1), group=group).item() == 2
