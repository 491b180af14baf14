"""The quantizer through which `from_pretrained` builds packed experts. This module imports transformers.

transformers picks a quantizer by the checkpoint's own config, into which it copies the "loading attributes"
of the caller's. The method is passed as one of those, and set back as soon as it has led here.
"""

from collections import Counter
from itertools import product
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationMethod

from .experts import PackedExperts

_METHOD = "polykernel_mxfp4"


class Mxfp4Config(transformers.Mxfp4Config):  # type: ignore[misc]
    """It must have the name of the class that the checkpoint's config becomes."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.quant_method = _METHOD

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "dequantize": False}


@register_quantizer(_METHOD)
class PackedQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # All but the packed weights, through which gradients pass.
    is_qat_trainable = True  # Without it, Trainer insists on adapters.
    is_compileable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if not self.pre_quantized:
            raise ValueError(
                "mxfp4_config() loads checkpoints that are in MXFP4 already, "
                "and this one's config.json has no such quantization_config"
            )
        quantization_config.quant_method = QuantizationMethod.MXFP4

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "mxfp4_config() cannot shard experts; use device_map in place of a parallel plan"
            )
        if kwargs.get("use_kernels"):
            raise ValueError("use_kernels=True would give the experts to the Hub's kernels; leave it out")
        kept = self.quantization_config.modules_to_not_convert
        found = {
            name: module
            for name, module in model.named_modules()
            if type(module) is GptOssExperts and should_convert_module(name, kept)
        }
        if not found:
            raise ValueError(f"mxfp4_config() loads GPT-OSS's experts, and {type(model).__name__} has none")
        _require_packed_tensors(kwargs.get("checkpoint_files") or [], len(found))
        for name, old in found.items():
            with torch.device("meta"):
                sizes = old.num_experts, old.hidden_size, old.intermediate_size
                model.set_submodule(name, PackedExperts(*sizes, old.alpha, old.limit))


def _require_packed_tensors(files: list[str], layers: int) -> None:
    """transformers only warns of a missing tensor, and would leave whatever bytes were in memory."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        return
    names: Counter[str] = Counter()
    for file in files:
        with safe_open(file, "pt") as tensors:
            names.update(key.rpartition(".")[2] for key in tensors.keys())  # noqa: SIM118
    for name in map("_".join, product(("gate_up_proj", "down_proj"), ("blocks", "scales", "bias"))):
        if names[name] < layers:
            raise ValueError(
                f"config.json says MXFP4, but the checkpoint has {name} for {names[name]} of {layers} layers"
            )
