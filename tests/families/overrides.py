"""What a family's tiny config needs beyond the common sizes, by model type.

Some entries make a config valid. Others turn on the experts, or a kind of layer, that the default
config or its first four layers lack.
"""

_MROPE = {"rope_parameters": {"mrope_section": [2, 1, 1]}}
_HEAD = {"head_dim": 8}
_ROUTED = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_GEMMA4 = {"per_layer_config": {"3": {"head_dim": 16}}}
_GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
_ADAPTER = {"vision_feature_layer": [1, 0]}
_TWO_SHARED = {"layers_block_type": ["linear_attention", "hybrid"] * 2}

NOT_BUILT = {
    **dict.fromkeys(["fast_vlm", "gemma3n", "perception_lm"], "its vision tower needs timm"),
    **dict.fromkeys(["evolla", "musicgen", "musicgen_melody"], "no auto class builds it"),
    "shieldgemma2": "transformers does not load what it saves",
    "gemma4_assistant": "its default config is not valid",
}
OVERRIDES = {
    "apertus1p5": {"image_token_offset": 260, "audio_token_offset": 264},
    "apertus1p5_vision_tokenizer": {"codebook_size": 4, "base_channels": 32},
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2},
    "bamba": {"attn_layer_indices": [2]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32},
    "chameleon": {
        "vocabulary_map": {"<image>": 271},
    },
    "chameleon_vqgan": {"base_channels": 32, "channel_multiplier": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"moe_top_k": 2},
    },
    "deepseek_ocr2_text": _ROUTED | {"mlp_layer_types": ["dense", *["sparse"] * 3]},
    "deepseek_v2": _ROUTED,
    "diffusion_gemma_text": _GEMMA4 | _GEMMA4_MOE,
    "dory": {
        "layer_types": None,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
    },
    "dots1": _ROUTED | {"n_routed_experts": 8, "n_shared_experts": 1},
    "dots3_note_text": {
        "per_layer_config": {"3": {"head_dim": 16}},
        "shared_experts_intermediate_size": 16,
    },
    "emu3": {"vocabulary_map": {"<image>": 271}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1]},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"mrope_section": [1, 1, 2]},
        "moe_intermediate_size": [16, 8],
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": _GEMMA4 | _GEMMA4_MOE,
    "gemma4_unified_text": _GEMMA4,
    "git_vision_model": {"num_hidden_layers": 1},
    "glm4v_moe_text": {"rope_parameters": {"mrope_section": [1, 1, 0]}},
    "glm4v_text": _MROPE,
    "glm5_next_text": {"index_kpool": 4},
    "glm_ocr_text": _MROPE,
    "gpt_oss": {"intermediate_size": 64},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/1",
        "vision_config": {"hidden_size": 64},
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "hunyuan_vl_text": _HEAD | {"rope_parameters": {"mrope_section": [1, 1, 1, 1]}},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus_vqgan": {"base_channels": 32},
    "kolibri1_1": {"index_layers": [3], "head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"zero_expert_num": 4},
    "mamba2": {"head_dim": 16},
    "ministral": _HEAD,
    "mistral4": {"head_dim": 16},
    "molmo2_adapter": _ADAPTER,
    "molmo3_adapter": _ADAPTER,
    "muse_spark_audio": {"hidden_sizes": [32] * 4},
    "muse_spark_text": {"moe_hidden_size": 16},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl_text": _MROPE,
    "phi4_multimodal_audio": {"num_blocks": 1},
    "phi4_multimodal_vision": {"num_hidden_layers": 2},
    "qwen2_5_omni_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [2],
        "eos_token_id": 3,
        "ple_embed_dim": 32,
        "ngram_vocab_size_base": 64,
        "split_ngram_parts": 4,
    },
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 32], "hash_seed": 0},
    "step3p5": {"sliding_window": 16},
    "wavtokenizer_encoder": {"codebook_size": 4},
    "xlnet": {"d_head": 8},
    "xlstm": {"embedding_dim": 32, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": _TWO_SHARED | {"attention_head_dim": 16, "attention_hidden_size": 64},
    "zamba2": _TWO_SHARED
    | {"hybrid_layer_ids": [1, 3], "mamba_headdim": 8, "attention_head_dim": 16}
    | {"attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}
