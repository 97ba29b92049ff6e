"""Small models of any class in `transformers`, and their comparison with a sharded copy."""

import copy
import dataclasses
import inspect
import warnings

import torch
import transformers

import anyshard
from anyshard import ShardedTensor
from pool import mesh_of

# On 3 ranks nothing here divides: 4 heads, 2 key heads, 5 experts, 131 tokens.
SIZES = {
    64: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim
        word_embed_proj_dim lru_width attention_hidden_size max_position_embeddings n_positions
        max_seq_len n_ctx context_length max_target_positions input_embedding_size
        output_embedding_size cross_attention_hidden_size mm_hidden_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        linear_num_value_heads linear_num_heads swa_num_attention_heads index_n_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads linear_num_key_heads num_experts_per_tok moe_topk
        top_k_experts moe_k num_experts_per_token moe_top_k swa_num_key_value_heads""",
    16: """head_dim d_kv d_head dim_head kv_channels attention_head_size v_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim swa_head_dim
        kv_lora_rank q_lora_rank o_lora_rank index_head_dim mamba_d_head mamba_head_dim
        hidden_size_per_layer_input""",
    104: """intermediate_size n_inner d_ff dff ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        d_inner dim_ff feed_forward_size intermediate_size_mlp dense_intermediate_size
        mlp_intermediate_size prefix_dense_intermediate_size""",
    40: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size""",
    5: "num_experts num_local_experts n_routed_experts moe_num_experts",
    131: "vocab_size vocab_size_per_layer_input unpadded_vocab_size text_vocab_size",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size
        mamba_n_heads mamba_num_heads chunk_size mamba_chunk_size laurel_rank index_topk""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}  # fmt: skip
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
    num_decoder_layers num_encoder_layers num_blocks depth""".split()
# What the sizes above would contradict.
SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 40, "moe_num_experts": 5},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip


def small_config(config_class, **changes):
    default = config_class()
    fields = {x.name: vars(default).get(x.name) for x in dataclasses.fields(default)}
    given = {name: SIZE_OF[name] for name in fields if name in SIZE_OF}
    if "qk_rope_head_dim" in given:  # latent attention has a key for every head
        given |= {
            name: n for name, n in [("num_key_value_heads", 4), ("head_dim", 8)] if name in given
        }
    depth = next((fields[name] for name in DEPTHS if isinstance(fields.get(name), int)), 0)
    by_layer = {
        k: v for k, v in fields.items() if isinstance(v, list | tuple) and len(v) == depth > 2
    }
    kinds = [v for k, v in by_layer.items() if "type" in k]
    # The first layer of each kind, and the last layer.
    kept = sorted({each.index(kind) for each in kinds for kind in each} | {0, depth - 1})
    given |= {name: max(len(kept), 2) for name in DEPTHS if name in fields}
    given |= {name: [SIZE_OF.get(name, v[i]) for i in kept] for name, v in by_layer.items()}
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            given[name] = small_config(type(value))
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            given[name] = 0 if "pad" in name else value if value in range(5) else 130
    given |= {"is_decoder": True} if "is_decoder" in fields else {}
    return config_class(**given | SPECIAL.get(config_class.model_type, {}) | changes)


def small_model(class_name, **changes):
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(small_config(model_class.config_class, **changes)).float().eval()
    with torch.no_grad():  # zeros and ones would hide a bias or a norm that is cut wrongly
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)
    return model


def sample(model):
    ids = torch.randint(5, 100, (2, 9), generator=torch.Generator().manual_seed(0))
    options = (
        {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    )
    return {"input_ids": ids, "labels": ids.clone(), **options}


def whole(x):
    return x.full_tensor() if isinstance(x, ShardedTensor) else x


def held(model):
    """The fraction of the weights that this rank holds."""
    pieces = (x.to_local() if isinstance(x, ShardedTensor) else x for x in model.parameters())
    return sum(x.numel() for x in pieces) / sum(x.numel() for x in model.parameters())


def sharded_copy(group, model, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* stay replicated")
        return anyshard.models.shard(copy.deepcopy(model), mesh_of(group), **options)


def assert_same_step(model, plain, inputs, through=None):
    """Compares the loss and every gradient. `through` is called in the model's place."""
    losses = [
        each(**copy.deepcopy(inputs)).loss
        for each in (model if through is None else through, plain)
    ]
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)
    gradients = [{n: whole(x.grad) for n, x in each.named_parameters()} for each in (model, plain)]
    scale = max(float(x.abs().max()) for x in gradients[1].values() if x is not None and x.numel())
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-5 * scale)


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)
