"""`parallel=` in `load`, `shard`, `plan` and the Trainer, against one process."""

import copy
import itertools
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import anyshard
import jobs
from anyshard import ShardedTensor, models
from anyshard._pictures import cli
from anyshard.models._training.dealing import deal
from jobs import as_under_torchrun
from pool import GPU, device, mesh_of, on_ranks, run, seed_apart
from small_models import assert_same_step, held, sample, sharded_copy, small_model, whole, with_lora

jobs.preload("anyshard.models", "small_models", "peft")
pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:.* stay replicated")]


def packed(*rows, seed=0):
    """Each row lists the lengths of its documents."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    ids = torch.randint(5, 100, positions.shape, generator=torch.Generator().manual_seed(seed))
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.masked_fill(positions == 0, -100),
    }


def one_at_a_time(model, inputs):
    """The loss, with each document as a batch of its own."""
    ids, positions = inputs["input_ids"].flatten(), inputs["position_ids"].flatten()
    documents = ids.tensor_split((positions == 0).nonzero().flatten()[1:])
    logits = torch.cat([model(each[None]).logits[0, :-1] for each in documents])
    return F.cross_entropy(logits, torch.cat([each[1:] for each in documents]))


def assert_same_gradients(model, reference):
    ours, theirs = (
        {n: whole(x.grad) for n, x in each.named_parameters()} for each in (model, reference)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5, check_device=False)


def on_device(inputs):
    return {name: x.to(device()) for name, x in inputs.items()}


def _step_on(mesh, parallel, model, reference):
    """Copy c makes 2 - c passes."""
    copies = mesh.shape[parallel.index("data")] if "data" in parallel else 1
    own = mesh.get_coordinate()[parallel.index("data")] if "data" in parallel else 0
    batches = [[packed((5, 1, 9 + c), seed=c + n) for n in range(2 - c)] for c in range(copies)]
    is_packed = "sequence" in parallel
    with anyshard.accumulate(model) as step:
        for batch in batches[own]:
            loss = model(**on_device(batch), **{} if is_packed else {"use_cache": False}).loss
            step.backward(loss, (batch["labels"] >= 0).sum())
    everything = [(x, (x["labels"] >= 0).sum()) for x in itertools.chain(*batches)]
    loss = sum(one_at_a_time(reference, x) * n for x, n in everything) / sum(
        n for _, n in everything
    )
    loss.backward()
    assert step.loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("name", "parallel"),
    [("LlamaForCausalLM", "data tensor"), ("MixtralForCausalLM", "tensor data"),
     ("LlamaForCausalLM", "data sequence"), ("Qwen3ForCausalLM", "sequence tensor")],
)  # fmt: skip
@on_ranks(4, transports=["shm", "c10d", GPU])
def test_two_jobs_load_train_generate_and_save(group, name, parallel, tmp_path):
    reference, mesh, parallel = (
        small_model(name, tie_word_embeddings=True),
        mesh_of(group),
        parallel.split(),
    )
    if group.rank() == 0:
        reference.save_pretrained(tmp_path / "start")
    anyshard.comm.all_reduce(torch.zeros(()), group=group)
    seed_apart()
    model = models.load(tmp_path / "start", mesh, parallel=parallel, shares={parallel[0]: (2, 1)})
    assert held(model) < {0: 0.45, 1: 0.75}["sequence" in parallel]
    _step_on(mesh, parallel, model, reference)
    own = mesh.get_coordinate()[parallel.index("data")] if "data" in parallel else 0
    prompt, options = (
        torch.tensor([[5, 9 + own, 7]]),
        {"max_new_tokens": 2 + 3 * own, "do_sample": False},
    )
    assert (
        model.generate(prompt.to(device()), **options).tolist()
        == reference.generate(prompt, **options).tolist()
    )
    model.save_pretrained(tmp_path / "saved")
    saved = type(reference).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks
def test_three_jobs():
    def body(rank):
        mesh, reference = dist.init_device_mesh("cpu", (2, 2, 2)), small_model("LlamaForCausalLM")
        model, parallel = copy.deepcopy(reference), ("data", "sequence", "tensor")
        torch.manual_seed(rank)
        _step_on(mesh, parallel, models.shard(model, mesh, parallel=parallel), reference)
        assert held(model) < 0.3

    jobs.run(body, 8)


@pytest.mark.parametrize("first", ["lora", "shard", "by hand"])
@on_ranks(3, 4)
def test_lora_with_checkpointing_and_merging(group, first):
    mesh, reference = mesh_of(group), small_model("LlamaForCausalLM")
    parallel, model = ("data", "tensor")[: mesh.ndim], copy.deepcopy(reference)
    torch.manual_seed(0)
    reference = with_lora(reference)
    torch.manual_seed(group.rank())
    if first == "lora":
        model = models.shard(with_lora(model), mesh, parallel=parallel)
    elif first == "shard":
        model = with_lora(models.shard(model, mesh, parallel=parallel))
    else:
        model = with_lora(
            anyshard.fully_shard(models.shard(model, mesh) if mesh.ndim > 1 else model, mesh)
        )
    model.train().gradient_checkpointing_enable()
    _step_on(mesh, parallel, model, reference)
    assert {type(x) for x in model.parameters()} == {ShardedTensor}
    ids = torch.tensor([[5, 6, 7 + mesh.get_coordinate()[0]]])
    logits = [whole(each.merge_and_unload()(ids).logits) for each in (model, reference)]
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("LlamaForCausalLM", {}), ("MistralForCausalLM", {"sliding_window": 4}), ("GPT2LMHeadModel", {}),
     ("Gemma3ForCausalLM", {"sliding_window": 3})],
    ids=lambda x: x if isinstance(x, str) else "",
)  # fmt: skip
@on_ranks(3, 5, transports=["shm", "c10d", GPU])
def test_sequence_builds_no_mask_for_documents_and_windows(group, name, changes):
    reference = small_model(name, **changes)
    shares = (2, 0, 1, 1, 1)[: group.size()] if "GPT2" in name else None
    model = sharded_copy(group, reference, parallel="sequence", shares=shares)
    for rows in ([(7, 1, 22, 3)], [(9, 8), (2, 15), (2, 15)], [(2,)]):
        inputs = packed(*rows)
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
            patch.setattr("transformers.masking_utils.sdpa_mask", lambda **_: pytest.fail("a mask"))
            output = model(**on_device(inputs))
            output.loss.backward()
        assert isinstance(output.logits.placements[0], anyshard.Shard)
        (expected := one_at_a_time(reference, inputs)).backward()
        assert output.loss.item() == pytest.approx(expected.item(), rel=1e-5)
        assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("MistralForCausalLM", {"sliding_window": 4}), ("BertForMaskedLM", {"is_decoder": False}),
     ("Llama4ForCausalLM", {"attention_chunk_size": 4}), ("GptOssForCausalLM", {"sliding_window": 4})],
    ids=lambda x: x if isinstance(x, str) else "",
)  # fmt: skip
@on_ranks(2)
def test_sequence_is_right_with_padding_and_other_masks(group, name, changes):
    reference = small_model(name, **changes)
    model, inputs = sharded_copy(group, reference, parallel="sequence"), sample(reference)
    assert_same_step(model, reference, inputs)
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[1, 6:] = 0
    assert_same_step(model, reference, inputs | {"attention_mask": mask})


@on_ranks(2)
def test_sequence_keeps_packed_documents_apart_in_a_padded_row(group):
    reference, inputs = small_model("LlamaForCausalLM"), packed((4, 5))
    padded = {name: F.pad(x, (0, 3), value=-100 * (name == "labels")) for name, x in inputs.items()}
    model = sharded_copy(group, reference, parallel="sequence")
    loss = model(**padded, attention_mask=padded["input_ids"] > 0).loss
    assert loss.item() == pytest.approx(one_at_a_time(reference, inputs).item(), rel=1e-5)


class Described(torch.nn.Module):
    """Its save runs the model, as a SentenceTransformer's does for its model card."""

    def __init__(self):
        super().__init__()
        self.body = small_model("LlamaModel")

    def forward(self, ids):
        return self.body(ids).last_hidden_state

    def save_pretrained(self, folder):
        torch.save(self(torch.tensor([[5, 6]])).detach(), f"{folder}/example.pt")


@on_ranks(2, transports=["shm"])
def test_a_save_may_run_the_model_on_the_first_rank(group, tmp_path):
    model = models.shard(Described(), mesh_of(group), parallel="data")
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "example.pt"), model(torch.tensor([[5, 6]])))


def _loss_with_dropout(group, parallel):
    model = sharded_copy(group, small_model("GPT2LMHeadModel"), parallel=parallel).train()
    torch.manual_seed(dist.get_rank())
    return model(**sample(model)).loss.item()


@pytest.mark.parametrize("parallel", ["tensor", "sequence"])
@pytest.mark.ranks
def test_dropout_is_the_same_on_2_ranks_as_on_5(parallel):
    two, five = (run(_loss_with_dropout, n, "shm", parallel=parallel)[0] for n in (2, 5))
    assert two == pytest.approx(five, rel=1e-6)


def _initialised(group, parallel):
    config = small_model("LlamaForCausalLM", tie_word_embeddings=True).config
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    models.shard(model, mesh_of(group), parallel=parallel).to_empty(device="cpu")
    torch.manual_seed(dist.get_rank())
    with warnings.catch_warnings(action="error", category=anyshard.GatherWarning):
        model.init_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    return anyshard.full_state_dict(model)


@pytest.mark.ranks
def test_a_model_from_the_meta_device_starts_the_same_on_any_mesh():
    expected = run(_initialised, 2, "shm", parallel="data")[0]
    assert expected["lm_head.weight"].std().item() == pytest.approx(0.02, rel=0.1)
    for ranks, parallel in ((5, "data"), (4, ("data", "tensor"))):
        found = run(_initialised, ranks, "shm", parallel=parallel)[-1]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_ranks(2, transports=["shm"])
def test_bad_jobs_raise(group):
    model = small_model("LlamaForCausalLM")
    for options, message in [
        ({"parallel": "pipeline"}, "each of"),
        ({"parallel": ("data", "tensor")}, "one dimension for each job"),
        ({"parallel": "data", "shares": {"tensor": (1, 1)}}, "not among the jobs"),
        ({"parallel": ["data", "sequence"][group.rank()]}, "jobs and shares"),
        ({"example_inputs": {"wrong": 1}}, "fails on example_inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.shard(model, mesh_of(group), **options)
    with pytest.raises(ValueError, match="takes input_ids"):
        models.shard(torch.nn.Linear(2, 2), mesh_of(group), parallel="sequence")


@pytest.mark.parametrize("name", ["DiT", "Flux"])
@on_ranks(3, transports=["shm"])
def test_example_inputs_cut_a_diffusion_transformer(group, name):
    import diffusers

    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "num_layers": 2}
    if name == "DiT":
        reference = diffusers.DiTTransformer2DModel(**sizes, sample_size=8, num_embeds_ada_norm=10)
        inputs = torch.randn(2, 4, 8, 8), torch.tensor([3, 5]), torch.tensor([1, 2])
    else:
        reference = diffusers.FluxTransformer2DModel(
            **sizes, in_channels=4, num_single_layers=2, joint_attention_dim=32,
            pooled_projection_dim=32, axes_dims_rope=(4, 4, 8),
        )  # fmt: skip
        inputs = torch.randn(2, 6, 4), torch.randn(2, 5, 32), torch.randn(2, 32), torch.rand(2)
        inputs += torch.rand(6, 3), torch.rand(5, 3)
    model = sharded_copy(group, reference.eval(), example_inputs=inputs)
    assert held(model) < 0.55
    with warnings.catch_warnings(action="error", category=anyshard.GatherWarning):
        outputs = [each(*inputs).sample for each in (model, reference)]
        for each in outputs:
            each.square().mean().backward()
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)
    assert_same_gradients(model, reference)


def test_the_command_shows_a_mesh(tmp_path, monkeypatch, capsys):
    small_model("LlamaForCausalLM").config.save_pretrained(tmp_path)
    command = ["anyshard", "plan", str(tmp_path), "--mesh", "2,3", "--parallel"]
    monkeypatch.setattr(sys, "argv", [*command, "data,tensor"])
    cli.main()
    lines = [
        line
        for line in capsys.readouterr().out.splitlines()
        if line.startswith("rank ") and "to train" in line
    ]
    assert len(lines) == 6 and all("for a share of 16.7%" in line for line in lines)
    monkeypatch.setattr(sys, "argv", [*command, "data"])
    with pytest.raises(SystemExit):
        cli.main()
    assert "one dimension for each job" in capsys.readouterr().err


# The Trainer


def test_rows_are_dealt_by_their_cost_and_the_shares():
    assert deal([1] * 6, (2, 1)) == [[0, 1, 2, 3], [4, 5]]
    assert deal([2, 9, 3, 2, 1], (1, 1)) == [[1], [2, 0, 3, 4]]
    assert deal([4], (0, 1, 1)) == [[], [0], []]


LENGTHS = [3, 12, 5, 2, 9, 4, 7, 2, 11, 6, 3]


def _examples(name):
    rows = [
        torch.randint(5, 100, (n,), generator=torch.Generator().manual_seed(n)) for n in LENGTHS
    ]
    if "Classification" in name:
        return [{"input_ids": row, "labels": torch.tensor(len(row) % 2)} for row in rows]
    return [{"input_ids": row, "labels": row.masked_fill(row % 3 == 0, -100)} for row in rows]


def _padded(examples):
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = pad([x["input_ids"] for x in examples], True), [x["labels"] for x in examples]
    labels = pad(labels, True, -100) if labels[0].dim() else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def _across_examples(outputs, labels, num_items_in_batch=None):
    return outputs.logits[:, 0].std(0).mean() + outputs.logits.square().mean()


TRAINED = {
    "causal": ("LlamaForCausalLM", (3,), "data", {}),
    "two jobs": ("LlamaForCausalLM", (2, 2), "data tensor", {}),
    "sequence": ("LlamaForCausalLM", (2, 2), "data sequence", {}),
    "classes": ("LlamaForSequenceClassification", (2,), "data", {}),
    "masked": ("BertForMaskedLM", (2,), "data", {}),
    "own loss": (
        "LlamaForCausalLM",
        (2, 2),
        "data tensor",
        {"compute_loss_func": _across_examples},
    ),
    "routers": ("MixtralForCausalLM", (2,), "data", {}),
}


@pytest.mark.parametrize("case", TRAINED)
@pytest.mark.ranks
def test_the_trainer_deals_examples_and_resumes_on_another_mesh(case, tmp_path):
    name, shape, parallel, given = TRAINED[case]
    changes = {"output_router_logits": True} if case == "routers" else {}
    if case == "masked":
        changes = {"is_decoder": False, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    small_model(name, pad_token_id=0, **changes).save_pretrained(tmp_path / "start")

    def outcome(kind, model, folder, copies, resume=None):
        args = transformers.TrainingArguments(
            tmp_path / folder, max_steps=3, per_device_train_batch_size=6 // copies, save_steps=2,
            gradient_accumulation_steps=2, logging_steps=1, use_cpu=True, disable_tqdm=True,
            learning_rate=1e-3, adam_epsilon=1e-4, per_device_eval_batch_size=5,
        )  # fmt: skip
        trainer, tokens = kind(model, args, _padded, _examples(name), **given), []
        embedding = model.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, x, __: tokens.append(x[0].numel())):
            trainer.train(resume)
        log = [[x["loss"], x["grad_norm"]] for x in trainer.state.log_history if "loss" in x]
        predicted = trainer.predict(
            _examples(name)[:7], ["router_logits", "aux_loss", "past_key_values"]
        )
        figures = (
            torch.tensor(log),
            predicted.metrics["test_loss"],
            torch.tensor(predicted.predictions),
        )
        return (*figures, anyshard.full_state_dict(model)), sum(tokens)

    def on_ranks_of(shape, parallel, *where):
        def body(rank):
            as_under_torchrun(rank)
            torch.manual_seed(rank)
            shares = {"data": (3, 1, 0)} if shape == (3,) else None
            mesh = dist.init_device_mesh("cpu", shape)
            model = models.load(tmp_path / "start", mesh, parallel=parallel.split(), shares=shares)
            return outcome(models.Trainer, model, *where)

        return jobs.run(body, torch.Size(shape).numel())

    expected, tokens = outcome(transformers.Trainer, models.load(tmp_path / "start"), "stock", 1)
    results = on_ranks_of(shape, parallel, "ours", shape[0])
    assert case == "routers" or max(seen for _, seen in results) < 0.75 * tokens
    if case in ("causal", "two jobs"):
        results += on_ranks_of((2,), "data", "again", 2, str(tmp_path / "ours" / "checkpoint-2"))
    for found, _ in results:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4)
