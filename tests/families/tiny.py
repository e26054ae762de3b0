"""A tiny random checkpoint of any decoder family, made by shrinking its default config."""

import copy

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto import modeling_auto

from tests.families.overrides import NOT_BUILT, OVERRIDES

VOCABULARY, LAYERS, EXPERTS = 272, 4, 8
_MAX_VALUES = 30_000_000
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    512: "max_position_embeddings n_positions",
    48: "intermediate_size intermediate_size_mlp ffn_dim n_inner ffn_hidden_size dff d_ff d_inner "
    "dense_intermediate_size decoder_ffn_dim encoder_ffn_dim prefix_dense_intermediate_size",
    32: "hidden_size d_model n_embd embed_dim embedding_size emb_dim out_hidden_size lru_width "
    "word_embed_proj_dim projection_dim projector_hidden_size text_hidden_size output_dim "
    "attention_hidden_size input_embedding_size output_embedding_size codebook_dim mlp_dim "
    "adapter_in_dim adapter_out_dim adapter_input_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size expert_intermediate_size "
    "kv_lora_rank q_lora_rank o_lora_rank index_head_dim sliding_window sliding_window_size "
    "attention_chunk_size mamba_chunk_size chunk_size attention_window_size mamba_d_head "
    "mamba_head_dim",
    8: "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim swa_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim kv_channels rotary_dim "
    "hidden_size_per_layer_input mamba_d_state ssm_state_size state_size laurel_rank index_topk "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads "
    f"mamba_n_heads mamba_num_heads {_DEPTHS}",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok "
    "top_k_experts moe_topk moe_k index_n_heads o_groups num_global_key_value_heads n_groups",
    1: "first_k_dense_replace n_group topk_group num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def families():
    """Every type that transformers runs as a causal model, alone or inside a multimodal one."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted({*causal, *multimodal} - NOT_BUILT.keys())


def auto_class(config):
    """The multimodal class comes first, since that is how such checkpoints are published."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def tiny_config(family):
    kind = transformers.CONFIG_MAPPING[family]
    return kind.from_dict(_shrink(kind().to_dict()))


def save_tiny(folder, family, dtype=torch.bfloat16, shard_size="200KB"):
    config = tiny_config(family)
    if config.is_encoder_decoder and auto_class(config) is not transformers.AutoModelForCausalLM:
        # Its config alone gets it refused.
        config.save_pretrained(folder)
        save_file({"unused": torch.zeros(1)}, folder / "model.safetensors")
        return folder
    with torch.device("meta"):
        values = auto_class(config).from_config(copy.deepcopy(config)).num_parameters()
    if values > _MAX_VALUES:
        raise ValueError(f"it still has {values:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        # Weights that start as zeros or ones would hide rows that were swapped.
        for name, weight in model.state_dict(keep_vars=True).items():
            if name.endswith("tid2eid"):
                weight.copy_(torch.rand(len(weight), EXPERTS).argsort()[:, : weight.shape[1]])
            elif weight.is_floating_point() and weight.requires_grad:
                weight.add_(torch.randn_like(weight) * 0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def _shrink(config):
    depth = next((config[n] for n in _DEPTHS.split() if config.get(n)), None)
    small = {}
    for name, value in config.items():
        if name == "per_layer_config":
            value = {}
        elif isinstance(value, dict) and name.endswith(("config", "parameters")):
            value = _shrink(value)
        elif type(value) is int and value > 0 and name in SIZES:
            value = SIZES[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            value = VOCABULARY - 1 - value % 8
        elif name == "mrope_section":
            value = [2, 1, 1]
        elif isinstance(value, list) and len(value) == depth:
            value = _of_each_kind(value, SIZES.get(name.removesuffix("_per_layer")))
        elif name == "is_decoder":
            value = True
        small[name] = value
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small.get("num_attention_heads")
        small |= {"qk_head_dim": 16} if "qk_head_dim" in small else {}
    if "initializer_range" in small:
        small["initializer_range"] = 0.1
    return _merge(small, OVERRIDES.get(config.get("model_type"), {}))


def _of_each_kind(by_layer, size):
    """Shorten a list that has an entry for each layer, and keep the kinds of layer in it."""
    if size:
        return [size] * LAYERS
    kinds = [entry for n, entry in enumerate(by_layer) if entry not in by_layer[:n]][:LAYERS]
    return kinds[:1] * (LAYERS - len(kinds)) + kinds


def _merge(config, changes):
    return config | {
        name: _merge(config[name], value)
        if isinstance(value, dict) and isinstance(config.get(name), dict)
        else value
        for name, value in changes.items()
    }
