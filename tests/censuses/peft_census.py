"""Every method in PEFT's own list, on a small Llama and a mixture of experts, with seeds apart.

make census OF=peft_census ARGS="[method ...]"
"""

import copy
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers

import anyshard
import gpus
import jobs
import pool
from anyshard import models
from small_models import sample, sharded_copy, small_model

jobs.preload("anyshard.models", "small_models", "peft")
MODELS = "LlamaForCausalLM", "MixtralForCausalLM"
# Projections that are cut by rows and by columns. The Llama has a `down_proj` too.
TARGETS = ["q_proj", "v_proj", "o_proj", "down_proj"]
SEED = 100  # of the first rank
PROMPT = {"num_virtual_tokens": 3}
# What a method needs, or its defaults contradict in so small a model. Dropout is off, since its
# mask on a cut tensor is not the one of one process.
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 2, "target_modules": None},
    "C3A": {"block_size": 8},
    "CARTRIDGE": PROMPT,
    "CPT": {"cpt_token_ids": [5, 6, 7], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 4]},
    "FOURIERFT": {"n_frequency": 100},
    "FROD": {"progressbar": False},
    "IA3": {"feedforward_modules": ["o_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 8},
    "MULTITASK_PROMPT_TUNING": PROMPT,
    "OFT": {"oft_block_size": 8},
    "P_TUNING": PROMPT | {"encoder_hidden_size": 16},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "PSOFT": {"r": 8},
    "ROAD": {"group_size": 8},
    "SHADOW": {"shadow_dropout": 0.0, "target_modules": None},
    "SHIRA": {"r": 4},
    "TRAINABLE_TOKENS": {"token_indices": [7, 50, 99], "target_modules": ["embed_tokens"]},
    "VBLORA": {"vector_length": 8, "num_vectors": 16},
    "WAVEFT": {"n_frequency": 100},
    "XLORA": {"hidden_size": 64, "xlora_size": 8, "xlora_depth": 2, "xlora_dropout_p": 0.0},
}
# Forms of LoRA and of prompt tuning that compute with the model's weights.
FORMS = {
    "LORA dora": {"use_dora": True, "init_lora_weights": False},
    "LORA pissa": {"init_lora_weights": "pissa"},
    "LORA pissa, fast": {"init_lora_weights": "pissa_niter_4"},
    "LORA olora": {"init_lora_weights": "olora"},
    "LORA orthogonal": {"init_lora_weights": "orthogonal"},
    "LORA experts": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "LORA vocabulary": {"target_modules": ["embed_tokens", "lm_head"]},
    "LORA vocabulary, dora": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "LORA head and tokens": {"modules_to_save": ["lm_head"], "trainable_token_indices": [7, 99]},
    "PROMPT_TUNING vocabulary": {"prompt_tuning_init": "SAMPLE_VOCAB"},
}
METHODS = [*sorted(each.value for each in peft.PeftType), *FORMS]


def config_for(method, base, folder):
    kind = method.split()[0]
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(kind)]
    takes_targets = "target_modules" in config_class.__dataclass_fields__
    options = {"target_modules": TARGETS} if takes_targets else {}
    if kind == "XLORA":
        options["adapters"] = {name: str(folder / name) for name in "01"}
        torch.manual_seed(0)
        for place in options["adapters"].values():
            lora = peft.LoraConfig(target_modules=TARGETS[:3], init_lora_weights=False)
            peft.get_peft_model(copy.deepcopy(base), lora).save_pretrained(place)
    options |= OPTIONS.get(kind, {}) | FORMS.get(method, {})
    return config_class(task_type="CAUSAL_LM", **options)


def story(base, new_base, config, inputs, seed, folder):
    """Yields the name and the result of each stage, or its error."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(new_base(base), copy.deepcopy(config)).train()

    def loss_of(each):
        torch.manual_seed(seed)
        return each(**copy.deepcopy(inputs)).loss

    def train():
        optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=1.0)
        losses = []
        for _ in range(3):
            losses.append(loss_of(model))
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        return [float(x.detach()) for x in losses], anyshard.full_state_dict(model)

    def generate():
        given = {name: x for name, x in inputs.items() if name != "labels"}
        return model.generate(**given, max_new_tokens=3)

    def save_and_load():
        models.save(model, folder) if hasattr(model, "_anyshard") else model.save_pretrained(folder)
        losses = []
        for each in (new_base(base), copy.deepcopy(base)):
            torch.manual_seed(seed if hasattr(each, "_anyshard") else SEED)
            is_adalora = config.peft_type == "ADALORA"  # whose loss needs a trainable adapter
            loaded = peft.PeftModel.from_pretrained(
                each, str(folder), is_trainable=is_adalora, torch_device="cpu"
            )
            losses.append(float(loss_of(loaded.eval()).detach()))
        return losses

    def merge():
        return anyshard.full_state_dict(model.merge_and_unload())

    for stage in (train, generate, save_and_load, merge):
        try:
            yield stage.__name__, stage()
        except Exception as error:
            yield stage.__name__, error


def compare(group, method, name, folder):
    """Gives the stages that work in one process, and those of them that gather. Raises unless the
    sharded model gives the same in each."""
    transformers.logging.set_verbosity_error()
    base = small_model(name, use_cache=method != "XLORA").to(pool.device())
    own, inputs = folder / f"{dist.get_rank()}", sample(base)
    if "TUNING" in method or method == "CARTRIDGE":
        del inputs["use_cache"]
    if method in ("POLY", "MULTITASK_PROMPT_TUNING"):
        inputs["task_ids"] = torch.zeros(2, dtype=torch.int64)
    inputs = {key: pool.on_device(x) for key, x in inputs.items()}
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        config = config_for(method, base, own)
        try:
            expected = dict(story(base, copy.deepcopy, config, inputs, SEED, own / "plain"))
        except Exception:
            return [], []
        works = [stage for stage, x in expected.items() if not isinstance(x, Exception)]
        if "train" not in works:
            return [], []
        seed, gathers = SEED + dist.get_rank(), []
        stages = story(
            base, lambda x: sharded_copy(group, x), config, inputs, seed, folder / "ours"
        )
        for stage, result in stages:
            if stage in works and isinstance(result, Exception):
                raise result
            if stage in works:
                message = f"{stage}: {{}}".format
                torch.testing.assert_close(
                    result, expected[stage], rtol=1e-3, atol=2e-4, msg=message
                )
            if any(each.category is anyshard.GatherWarning for each in seen):
                gathers.append(stage)
            seen.clear()
    return works, gathers


def main():
    failures, transport = 0, "gpu" if gpus.COUNT else "shm"
    for method in sys.argv[1:] or METHODS:
        for name in MODELS:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    works, gathers = pool.run(
                        compare, 3, transport, method=method, name=name, folder=Path(folder)
                    )[0]
                    verdict = f"{', '.join(works) or 'not in one process'}"
                    verdict += f"; gathers in {', '.join(gathers)}" * bool(gathers)
                except AssertionError:
                    failures += 1
                    verdict = "FAILS\n" + traceback.format_exc()
            print(f"{method:26}{name:20}{verdict}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
