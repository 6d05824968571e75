"""A tiny, seeded model of almost any type in transformers, and inputs for it."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

# The first pattern that matches a setting's name gives its value, if it was larger.
SMALL = {
    r"(.*_)?vocab_size(_.*)?": 160,
    r"(?!num_feat)(.*_)?(num|n)_(.*_)?(layers?|blocks)|(en|de)coder_layers|depth": 4,
    r"(.*_)?(num_key_value|num_kv|n_kv)_heads": 4,
    r"(.*_)?(heads|n_head|num_head)": 4,
    r"qk_head_dim": 32,
    r"(.*_)?(qk_rope_head_dim|qk_nope_head_dim|rotary_dim)": 16,
    r"(.*_)?(head_dim|d_kv|d_head|head_size|kv_channels|state_size|d_state)": 16,
    r"(.*_)?(hidden_size(_global)?|d_model|n_embd|embed_dim|emb_dim)|dim": 64,
    r"(.*_)?embedding_(size|dim)": 64,
    r".*(intermediate_size.*|ffn_dim|d_ff|d_inner|ffn_hidden_size|hidden_dim|lora_rank|_width)": 64,
    r"(.*_)?(experts_per_tok|experts_per_token|moe_topk|moe_k|top_k|top_k_experts)": 2,
    r"(.*_)?(experts|expert_num)": 4,
    r"n_group|topk_group|(mamba_)?n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 128,
    r"(mamba_)?chunk_size": 8,
    r"(.*_)?token_(id|index)": 1,
    r"image_size": 32,
    r"patch_size": 8,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
HYBRID = {"layers_block_type": ["mamba", "hybrid"] * 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
DRAFT = {"vocab_size": 160, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
DRAFT |= {"head_dim": 16, "global_head_dim": 16, "num_key_value_heads": 1}
DRAFT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
# What shrinking by name leaves inconsistent, or a type's defaults leave unset.
CHANGES = {
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2, "layer_group_size": 2},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"d_model": 64, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 4}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_assistant": {"text_config": DRAFT, "backbone_hidden_size": 32},
    "gemma4_unified_assistant": {"text_config": DRAFT, "backbone_hidden_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minimax_m3_vl_text": {"num_experts_per_tok": 4},  # Or rounding changes who is chosen.
    "ministral": {"head_dim": 16},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in INDEXER.items()},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "wav2vec2-conformer": {"vocab_size": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba": HYBRID,
    "zamba2": HYBRID | {"attention_head_dim": 32, "attention_hidden_size": 128},
}
TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ctc": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
MOST_WEIGHTS = 40_000_000


def class_of(task, kind):
    name = TASKS[task][kind]
    return getattr(transformers, name if isinstance(name, str) else name[0])


def shrunk(config_class, defaults):
    """Only what changes, so that the class works out whatever follows from it."""
    changes = {}
    for key, value in vars(defaults).items():
        small = next((size for pattern, size in SMALL.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[key] = {"model_type": value.model_type} | shrunk(type(value), value)
        elif small and type(value) is int and value > small:
            changes[key] = small
    declared = getattr(config_class, "__dataclass_fields__", {})
    changes = {
        k: v
        for k, v in changes.items()
        if getattr(declared.get(k), "default", 0) is not None or isinstance(v, dict)
    }
    return changes | CHANGES.get(config_class.model_type, {})


def tiny_model(task, kind, dtype=torch.float32, **changes):
    model_class = class_of(task, kind)
    config_class = model_class.config_class
    settings = shrunk(config_class, config_class()) | changes
    with torch.device("meta"):
        size = model_class._from_config(config_class(**settings)).num_parameters()
    assert size <= MOST_WEIGHTS, f"it has {size:,} weights"
    torch.manual_seed(0)
    model = model_class._from_config(config_class(**settings), dtype=dtype).eval()
    for parameter in model.parameters():  # So that one made afresh shows.
        if parameter.is_floating_point():
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def tiny_mixture(kind, dtype=torch.float32, **changes):
    """Its experts move the logits, and can be split two ways."""
    model = tiny_model("causal", kind, dtype, num_hidden_layers=2, **changes)
    for parameter in model.parameters():
        if parameter.dim() == 3:
            parameter.data.normal_(std=0.15)
    return model


def inputs_for(model):
    config, name = model.config, model.main_input_name
    ids = torch.cat([torch.arange(3, 18), torch.tensor([1])])[None]
    waves = torch.linspace(0, 300, 1 << 20).sin().to(model.dtype)
    if name == "pixel_values":
        size = getattr(getattr(config, "vision_config", config), "image_size", 32)
        size = size if isinstance(size, int) else size[0]
        inputs = {name: waves[: 3 * size * size].view(1, 3, size, size)}
    elif name == "input_values":
        inputs = {name: waves[None, :4000]}
    elif name == "input_features":
        bins = getattr(config, "num_mel_bins", None)
        shape = (bins, 2 * config.max_source_positions) if bins else (64, 80)
        inputs = {name: waves[: shape[0] * shape[1]].view(1, *shape)}
    else:
        inputs = {"input_ids": ids}
    parameters = inspect.signature(model.forward).parameters
    if "shared_kv_states" in parameters:  # A draft model, which reads another's states.
        states = (waves[:256].view(1, 1, 16, 16),) * 2
        shared = {"full_attention": states, "sliding_attention": states}
        inputs = {"inputs_embeds": waves[:64].view(1, 1, 64), "shared_kv_states": shared}
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = ids
    return inputs | ({"use_cache": False} if "use_cache" in parameters else {})


def output_of(model):
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**inputs_for(model))[0]
