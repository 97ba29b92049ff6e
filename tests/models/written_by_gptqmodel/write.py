"""Writes the folders beside it with GPTQModel 7.7, which needs an environment of its own.

Each has the logits that GPTQModel computes once it has loaded the folder again.
"""

import shutil
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

FORMS = {
    "gptq": {"sym": False, "desc_act": False},
    "gptq-act-order": {"sym": True, "desc_act": True, "act_group_aware": False},
    "awq": {"sym": False, "quant_method": "awq", "format": "gemm"},
}
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1, "vocab_size": 32}

if __name__ == "__main__":
    torch.manual_seed(0)
    scratch = Path(tempfile.mkdtemp())
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=2, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).half().save_pretrained(scratch / "floats")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "0"))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, pad_token="0", eos_token="2")
    tokenizer.save_pretrained(scratch / "floats")
    rows = torch.randint(3, 32, (16, 1, 64))
    for name, settings in FORMS.items():
        how = QuantizeConfig(bits=4, group_size=32, device="cpu", offload_to_disk=False, **settings)
        model = GPTQModel.load(str(scratch / "floats"), how)
        model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in rows])
        model.save(str(scratch / name))
        backend = BACKEND.TORCH_AWQ if name == "awq" else BACKEND.TORCH
        model = GPTQModel.load(
            str(scratch / name), device="cpu", backend=backend, dtype=torch.float16
        )
        (folder := Path(__file__).with_name(name)).mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(scratch / name / file, folder / file)
        ids = rows[0, :, :12].clone()
        torch.save((ids, model(ids).logits.detach().float()), folder / "logits.pt")
