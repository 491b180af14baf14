"""Setting a model up for LoRA or QLoRA, with the calls that a user would make."""

import copy
from typing import Any, cast

import torch
from torch import nn

from ..errors import MeasureError, one_line, require
from .configs import import_transformers

RANK, ALPHA = 16, 32  # A scale of one would hide a kernel that ignores it.
B_DEVIATION = 0.01


def quantized(model: Any) -> nn.Module:
    """A model of the same weights, whose linear layers but the head are NF4 with double quantisation."""
    settings = import_transformers().BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=model.dtype,
    )
    try:
        loaded: nn.Module = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=model.state_dict(),
            dtype=model.dtype,
            device_map={"": model.device},
            quantization_config=settings,
            use_kernels=False,  # On a GPU, transformers 5.27 would fetch kernels from the Hub.
        )
    except Exception as error:
        raise MeasureError(f"cannot quantise this model: {one_line(error)}") from None
    return loaded


def with_lora(model: Any) -> nn.Module:
    """fp32 adapters on all linear layers but the head, and gradient checkpointing. `model` is changed."""
    peft = require("peft", "peft", "LoRA")
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    try:
        enable_checkpointing(model)
        adapted = cast(nn.Module, peft.get_peft_model(model, config))
    except Exception as error:
        raise MeasureError(f"cannot put LoRA with checkpointing on this model: {one_line(error)}") from None
    for module in adapted.modules():
        # In eval mode bitsandbytes would repack the weight for this CPU, in a layout that has no backward.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            cast(Any, module).support_avx512bf16_for_cpu = False
    draw_adapters(adapted)
    return adapted


def enable_checkpointing(model: Any) -> None:
    """Under the method's new name where transformers has it, since the old one then warns."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


@torch.no_grad()
def draw_adapters(model: nn.Module) -> None:
    """The same values in every process. B is not left at zero, where A would have no gradient."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if ".lora_A." in name:
            bound = parameter.shape[1] ** -0.5  # PEFT's own.
            parameter.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))
        elif ".lora_B." in name:
            parameter.copy_(torch.empty(parameter.shape).normal_(0, B_DEVIATION, generator=generator))
