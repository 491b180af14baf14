"""A small model of any architecture in transformers, made by shrinking its config's fields by name."""

import dataclasses
import re

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

VOCABULARY, LAYERS, WIDTH, HEADS, HEAD, EXPERTS = 96, 2, 64, 4, 16, 2
LARGEST_PARAMETER = 4_000_000

LAYER_COUNTS = r"(num_(hidden|encoder|decoder)|num|n|encoder|decoder)_layers?|depth|num_blocks"
# The first pattern that matches a field's whole name gives its largest value.
SIZES = {
    r"\w*vocab\w*": VOCABULARY,
    r"hidden_size(_global)?|d_model|n_embd|emb_dim|\w*embed\w*_(size|dim)|lru_width|mamba_d_ssm": WIDTH,
    r"adapter_\w*(dim|put_size)": WIDTH,
    LAYER_COUNTS: LAYERS,
    r"n_(input|output|recurrent)_layers|num_layers_per_stack": 1,
    r"qk_(nope|rope)_head_dim|rotary_dim": HEAD // 2,
    r"\w*(head_dim|head_size|d_head)|d_kv|dim_head|kv_channels": HEAD,
    r"\w*heads|n_head": HEADS,
    r"\w*(intermediate|ffn|inner)\w*|\w*_ff|dff|feed_forward_size": 32,
    r"\w*(rank|state_size|d_state|chunk_size)|hidden_size_per_layer_input": 16,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"\w*n_groups": 2,
    r"\w*experts": EXPERTS,
    r"num_kv_shared_layers": 0,
    r"image_size": 32,
    r"patch_size": 8,
}
# Set whatever the default. Every token goes to every expert, as a near tie could fall either way in bf16.
FIXED = {r"\w*experts_per_tok\w*|moe_(top_?)?k": EXPERTS}
# Fields that some configs leave empty although their model needs them.
WHEN_EMPTY = {
    "head_dim": HEAD,
    "num_key_value_heads": HEADS,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
}


def small_model(auto_class, model_type, overrides):
    """`overrides` are fields to set, with a dictionary of them for each config inside."""
    config = _shrunk(transformers.CONFIG_MAPPING[model_type](), overrides)
    if hasattr(config, "is_decoder") and auto_class is transformers.AutoModelForCausalLM:
        config.is_decoder = True
    with register_module_parameter_registration_hook(_refuse_large):
        return auto_class.from_config(config, dtype=torch.float32)


def _shrunk(config, overrides):
    fields = {field.name: vars(config).get(field.name) for field in dataclasses.fields(config)}
    settings = {name: size for name, value in fields.items() if (size := _size(name, value)) is not value}
    if 0 < (fields.get("num_key_value_heads") or 0) < (fields.get("num_attention_heads") or 0):
        settings["num_key_value_heads"] = HEADS // 2
    settings |= _one_layer_of_each_kind(fields | settings, fields) | overrides
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, overrides.get(name, {}))
    return type(config)(**settings)


def _size(name, value):
    if fixed := _look_up(FIXED, name):
        return fixed
    if isinstance(value, list) and re.fullmatch(r"\w*intermediate_size", name):
        return [_size(name, item) for item in value]
    if type(value) is not int:
        return WHEN_EMPTY.get(name) if value is None else value
    if name.endswith("_token_id"):
        return value if value < VOCABULARY else value % 3
    return min(value, _look_up(SIZES, name, value))


def _look_up(table, name, default=None):
    return next((value for names, value in table.items() if re.fullmatch(names, name)), default)


def _one_layer_of_each_kind(shrunk, fields):
    """The lists that have an entry for each layer, cut down to layers that differ."""
    counts = [name for name, value in fields.items() if re.fullmatch(LAYER_COUNTS, name) and value]
    lists = {
        name: shrunk[name]
        for name, value in fields.items()
        if isinstance(value, (list, tuple)) and counts and len(value) == fields[counts[0]] > LAYERS
    }
    named = [value for value in lists.values() if isinstance(value[0], str)]
    if not named:
        return {name: value[:LAYERS] for name, value in lists.items() if fields[name] != [*range(len(value))]}
    kinds = list(zip(*named, strict=True))
    kept = sorted({*range(LAYERS - 1), *map(kinds.index, kinds), len(kinds) - 1})
    return {counts[0]: len(kept)} | {name: [value[index] for index in kept] for name, value in lists.items()}


def _refuse_large(module, name, parameter):
    if parameter is not None and parameter.numel() > LARGEST_PARAMETER:
        raise MemoryError(f"{type(module).__name__}.{name} did not shrink: {tuple(parameter.shape)}")
