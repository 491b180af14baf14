"""Making the model, and copies of it."""

import copy
from typing import Any, cast

import torch
from torch import nn

from ..errors import MeasureError, one_line, reason_of, require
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
            use_kernels=False,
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
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *_quant_states(model))})


def fp32_copy(model: nn.Module) -> nn.Module:
    widened = {
        id(parameter): nn.Parameter(parameter.detach().float(), parameter.requires_grad)
        for parameter in model.parameters()
        if parameter.is_floating_point()
    }
    decoded = {id(module): _decoded(module) for module in model.modules() if _is_4bit(module)}
    # transformers' own `float` refuses a model that was quantised.
    return nn.Module.float(copy.deepcopy(model, {**widened, **decoded}))


def unwrapped(model: nn.Module) -> Any:
    """The transformers model inside PEFT's."""
    return cast(Any, model).get_base_model() if hasattr(type(model), "get_base_model") else model


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def weight_count(model: nn.Module) -> int:
    packed = sum(state.shape.numel() for state in _quant_states(model))
    return int(packed) + sum(each.numel() for each in model.parameters() if _quant_state(each) is None)


def weight_bytes(model: nn.Module) -> int:
    states = _quant_states(model)
    scales = [state.absmax for state in (*states, *(state.state2 for state in states if state.nested))]
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *scales))


def _quant_state(parameter: nn.Parameter) -> Any:
    """The shape and scales of one of bitsandbytes' 4-bit weights. None for any other."""
    return getattr(parameter, "quant_state", None)


def _quant_states(model: nn.Module) -> list[Any]:
    return [state for state in map(_quant_state, model.parameters()) if state is not None]


def _is_4bit(module: nn.Module) -> bool:
    return any(_quant_state(parameter) is not None for parameter in module.parameters(recurse=False))


def _decoded(layer: Any) -> nn.Linear:
    """A plain fp32 layer, since a 4-bit one rounds its weight to the dtype that it was made from."""
    functional = require("bitsandbytes.functional", "bitsandbytes", "a 4-bit model")
    state = copy.copy(layer.weight.quant_state)
    state.dtype = torch.float32
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(functional.dequantize_4bit(layer.weight.data, state), requires_grad=False)
    if layer.bias is not None:
        dense.bias = nn.Parameter(layer.bias.detach().float(), layer.bias.requires_grad)
    return dense
