"""Quantized checkpoints on ranks, against the dequantized model in one process."""

import contextlib
import copy
import io
import math
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import anyshard
import jobs
import pool
import quantized_checkpoints as written
from anyshard import Shard, ShardedTensor
from anyshard._pictures import cli
from compiling import Counting
from pool import mesh_of
from quantized_checkpoints import edit, oracle, write
from small_models import sample, small_model, whole, with_lora

models = pytest.importorskip("anyshard.models")
jobs.preload("anyshard.models", "small_models", "quantized_checkpoints")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.* stay replicated", "error::anyshard.GatherWarning"
)
ON_GPUS = pytest.param(2, "gpu", marks=pytest.mark.gpu)


def on(model, inputs):
    return {k: x.to(model.device) if torch.is_tensor(x) else x for k, x in inputs.items()}


def bytes_held(model):
    return sum((x.to_local() if type(x) is ShardedTensor else x).nbytes for x in model.parameters())


def assert_like(model, plain, tolerance=1e-4):
    """In its logits, for many rows and for one, and in the gradient of its input."""
    ids = torch.randint(5, 100, (4, 20), generator=torch.Generator().manual_seed(0), device="cpu")
    found = []
    for each in (model, plain):
        given = ids.to(each.device)
        rows = whole(each.get_input_embeddings()(given)).detach().requires_grad_()
        output = each(inputs_embeds=rows, labels=given)
        output.loss.backward()
        with torch.no_grad():
            one = each(given[:1, :1]).logits
        found.append([whole(x).detach().cpu() for x in (output.logits, one, 100 * rows.grad)])
    assert_close(*found, rtol=tolerance, atol=tolerance)


def line_of(group):
    """A 1-D mesh, also of 4 ranks."""
    if group.size() != 4:
        return mesh_of(group)
    return torch.distributed.DeviceMesh.from_group(group, pool.device())


def load(folder, group, **options):
    pool.seed_apart()
    model = models.load(folder, line_of(group), **options)
    assert any(x.dtype == torch.uint8 for x in model.parameters())
    return model


@pytest.mark.parametrize(("ranks", "transport"), [(3, "shm"), ON_GPUS])
@pytest.mark.parametrize("form", written.FORMATS)
def test_each_format_loads_saves_and_loads_again(form, ranks, transport, tmp_path):
    folder = write(tmp_path, form)

    def body(group):
        model, plain = load(folder, group), oracle(tmp_path)
        assert_like(model, plain)
        for name, x in plain.named_parameters():
            owner, _, attribute = name.rpartition(".")
            assert_close(whole(getattr(model.get_submodule(owner), attribute)).cpu(), x)
        models.save(model, tmp_path / "saved")
        again = load(tmp_path / "saved", group, shares=[3, 0, 1][:ranks])
        assert_close(
            anyshard.full_state_dict(again), anyshard.full_state_dict(model), rtol=0, atol=0
        )
        assert_like(again, plain)

    pool.run(body, ranks, transport)
    assert_like(models.load(tmp_path / "saved"), oracle(tmp_path))
    with pytest.raises(RuntimeError, match="mismatch"):  # and does not leave them random
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


@pytest.mark.parametrize(
    ("form", "ranks", "transport", "groups"),
    [
        ("gptq", 2, "c10d", [115, 116]),
        ("w4", 3, "shm", [77, 77, 77]),
        ("awq", 4, "shm", [57, 58, 58, 58]),
        ("gptq ordered", 4, "shm", [57, 58, 58, 58]),
    ],
)
def test_231_groups(form, ranks, transport, groups, tmp_path):
    folder = write(tmp_path, form, intermediate_size=231 * 32, num_hidden_layers=1)

    def body(group):
        from anyshard.models._quantized import weights

        def counted(*args, boxes=weights._boxes):
            for box in boxes(*args):
                read.append(math.prod(span.stop - span.start for span in box[2]))
                yield box

        read = []
        with mock.patch.object(weights, "_boxes", counted):
            model = load(folder, group)
        assert sum(read) < 1.02 * 3 * 64 * 231 * 32 / ranks + 3 * 64 * 64
        assert_like(model, oracle(tmp_path))
        down = model.model.layers[0].mlp.down_proj
        count = down.weight_scales.to_local().shape[1]
        assert down.weight_codes.to_local().shape == (64, count * 16)
        return count

    assert sorted(pool.run(body, ranks, transport)) == groups


@pytest.mark.parametrize(("form", "ranks"), [("w8", 1), ("w8", 5), ("gptq ordered", 5), ("awq", 8)])
def test_fewer_groups_than_ranks(form, ranks, tmp_path):
    folder = write(tmp_path, form, intermediate_size=96)

    def body(group):
        model = load(folder, group)
        assert_like(model, oracle(tmp_path))
        codes = model.model.layers[0].mlp.down_proj.weight_codes
        return codes.to_local().numel() / codes.numel()

    if ranks > 5:
        held = jobs.run(lambda _: body(torch.distributed.group.WORLD), ranks)
    else:
        held = pool.run(body, ranks, "shm")
    assert sorted(held) == ([1] if ranks == 1 else [0] * (ranks - 3) + [1 / 3] * 3)


@pytest.mark.parametrize(("ranks", "transport"), [(3, "shm"), ON_GPUS])
@pytest.mark.parametrize(
    ("form", "name", "sizes"),
    [
        ("mxfp4", "GptOssForCausalLM", {}),
        ("gptq ordered", "MixtralForCausalLM", {"intermediate_size": 96}),
        ("fp8", "Qwen3MoeForCausalLM", {"moe_intermediate_size": 96}),
        ("gptq", "GPT2LMHeadModel", {"n_inner": 96}),
        ("awq", "Phi3ForCausalLM", {"intermediate_size": 96}),
    ],
)
@pytest.mark.internals
def test_experts_and_fused_or_transposed_projections(form, name, sizes, ranks, transport, tmp_path):
    folder = (
        written.write_mxfp4(tmp_path) if form == "mxfp4" else write(tmp_path, form, name, **sizes)
    )

    def body(group):
        model, plain = load(folder, group), oracle(tmp_path)
        assert bytes_held(model) < 0.3 * bytes_held(plain)
        assert_like(model, plain)
        model.save_pretrained(tmp_path / "saved")
        again = load(tmp_path / "saved", group)
        assert_like(again, plain)
        assert_like(again.dequantize(), plain)
        assert again.state_dict().keys() == plain.state_dict().keys()

    pool.run(body, ranks, transport)


def test_fp8_as_transformers_reads_it(tmp_path):
    folder = write(tmp_path, "fp8")
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32), dequantize=True)
    written.save_dequantized(tmp_path, config)
    assert_like(models.load(folder), oracle(tmp_path))
    floats = models.load(folder, quantization_config=config)
    assert_close(floats.state_dict(), oracle(tmp_path).state_dict())


def test_what_compressed_tensors_writes_of_a_model(tmp_path):
    from compressed_tensors import ModelCompressor, quantization

    model = small_model("LlamaForCausalLM", intermediate_size=256, hidden_size=128, head_dim=32)
    groups = {"W4A16_ASYM": [r"re:.*mlp\..*"], "FP8_DYNAMIC": [r"re:.*self_attn\..*proj"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        found = written.compressed_scales(layer.weight.detach(), layer.quantization_scheme.weights)
        layer.weight_scale.data, layer.weight_zero_point.data = found
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    plain = type(model)(model.config).eval()
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    pool.run(lambda group: assert_like(load(tmp_path, group), plain), 2, "shm")


def test_what_bitsandbytes_writes_and_what_we_round_for_its_config(tmp_path):
    import bitsandbytes

    small_model("LlamaForCausalLM", intermediate_size=192).save_pretrained(tmp_path / "floats")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs, plain = oracle(tmp_path, quantization_config=config), oracle(tmp_path)
    theirs.save_pretrained(tmp_path / "quantized")
    for name, x in theirs.named_parameters():
        if hasattr(x, "quant_state"):
            plain.get_parameter(name).data = bitsandbytes.functional.dequantize_4bit(
                x, x.quant_state
            )

    def body(group):
        assert_like(load(tmp_path / "quantized", group), plain)
        assert_like(load(tmp_path / "floats", group, quantization_config=config), plain)

    pool.run(body, 2, "shm")


@pytest.mark.parametrize("name", ["gptq", "gptq-act-order", "awq", "quantized-v1"])
def test_what_gptqmodel_wrote(name):
    """The last is the second, as `save` writes it in version 1 of its format."""
    folder = source = Path(__file__).with_name("written_by_gptqmodel") / name
    if name == "quantized-v1":
        folder, source = source.parents[2] / "released" / name, source.with_name("gptq-act-order")
    ids, logits = torch.load(source / "logits.pt")

    def body(group):
        found = load(folder, group, dtype=torch.float32)(ids).logits.full_tensor()
        assert_close(found, logits, rtol=0, atol=5e-3)  # theirs are computed in float16

    pool.run(body, 3, "shm")


@pytest.mark.parametrize(("ranks", "transport"), [(3, "shm"), ON_GPUS])
@pytest.mark.parametrize(
    ("name", "config", "error"),
    [
        ("LlamaForCausalLM", {"bits": 8, "embeddings": True}, 1 / 250),
        ("GPT2LMHeadModel", {"bits": 4, "embeddings": True, "skip": ["h.0.mlp"]}, 1 / 7.9),
        ("MixtralForCausalLM", {"bits": 8, "group_size": -1}, 1 / 250),
        ("GptOssForCausalLM", {"bits": 8}, 1 / 250),  # whose experts are transposed
        ("OlmoForCausalLM", {"bits": 8, "embeddings": True}, 1 / 250),  # no float weight is left
        ("Gemma2ForCausalLM", {"bits": 4, "group_size": 16, "embeddings": True}, 1 / 7.9),
    ],
)
def test_rounding_as_it_is_read(name, config, error, ranks, transport, tmp_path):
    """The widths of 104 have a short last group."""
    small_model(name).save_pretrained(tmp_path / "floats")
    alone = models.load(tmp_path / "floats", quantization_config=config)
    alone.save_pretrained(tmp_path / "saved")
    state, plain = alone.state_dict(), copy.deepcopy(alone).dequantize()
    changed = set()
    for key, x in oracle(tmp_path).state_dict().items():
        gap = (plain.state_dict()[key] - x).abs().max()
        assert gap <= error * x.abs().max()
        changed |= {key} if gap else set()
    assert changed == {key.removesuffix("_codes") for key in state if key.endswith("_codes")}
    assert changed and not any("h.0.mlp" in key for key in changed)
    assert len(list(plain.parameters())) == len(list(oracle(tmp_path).parameters()))

    def body(group):
        plain = models.load(tmp_path / "saved", mesh_of(group)).dequantize()
        model = load(tmp_path / "floats", group, quantization_config=config)
        found = {k: x.cpu() for k, x in anyshard.full_state_dict(model).items()}
        assert_close(found, state, rtol=0, atol=0)
        assert_like(model, plain)
        with pytest.raises(IndexError) if transport == "shm" else contextlib.nullcontext():
            model(torch.tensor([[131 if transport == "shm" else 130]], device=model.device))

    pool.run(body, ranks, transport)
    assert_like(alone, plain)


@pytest.mark.parametrize(
    ("ranks", "transport"),
    [(3, "shm"), (2, "c10d"), ON_GPUS],
)
@pytest.mark.parametrize(("form", "options"), [("gptq ordered", {}), ("awq", {"use_dora": True})])
def test_lora_trains_and_merges(form, options, ranks, transport, tmp_path):
    folder = write(tmp_path, form)

    def body(group):
        import peft

        model = load(folder, group)
        model = with_lora(peft.prepare_model_for_kbit_training(model), **options)
        model.gradient_checkpointing_enable()
        model.save_pretrained(tmp_path / "adapter")
        torch.distributed.barrier(group)
        plain = written.oracle_with_adapter(tmp_path)
        losses = []
        for each in (model.train(), plain.train()):
            optimizer = torch.optim.SGD([x for x in each.parameters() if x.requires_grad], 0.1)
            for _ in range(3):
                optimizer.zero_grad()
                loss = each(**on(each, sample(each))).loss
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        assert losses[2] < losses[0] and losses[:3] == pytest.approx(losses[3:], rel=1e-4)
        with pytest.raises(RuntimeError, match=r"model\.dequantize\(\)"):
            model.merge_adapter()
        model.dequantize()
        assert_like(model.eval().merge_and_unload(), plain.eval().merge_and_unload(), 1e-3)

    pool.run(body, ranks, transport)


@pytest.mark.parametrize("parallel", ["data", ("data", "tensor")], ids=str)
def test_lora_on_fully_sharded_packed_weights(parallel, tmp_path):
    folder = write(tmp_path, "gptq")

    def body(group):

        mesh = line_of(group) if parallel == "data" else mesh_of(group)
        base = models.load(folder, mesh, parallel=parallel)
        assert bytes_held(base) < 0.3 * bytes_held(
            models.load(folder, line_of(group), parallel="sequence")
        )
        model = with_lora(base)
        model.save_pretrained(tmp_path / "adapter")
        torch.distributed.barrier(group)
        plain = written.oracle_with_adapter(tmp_path)
        for each in (model, plain):
            each(**sample(each)).loss.backward()
        found = [
            [whole(x.grad) for x in each.parameters() if x.requires_grad] for each in (model, plain)
        ]
        assert_close(*found, rtol=1e-3, atol=1e-5)

    pool.run(body, 4, "shm")


@pytest.mark.parametrize(("ranks", "transport"), [(3, "shm"), ON_GPUS])
@pytest.mark.parametrize("form", ["gptq ordered", "mxfp4", "rounded"])
@pytest.mark.internals
def test_packed_weights_compile(form, ranks, transport, tmp_path):
    folder = written.write_mxfp4(tmp_path) if form == "mxfp4" else write(tmp_path, "gptq ordered")

    def body(group):
        options = (
            {"quantization_config": {"bits": 8, "embeddings": True}} if form == "rounded" else {}
        )
        model = load(tmp_path / "floats" if options else folder, group, **options)
        backend, inputs = Counting(), on(model, sample(model))
        fast = anyshard.compile(model, backend=backend, fullgraph=True)
        found = []
        for each in (fast, model):
            model.zero_grad()
            each(**inputs).loss.backward()
            found.append([whole(x.grad) for x in model.parameters() if x.requires_grad])
        assert_close(*found, rtol=1e-3, atol=1e-5)
        assert backend.runs == 1 and any("packed_" in name for name in backend.operators())
        if form == "rounded":
            options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
            tokens = [each.generate(inputs["input_ids"][:1], **options) for each in (fast, model)]
            assert_close(*tokens)
            assert backend.runs == 6

    pool.run(body, ranks, transport)


@pytest.mark.parametrize("ranks", [0, 2])
def test_casts_keep_the_codes_and_writes_are_refused(ranks, tmp_path):
    folder = write(tmp_path, "fp8")

    def body(group):
        model = load(folder, group) if group else models.load(folder)
        layer = model.model.layers[0].mlp.down_proj
        before = whole(layer.weight).clone()
        for write_to in (
            lambda: layer.weight.zero_(), lambda: layer.weight.data.add_(1),
            lambda: layer.weight[0].fill_(1), lambda: setattr(layer.weight, "data", before),
        ):  # fmt: skip
            with pytest.raises(RuntimeError, match=r"model\.dequantize\(\)"):
                write_to()
        with pytest.raises((KeyError, AttributeError), match="weight"):
            layer.weight = torch.nn.Parameter(before)
        inputs = sample(model)
        expected = oracle(tmp_path)(**inputs).loss.item()
        with torch.autocast("cpu", torch.bfloat16):
            assert model(**inputs).loss.item() == pytest.approx(expected, rel=0.01)
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            assert model.to(dtype)(**inputs).loss.item() == pytest.approx(expected, rel=0.01)
            assert model.dtype == layer.weight.dtype == dtype
        assert_close(whole(layer.weight).float().clone(), before, rtol=0, atol=0)

    pool.run(body, ranks, "shm") if ranks else body(None)


@pytest.mark.parametrize("form", ["gptq", "w4", "fp8", "nf4", "mxfp4", "bits"])
def test_the_plan_has_the_packed_bytes(form, tmp_path):
    sizes = {"intermediate_size": 448}
    kind = {"bits": "gptq"}.get(form, form)
    folder = written.write_mxfp4(tmp_path) if form == "mxfp4" else write(tmp_path, kind, **sizes)
    folder, more = (tmp_path / "floats", ["--bits", "4"]) if form == "bits" else (folder, [])
    command = ["anyshard", "plan", str(folder), "--ranks", "3", *more]
    with mock.patch.object(sys, "argv", command), contextlib.redirect_stdout(io.StringIO()) as text:
        cli.main()
    planned = [int(n.replace(",", "")) for n in re.findall(r"\(([\d,]+) bytes\)", text.getvalue())]
    options = {"quantization_config": {"bits": 4}} if more else {}
    assert planned == pool.run(lambda group: bytes_held(load(folder, group, **options)), 3, "shm")
    assert "are quantized" in text.getvalue()


def test_the_plan_of_a_72b_model_deals_its_231_groups():
    config = transformers.Qwen2Config(
        hidden_size=8192, intermediate_size=29568, num_hidden_layers=1, num_attention_heads=64,
        num_key_value_heads=8, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128},
    )  # fmt: skip
    (cut,) = models.plan_for(config, 4)["model.layers.0.mlp.down_proj.weight"]
    assert cut == Shard(1, cut.sizes, unit=128) and sorted(cut.sizes) == [57, 58, 58, 58]


DOWN = "model.layers.1.mlp.down_proj"


def changing(part, change):
    return lambda tensors: tensors.update({f"{DOWN}.{part}": change(tensors[f"{DOWN}.{part}"])})


def without(part):
    return lambda tensors: tensors.pop(f"{DOWN}.{part}")


def last_is(value):
    return lambda x: x.flatten().index_fill(0, torch.tensor(x.numel() - 1), value).view_as(x)


BAD = [
    ("gptq", None, {"quant_method": "aqlm"}, r"quantized \('aqlm'\), and anyshard reads only gptq"),
    ("gptq", None, {"bits": 3}, "bits=3, and anyshard reads only 4, 8"),
    ("gptq", None, {"bits": 8}, r"scales has shape \(7, 64\), but a weight of \(64, 112\)"),
    ("gptq", None, {"group_size": 64}, r"scales has shape .* in groups of 64 needs \(4, 64\)"),
    ("gptq", None, {"group_size": "32"}, "group_size must be a multiple of 8"),
    ("gptq", None, {"checkpoint_format": "marlin"}, "format='marlin'"),
    ("gptq", None, {"quant_method": "awq"}, "scales has shape"),
    ("gptq", None, {"quant_method": "fp8"}, r"says quantized \(fp8\), but no weight is"),
    ("gptq", without("qzeros"), {}, f"lacks {DOWN}.qzeros"),
    ("gptq", without("qweight"), {}, f"has {DOWN}.qzeros, which belongs to a quantized weight"),
    ("gptq", changing("scales", last_is(torch.inf)), {}, "1.mlp.down_proj.weight has a scale that"),
    ("gptq ordered", without("g_idx"), {}, f"lacks {DOWN}.g_idx"),
    ("gptq ordered", changing("g_idx", last_is(7)), {}, "does not put 224 inputs into groups of 32"),
    ("awq", None, {"version": "gemv"}, "version='gemv'"),
    ("w4", changing("weight_scale", lambda x: x[:, 1:]), {}, r"weight_scale has shape \(64, 6\)"),
    ("w4", None, {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
    ("w4", None, {"transform_config": {"config_groups": {}}}, "transform_config"),
    ("w4", None, {"config_groups": ["x"]}, "settings of compressed-tensors are malformed"),
    ("w4 with zeros", without("weight_zero_point"), {}, f"lacks {DOWN}.weight_zero_point"),
    ("w8", without("weight_scale"), {}, "is stored as torch.int8"),
    ("fp8", None, {"weight_block_size": [32, 32]}, r"does not fit .* in blocks of \(32, 32\)"),
    ("nf4", changing("weight.absmax", lambda x: x[1:]), {}, r"absmax has shape \(223,\)"),
    ("nf4", changing("weight.quant_map", lambda x: -x), {}, "does not hold the values of nf4"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("form", "change", "settings", "message"), BAD, ids=[x[3][:30] for x in BAD]
)
def test_a_bad_checkpoint_is_named_on_every_rank(form, change, settings, message, tmp_path):
    edit(folder := write(tmp_path, form), change, **settings)

    def body(group):
        with pytest.raises(Exception, match=message):
            load(folder, group)
        assert anyshard.comm.all_reduce(torch.ones(1), group=group).item() == 3

    pool.run(body, 3, "shm")


def test_bad_requests(tmp_path):
    folder, floats = write(tmp_path, "gptq"), tmp_path / "floats"
    for config, message in [
        ({"bits": 5}, "bits, which is 4 or 8"),
        ({"bits": 4, "groups": 32}, "takes bits"),
        ({"bits": 4, "group_size": 0}, "group_size must be"),
        ({"bits": 4, "skip": ["layers"]}, "finds no layer"),
        (transformers.AwqConfig(), "does not quantize with 'awq'"),
        ("int8", "does not quantize with 'str'"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.load(floats, quantization_config=config)
    with pytest.warns(UserWarning, match="quantized already"):
        model = models.load(folder, quantization_config={"bits": 8})
    with pytest.raises(ValueError, match="Give its configuration"):
        models.plan_for(model, 2)
    (folder / "config.json").write_bytes((floats / "config.json").read_bytes())

    def body(group):
        with pytest.raises(ValueError, match="has no quantization_config that explains it"):
            load(folder, group)
        with pytest.raises(ValueError, match="Give its checkpoint"):
            settings = {"quant_method": "gptq"}
            models.shard(
                small_model("LlamaForCausalLM", quantization_config=settings), mesh_of(group)
            )

    pool.run(body, 2, "shm")


def test_the_trainer_resumes_what_is_left_to_train(tmp_path):
    small_model("LlamaForCausalLM", tie_word_embeddings=True).save_pretrained(tmp_path / "floats")

    def body(rank):
        jobs.as_under_torchrun(rank)
        options = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "learning_rate": 0.1}
        rows = [{"input_ids": [5 + i, 6, 7], "labels": [5 + i, 6, 7]} for i in range(16)]
        states = []
        for checkpoint in (None, str(tmp_path / "checkpoint-1")):
            model = models.load(
                tmp_path / "floats", quantization_config={"bits": 4, "embeddings": True}
            )
            states.append(copy.deepcopy(anyshard.full_state_dict(model)))
            arguments = transformers.TrainingArguments(str(tmp_path), **options)
            models.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
            states.append(anyshard.full_state_dict(model))
        assert_close(states[1], states[3])
        changed = [key for key, x in states[0].items() if not x.equal(states[1][key])]
        assert len(changed) == 5 and all("norm" in key for key in changed)

    jobs.run(body, 2)
