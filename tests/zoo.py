"""Today's architectures, as tiny random checkpoints in the classes that their publishers use."""

import torch
import transformers

import tiny

BASE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48,
        "max_position_embeddings": 256, "initializer_range": 0.2}  # fmt: skip
DECODER = BASE | {"num_key_value_heads": 2, "head_dim": 8}
WINDOW = {"sliding_window": 48}  # beyond the self-check's examples, and within the rows
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}
STRONG_ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
DELTA_NET = DECODER | {
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "head_dim": 32, "layer_types": ["linear_attention", "full_attention"],
}  # fmt: skip
MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 8,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 16,
}
TOWER = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
IMAGES = TOWER | {"image_size": 8, "patch_size": 4}
QWEN_IMAGES = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 4,
    "out_hidden_size": 32,
}
GEMMA3 = DECODER | WINDOW | MIXED | {"query_pre_attn_scalar": 8}
SHARED_KV = DECODER | WINDOW | {
    "vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8, "num_hidden_layers": 4,
    "num_kv_shared_layers": 2, "layer_types": MIXED["layer_types"] * 2,
}  # fmt: skip
GEMMA4 = SHARED_KV | {"global_head_dim": 16}
LLAMA4 = DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 48, "attention_chunk_size": 48,
                    "no_rope_layer_interval": 2}  # fmt: skip
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}

# By model type. A plus sign sets a variant apart.
DECODERS = {
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER | {"tie_word_embeddings": True},
    "qwen3_moe": DECODER | QWEN_EXPERTS,
    "qwen3_moe+router": DECODER | QWEN_EXPERTS | STRONG_ROUTER_LOSS,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5": {"text_config": DELTA_NET, "vision_config": QWEN_IMAGES},
    "qwen3_5_moe": {"text_config": DELTA_NET | SHARED_EXPERT, "vision_config": QWEN_IMAGES},
    "gemma": DECODER,
    "gemma2": DECODER | WINDOW | {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": GEMMA3, "vision_config": IMAGES, "mm_tokens_per_image": 4},
    "gemma3n_text": SHARED_KV | {"laurel_rank": 4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4, "audio_config": None,
               "vision_config": TOWER | {"num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 16}},
    "mistral": DECODER | WINDOW,
    "mistral3": {"text_config": DECODER | {"model_type": "mistral", "sliding_window": None},
                 "vision_config": IMAGES | {"model_type": "pixtral", "head_dim": 8}},
    "mixtral": DECODER | EXPERTS,
    "mixtral+router": DECODER | EXPERTS | STRONG_ROUTER_LOSS,
    "phi3": BASE | WINDOW | {"num_key_value_heads": 2},
    "phi3+longrope": BASE | {"num_key_value_heads": 2, "original_max_position_embeddings": 128,
                             "rope_parameters": LONG_ROPE},
    "gpt_oss": DECODER | WINDOW | EXPERTS,
    "deepseek_v3": tiny.OTHERS["deepseek_v3"],
    "glm4": DECODER,
    "glm4_moe": DECODER | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "granite": DECODER | {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.3},
    "granitemoehybrid": BASE | MAMBA | EXPERTS | {"num_key_value_heads": 2, "shared_intermediate_size": 32,
                                                  "layer_types": ["mamba", "attention"]},
    "olmo2": DECODER,
    "cohere2": DECODER | WINDOW | MIXED | {"logit_scale": 0.25},
    "smollm3": DECODER | {"no_rope_layer_interval": 2},
    "lfm2": tiny.OTHERS["lfm2"],
    "falcon_h1": DECODER | MAMBA | {"mamba_d_ssm": 64},
    "mamba2": {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 8, "state_size": 8,
               "n_groups": 1, "chunk_size": 16},
    "llama4_text": LLAMA4,
    "llama4": {"text_config": LLAMA4,
               "vision_config": IMAGES | {"intermediate_size": 128, "vision_output_dim": 32,
                                          "projector_input_dim": 32, "projector_output_dim": 32}},
}  # fmt: skip
ENCODERS = {
    "modernbert": tiny.ENCODERS["modernbert"] | {"local_attention": 96},
    "deberta-v2": tiny.WITH_OWN_ATTENTION["deberta-v2"] | {"position_buckets": 64, "share_att_key": True,
                                                   "norm_rel_ebd": "layer_norm", "position_biased_input": False},
    "xlm-roberta": BASE | {"type_vocab_size": 1},
    "electra": BASE | {"embedding_size": 16},
    "albert": BASE | {"embedding_size": 16},
}  # fmt: skip
ALL = DECODERS | ENCODERS


def auto_class(name):
    if name in ENCODERS:
        return transformers.AutoModelForSequenceClassification
    if "text_config" in DECODERS[name]:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save(folder, name):
    settings = dict(ALL[name])
    own = {"vocab_size": 400, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    if "text_config" in settings:
        settings["text_config"] = settings["text_config"] | own
    else:
        settings |= own
    if name in ENCODERS:
        settings["id2label"] = dict(enumerate(sorted(tiny.TOPICS)))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.partition("+")[0], **settings)
    model = auto_class(name).from_config(config)
    with torch.no_grad():  # as after pretraining, no norm, bias or sink is still at its start
        for weight in model.parameters():
            if weight.ndim == 1 or not weight.any():
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tiny.tokenizer(encoder=name in ENCODERS).save_pretrained(folder)
    return str(folder)
