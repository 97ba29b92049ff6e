"""The trainers of TRL and sentence-transformers on a sharded model, against one process."""

import copy
import functools
import warnings

import datasets
import peft
import pytest
import sentence_transformers as st
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from sentence_transformers.sentence_transformer import evaluation, losses, modules

import anyshard
import jobs
from anyshard import models
from jobs import as_under_torchrun
from pool import mesh_of, on_ranks
from small_models import held, small_model, whole

jobs.preload("anyshard.models", "small_models", "sentence_transformers")
jobs.preload(*(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward", "grpo", "rloo")))
pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:.* stay replicated")]
pytestmark += [pytest.mark.ranks]
USUAL = {
    "max_steps": 4, "gradient_accumulation_steps": 2, "logging_steps": 1, "save_steps": 2,
    "eval_strategy": "steps", "eval_steps": 4, "optim": "sgd", "learning_rate": 0.1, "bf16": False,
    "use_cpu": True, "disable_tqdm": True, "per_device_eval_batch_size": 4,
}  # fmt: skip


def words(seed, length):
    return " ".join(f"w{(7 * seed + i * i) % 120}" for i in range(length))


def save_with_tokenizer(model, folder):
    names = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(128))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: i for i, x in enumerate(names)}, "<s>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


PROMPTS = [{"prompt": words(i, 2 + i % 3)} for i in range(8)]
TEXTS = [{"text": words(i, 4 + i % 5)} for i in range(11)]
PAIRS = [
    row | {"chosen": " " + words(i + 9, 3), "rejected": " " + words(i + 20, 2 + i % 2)}
    for i, row in enumerate(PROMPTS)
]
ONLINE = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
LORA = {"peft_config": peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}
# The trainer, its data, its arguments, and how the test differs from the usual one.
CASES = {
    "SFT": ("SFT", TEXTS, {}, {}),
    "SFT, LoRA, packed": ("SFT", TEXTS, {"packing": True, "max_length": 12}, LORA | {"mesh": (3,)}),
    "SFT, by name": ("SFT", TEXTS, {"use_cpu": False}, {"by_name": True}),
    "SFT, experts": ("SFT", TEXTS, {}, {"model": "MixtralForCausalLM"}),
    "SFT, 2 x 2": ("SFT", TEXTS, {}, {"mesh": (2, 2)}),
    "SFT, data": ("SFT", TEXTS, {}, {"parallel": ["data"]}),
    "SFT, data and sequence": (
        "SFT",
        TEXTS,
        {},
        {"parallel": ["data", "sequence"], "mesh": (2, 2)},
    ),
    "DPO, data and tensor": ("DPO", PAIRS, {}, {"parallel": ["data", "tensor"], "mesh": (2, 2)}),
    "DPO, data, own reference": ("DPO", PAIRS, {}, {"parallel": ["data"], "own_reference": True}),
    "GRPO, LoRA, data": ("GRPO", PROMPTS, ONLINE, LORA | {"parallel": ["data"]}),
    "DPO": ("DPO", PAIRS, {"sync_ref_model": True, "ref_model_sync_steps": 2}, {}),
    "DPO, precomputed": ("DPO", PAIRS, {"precompute_ref_log_probs": True}, {}),
    "DPO, own reference": ("DPO", PAIRS, {"use_weighting": True}, {"own_reference": True}),
    "DPO, LoRA, 2 x 2": ("DPO", PAIRS, {}, LORA | {"mesh": (2, 2)}),
    "Reward": ("Reward", PAIRS, {}, {"model": "LlamaForSequenceClassification"}),
    "GRPO": ("GRPO", PROMPTS, ONLINE, {}),
    "GRPO, LoRA": ("GRPO", PROMPTS, ONLINE | {"generation_batch_size": 8}, LORA),
    "GRPO, 2 x 2": ("GRPO", PROMPTS, ONLINE, {"mesh": (2, 2)}),
    "RLOO": ("RLOO", PROMPTS, ONLINE | {"steps_per_generation": 4}, {}),
}


def figures_of(trainer):
    """All that is logged, but for times and DPO's first accuracy. There the model equals its
    reference, so the margins are 0 to rounding, and the accuracy counts their signs."""
    timed = "time", "per_second", "mfu"
    figures = [
        {key: float(x) for key, x in entry.items() if not any(word in key for word in timed)}
        for entry in trainer.state.log_history
    ]
    if isinstance(trainer, trl.DPOTrainer):
        assert abs(figures[0]["rewards/margins"]) < 1e-6
        del figures[0]["rewards/accuracies"]
    return figures


def run_trl(case, start, folder, rank=None):
    name, rows, options, changes = CASES[case]
    kind, given, seen, copies = getattr(trl, f"{name}Trainer"), {}, [], 1
    if rank is None:
        model, options = models.load(start), options | {"use_cpu": True}
    else:
        as_under_torchrun(rank)
        kind, mesh = type("Mine", (models.Trainer, kind), {}), changes.get("mesh", (2,))
        shares, copies = (3, 1, 0)[: mesh[-1]], len(mesh)
        if parallel := changes.get("parallel"):
            copies = 2
        mesh = dist.init_device_mesh("cpu", mesh)
        model = models.load(start, mesh, parallel=parallel, shares=shares)
        torch.manual_seed(100 + rank)
        warnings.simplefilter("error", anyshard.GatherWarning)

    def reward(prompts, completions, **_):
        seen.append([*prompts, *completions])
        return [sum(map(ord, text)) % 7 + (rank or 0) * i for i, text in enumerate(completions)]

    if "num_generations" in options:
        given["reward_funcs"] = reward
    if changes.get("own_reference"):
        given["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained(start)
    args = getattr(trl, f"{name}Config")(
        folder, per_device_train_batch_size=2 // copies, **USUAL | options
    )
    data = datasets.Dataset.from_list(rows)
    trainer = kind(
        start if changes.get("by_name") else model, args=args, train_dataset=data,
        eval_dataset=data.select(range(4)), peft_config=copy.deepcopy(changes.get("peft_config")),
        **given,
    )  # fmt: skip
    if rank is not None:
        assert held(trainer.model) < 0.9
        if reference := getattr(trainer, "ref_model", None):
            assert held(reference) == held(trainer.model)
    trainer.train()
    return seen, figures_of(trainer), anyshard.full_state_dict(trainer.model)


@pytest.mark.parametrize("case", CASES)
def test_trl_matches_one_process(case, tmp_path):
    changes = CASES[case][3]
    labels = {"num_labels": 1} if case == "Reward" else {}
    model = small_model(changes.get("model", "LlamaForCausalLM"), pad_token_id=0, **labels)
    start = save_with_tokenizer(model, tmp_path / "start")
    seen, *expected = run_trl(case, start, tmp_path / "stock")
    assert all(entry["grad_norm"] > 0 for entry in expected[0][:4])
    ours = functools.partial(run_trl, case, start, tmp_path / "ours")
    for results in jobs.run(ours, torch.Size(changes.get("mesh", (2,))).numel()):
        assert results[0] == seen
        torch.testing.assert_close(results[1:], tuple(expected), rtol=1e-3, atol=1e-4)
    assert (tmp_path / "ours" / "checkpoint-4" / "tokenizer.json").exists()


def test_generation_batches_must_hold_whole_groups_in_one_process(tmp_path):
    start = save_with_tokenizer(small_model("LlamaForCausalLM"), tmp_path)

    def body(rank):
        as_under_torchrun(rank)
        args = trl.GRPOConfig(
            tmp_path, per_device_train_batch_size=2, num_generations=4, use_cpu=True
        )
        with pytest.raises(ValueError, match="batch is 2, which does not divide by 4"):
            type("Mine", (models.Trainer, trl.GRPOTrainer), {})(
                start, len, args, datasets.Dataset.from_list(PROMPTS)
            )

    jobs.run(body, 2)


def test_arguments_that_were_made_before_anything_was_sharded_warn(tmp_path):
    start = save_with_tokenizer(small_model("LlamaForCausalLM"), tmp_path)

    def body(rank):
        as_under_torchrun(rank)
        sizes = {"per_device_train_batch_size": 2, "generation_batch_size": 8, "num_generations": 2}
        args = trl.GRPOConfig(tmp_path, use_cpu=True, **sizes)
        with pytest.warns(UserWarning, match="steps_per_generation=2 is kept"):
            type("Mine", (models.Trainer, trl.GRPOTrainer), {})(
                start, len, args, datasets.Dataset.from_list(PROMPTS)
            )

    jobs.run(body, 2)


@pytest.mark.parametrize("chunk", [2**27, 500])
@pytest.mark.parametrize(("softcap", "scale", "length"), [(None, 1.0, None), (0.8, 3.0, 120)])
@on_ranks(3)
def test_the_head_on_pieces_is_trls(group, softcap, scale, length, chunk):
    from trl.kernels import ChunkedLogProbFunction as Theirs

    from anyshard.models._training import libraries

    plain = [torch.randn(9, 8), torch.randn(131, 8), torch.randn(131)]
    targets = (plain[0] @ plain[1].T + plain[2])[:, :120].argmax(1) // torch.arange(1, 10).clamp(
        max=2
    )
    cut = [
        anyshard.distribute(x, mesh_of(group), [anyshard.Shard(0, (100, 0, 31))]) for x in plain[1:]
    ]
    names = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    results = []
    with pytest.MonkeyPatch.context() as patch, anyshard.trace() as seen:
        patch.setattr(libraries, "_LOGITS", chunk)
        for head, leaves in (
            (libraries._on_the_pieces(Theirs), [plain[0].clone(), *cut]),
            (Theirs, plain),
        ):
            leaves = [x.requires_grad_() for x in leaves]
            scores = head.apply(
                *leaves, targets, 0.7, 64, softcap, scale, names, None, None, length
            )
            (scores[0].sum() + scores[1].sum()).backward()
            results.append((scores, [x.grad for x in leaves]))
    assert max(call.received_bytes for call in seen.calls) < 9 * 31 * 4  # no logits travel
    results[0] = results[0][0], list(map(whole, results[0][1]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def run_st(loss_name, start, folder, rank=None):
    kind = st.SentenceTransformerTrainer
    torch.manual_seed(100 + (rank or 0))
    body = modules.Transformer(start)
    model = st.SentenceTransformer(modules=[body, modules.Pooling(64), modules.Dense(64, 16)])
    if rank is not None:
        as_under_torchrun(rank)
        kind = type("Mine", (models.Trainer, kind), {})
        assert held(models.shard(model)) < 0.7
    rows = {"a": [words(i, 3) for i in range(7)], "b": [words(i + 1, 4) for i in range(7)]}
    if loss_name == "softmax":  # which has weights of its own
        loss, rows["label"] = losses.SoftmaxLoss(model, 16, 2), [0, 1, 1, 0, 1, 0, 0]
    else:
        loss = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3, "eval_steps": 2}
    args = st.SentenceTransformerTrainingArguments(
        str(folder), per_device_train_batch_size=2, **USUAL | options
    )
    scores = evaluation.TranslationEvaluator(rows["a"], rows["b"])
    data = datasets.Dataset.from_dict(rows)
    trainer = kind(model, args, data, data, loss, scores)
    trainer.train()
    first = figures_of(trainer), anyshard.full_state_dict(model), model.encode(rows["a"])
    model.save_pretrained(str(folder / "final"))
    saved = [st.SentenceTransformer(str(folder / each)) for each in ("checkpoint-4", "final")]
    trainer.train(str(folder / "checkpoint-2"))
    return first, [each.state_dict() for each in saved], anyshard.full_state_dict(model)


@pytest.mark.parametrize("loss", ["ranking", "softmax"])
def test_sentence_transformers_match_one_process(loss, tmp_path):
    model = small_model(
        "BertModel", is_decoder=False, attention_probs_dropout_prob=0, hidden_dropout_prob=0
    )
    start = save_with_tokenizer(model, tmp_path / "start")
    expected = run_st(loss, start, tmp_path / "stock")
    for results in jobs.run(functools.partial(run_st, loss, start, tmp_path / "ours"), 2):
        torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
