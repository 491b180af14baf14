"""Making the model, and copies of it."""

import copy
from typing import Any, cast

import torch
from torch import nn

from ..errors import MeasureError, one_line, reason_of
from ..timing import Progress
from .configs import import_transformers
from .tasks import Task, auto_class

PERTURBATION = 0.1


def pretrained_model(
    name: str,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress,
    task: Task = Task.CAUSAL_LM,
) -> nn.Module:
    transformers, automatic = import_transformers(), auto_class(task, config)
    options = {}
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        progress("decoding the MXFP4 experts, for which eager has no code")
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    try:
        model, loading = automatic.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            generation_config=transformers.GenerationConfig(),  # Unused, and would read config.json again.
            **options,
        )
    except Exception as error:
        remedy = "--random-weights needs only the config"
        raise MeasureError(f"cannot load the weights of {name!r} ({remedy}): {one_line(error)}") from None
    if missing := sorted(loading["missing_keys"]):
        progress(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}; they are random")
    for name, module in model.named_modules() if options else ():
        if name.endswith(".experts"):  # transformers 5.17 decodes to bf16 whatever the dtype.
            module.to(dtype)
    return cast(nn.Module, model).to(device)


def random_model(
    config: Any, device: torch.device, dtype: torch.dtype, task: Task = Task.CAUSAL_LM
) -> nn.Module:
    automatic = auto_class(task, config)
    torch.manual_seed(0)
    try:
        with device:
            model: nn.Module = automatic.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:
        raise MeasureError(f"cannot build a model from this config: {reason_of(error)}") from None
    # Norm weights start as ones and biases as zeros, which would hide a kernel that ignores them.
    for parameter in model.parameters():
        if parameter.ndim == 1 and parameter.is_floating_point():
            parameter.detach().add_(torch.randn_like(parameter), alpha=PERTURBATION)
    return model.to(device)


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """So that no contender's weights are better placed or cached."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def fp32_copy(model: nn.Module) -> nn.Module:
    widened = {
        id(parameter): nn.Parameter(parameter.detach().float(), parameter.requires_grad)
        for parameter in model.parameters()
        if parameter.is_floating_point()
    }
    return copy.deepcopy(model, widened).float()


def unwrapped(model: nn.Module) -> Any:
    """The transformers model inside PEFT's."""
    return cast(Any, model).get_base_model() if hasattr(type(model), "get_base_model") else model


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
