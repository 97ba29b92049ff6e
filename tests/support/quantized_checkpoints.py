"""Writes a small model in each quantized format, and beside it the dequantized model: the oracle.

A format's own library packs and dequantizes where it runs on CPUs. GPTQ and AWQ are packed here, one
number at a time, and tests/models/written_by_gptqmodel/ has what their library wrote.
"""

import json
import re
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers

from small_models import small_model

PROJECTIONS = r"(_proj|\.w[123]|\.c_(attn|fc))\.weight$"


def _words(numbers, bits, places=None):
    """Packs along dim 0. The i-th number of a word is the `places[i]`-th of its neighbours."""
    count = 32 // bits
    words = sum(
        numbers[at::count].long() << bits * i for i, at in enumerate(places or range(count))
    )
    return words.to(torch.int32).contiguous()


def _asymmetric(weight, bits, group_of):
    """Codes of (inputs, outputs), zeros and scales of (groups, outputs), and the values."""
    shape = int(group_of.max()) + 1, len(weight)
    scales = (torch.rand(shape).add(1) * 2 * weight.abs().max() / 2**bits).half()
    zeros = torch.randint(2 ** (bits - 1) - 3, 2 ** (bits - 1) + 3, shape)
    codes = (weight.t() / scales[group_of] + zeros[group_of]).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, ((codes - zeros[group_of]) * scales[group_of].float()).t()


def gptq(bits=4, group_size=32, desc_act=False, checkpoint_format="gptq"):
    def pack(weight):
        width = weight.shape[1]
        group_of = torch.arange(width) // (width if group_size == -1 else group_size)
        if desc_act:  # alike for layers with one input, as their Hessian is
            group_of = group_of[torch.randperm(width, generator=torch.Generator().manual_seed(1))]
        codes, zeros, scales, values = _asymmetric(weight, bits, group_of)
        zeros = _words(zeros.t() - int(checkpoint_format == "gptq"), bits).t()
        stored = {"qweight": _words(codes, bits), "qzeros": zeros, "scales": scales}
        return stored | {"g_idx": group_of.int()}, values

    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act}
    return pack, {
        "quant_method": "gptq",
        "checkpoint_format": checkpoint_format.upper(),
        **settings,
    }


def awq():
    def pack(weight):
        codes, zeros, scales, values = _asymmetric(weight, 4, torch.arange(weight.shape[1]) // 32)
        qweight, qzeros = (_words(x.t(), 4, [0, 2, 4, 6, 1, 3, 5, 7]).t() for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values

    return pack, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}


def compressed_scales(weight, args):
    from compressed_tensors.quantization.utils import calculate_qparams

    rows, width = weight.shape
    block = {
        "tensor": (rows, width), "channel": (1, width), "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]  # fmt: skip
    least, most = (
        sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1)
    )
    found = calculate_qparams(least, most, args)
    return [x.flatten() for x in found] if args.strategy == "tensor" else found


def compressed(kind, **settings):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    compressor = BaseCompressor.get_value_from_registry(kind)

    def pack(weight):
        scales, zeros = compressed_scales(weight, scheme.weights)
        given = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        stored = compressor.compress(given, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return pack, {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups}


def fp8(block=(16, 32)):
    def pack(weight):
        scales = torch.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        spread = spread[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread

    return pack, {"quant_method": "fp8", "weight_block_size": list(block)}


def bnb(kind="nf4", nested=True):
    functional = pytest.importorskip("bitsandbytes").functional

    def pack(weight):
        codes, state = functional.quantize_4bit(
            weight, blocksize=64, compress_statistics=nested, quant_type=kind
        )
        stored = {f"weight.{key}": x for key, x in state.as_dict(packed=True).items()}
        return stored | {"weight": codes}, functional.dequantize_4bit(codes, state).view_as(weight)

    return pack, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}


FORMATS = {
    "gptq": gptq,
    "gptq ordered": partial(gptq, desc_act=True),
    "gptq v2, 8 bits, ordered": partial(gptq, 8, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq by rows": partial(gptq, group_size=-1),
    "gptq with a short group": partial(gptq, group_size=128),
    "awq": awq,
    "w4": partial(compressed, "pack-quantized", num_bits=4, strategy="group", group_size=32),
    "w4 with zeros": partial(
        compressed, "pack-quantized", num_bits=4, strategy="group", group_size=16, symmetric=False
    ),
    "w8 packed": partial(compressed, "pack-quantized", strategy="channel", symmetric=False),
    "w8": partial(compressed, "int-quantized", strategy="channel"),
    "fp8 by tensors": partial(compressed, "float-quantized", type="float", strategy="tensor"),
    "fp8 compressed": partial(
        compressed, "float-quantized", type="float", strategy="block", block_structure=[16, 32]
    ),
    "fp8": fp8,
    "fp8 with short blocks": partial(fp8, (128, 128)),
    "nf4": bnb,
    "fp4": partial(bnb, "fp4", nested=False),
}


def edit(folder, change=None, **settings):
    """`change` gets the tensors. `settings` go into the quantization_config."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {key: x.clone() for key, x in tensors.items()}
    if change:
        change(tensors)
    tensors = {key: x.contiguous().clone() for key, x in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    if settings:
        config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def write(folder, form, name="LlamaForCausalLM", **sizes):
    """Writes `folder`/quantized and `folder`/floats. By default the MLP has 7 groups of 32."""
    model = small_model(name, **sizes or {"intermediate_size": 224})
    pack, settings = FORMATS[form]()
    values = {}

    def quantize(tensors):
        for key in [key for key in tensors if re.search(PROJECTIONS, key)]:
            turn = torch.t if name.startswith("GPT2") else torch.clone
            stored, found = pack(turn(tensors.pop(key)).contiguous())
            values[key] = turn(found.float())
            tensors.update({key.removesuffix("weight") + part: x for part, x in stored.items()})

    for each in ("quantized", "floats"):
        model.save_pretrained(folder / each)
    edit(folder / "quantized", quantize, **settings)
    edit(folder / "floats", lambda tensors: tensors.update(values))
    return folder / "quantized"


def write_mxfp4(folder):
    """`transformers` dequantizes it."""
    model = small_model("GptOssForCausalLM", intermediate_size=160, sliding_window=4)
    model.save_pretrained(folder / "quantized")

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, width, rows = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, rows, width // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
            tensors.update({f"{key}_blocks": blocks, f"{key}_scales": scales})

    edit(folder / "quantized", quantize, quant_method="mxfp4")
    save_dequantized(folder, transformers.Mxfp4Config(dequantize=True))
    return folder / "quantized"


def save_dequantized(folder, config):
    read = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "quantized", quantization_config=config, dtype=torch.float32
    )
    vars(read.config).pop("quantization_config", None)
    plain = type(read)(read.config)
    plain.load_state_dict(read.state_dict())
    plain.save_pretrained(folder / "floats")


def oracle(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "floats", **options)


def oracle_with_adapter(folder):
    import peft

    options = {"is_trainable": True, "torch_device": "cpu"}
    return peft.PeftModel.from_pretrained(oracle(folder), folder / "adapter", **options)
