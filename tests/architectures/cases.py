"""The models of the sweep."""

from dataclasses import dataclass, field

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

IMAGE_TOKEN = 95


@dataclass(frozen=True)
class Case:
    """`task` completes the name of a class AutoModelFor..., and `options` are fields of the config."""

    model_type: str
    task: str = "CausalLM"
    options: dict = field(default_factory=dict)


_MAMBA = {"mamba_expand": 1}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_INDEXER = {
    # With few heads many scores are exactly zero, and topk may break ties differently on each device.
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
# Where fields depend on each other, or have no usable default.
OVERRIDES = {
    "bamba": _MAMBA,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "cpmant": {"init_std": 0.02},  # Its default saturates attention, and the gradients are mostly rounding.
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note": {"text_config": {"per_layer_config": None}},
    "dots3_note_text": {"per_layer_config": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "hunyuan_v1_moe": {"num_experts": 2},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"expand": 1},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [4, 6],
        "local_attn_chunk_length": 8,
        # It seeds its dropout from the clock.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
}

# Settings that scale or cap the logits, whose defaults do little or nothing.
_CAPPED = ("gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "nanochat", "vaultgemma")
_LOGITS = {
    **{name: {"final_logit_softcapping": 0.7} for name in _CAPPED},
    "cohere": {"logit_scale": 0.3},
    "cohere2": {"logit_scale": 3.0},
    "falcon_h1": {"lm_head_multiplier": 0.4, "mamba_rms_norm": True},
    "granite": {"logits_scaling": 4.0},
    "granitemoe": {"logits_scaling": 4.0},
    "granitemoehybrid": {"logits_scaling": 0.25},
    "hyperclovax": {"logits_scaling": 3.0},
    "minicpm3": {"dim_model_base": 16},
    "recurrent_gemma": {"logits_soft_cap": 0.7},
    "xlstm": {"output_logit_soft_cap": 0.7},
}
CAUSAL = {name: Case(name, options=_LOGITS.get(name, {})) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}

_DRAFTS = "it drafts tokens from another model's states, and cannot run alone"
_AUDIO = "its config is that of a text encoder, an audio codec and a decoder together"
# The types that cannot take a step on tokens and labels even without polykernel.
CANNOT_RUN = {
    "gemma3n": "its vision tower needs timm; `gemma3n_text` is its language model",
    "gemma4_assistant": _DRAFTS,
    "gemma4_unified_assistant": _DRAFTS,
    "musicgen": _AUDIO,
    "musicgen_melody": _AUDIO,
}

_IMAGE_TOKEN = {"image_token_id": IMAGE_TOKEN}
_QWEN_VL = _IMAGE_TOKEN | {
    "text_config": {"rope_parameters": _SECTIONS},
    "vision_config": {"out_hidden_size": 64, "deepstack_visual_indexes": [0], "fullatt_block_indexes": [1]},
}
_LLAMA_4 = {
    "image_token_index": IMAGE_TOKEN,
    "vision_config": {
        "intermediate_size": 256,
        "vision_output_dim": 64,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
    },
}
OTHERS = {
    f"{case.model_type} ({case.task})": case
    for case in [
        *(Case(name, "MaskedLM") for name in ("bert", "roberta", "deberta-v2", "modernbert", "eurobert")),
        Case("t5", "Seq2SeqLM", {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}),
        *(Case(name, "Seq2SeqLM") for name in ("bart", "t5gemma")),
        *(Case(name, "ImageClassification") for name in ("vit", "clip", "siglip")),
        Case("dinov2", "ImageClassification", {"use_swiglu_ffn": True}),
        Case(
            "convnext", "ImageClassification", {"hidden_sizes": [8] * 4, "depths": [1] * 4, "patch_size": 2}
        ),
        Case("llama4", "ImageTextToText", _LLAMA_4),
        Case("llava", "ImageTextToText", {"image_token_index": IMAGE_TOKEN}),
        Case("gemma3", "ImageTextToText", {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 16}),
        Case("qwen2_5_vl", "ImageTextToText", _QWEN_VL),
        Case("qwen3_vl", "ImageTextToText", _QWEN_VL),
    ]
}

CASES = {name: case for name, case in CAUSAL.items() if name not in CANNOT_RUN} | OTHERS
