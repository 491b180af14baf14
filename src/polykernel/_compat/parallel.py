"""What FSDP, DeepSpeed, tensor parallelism and Accelerate put on a linear layer.

Each wrapper is known by where its code comes from. One that is not recognised gives None, and is then called.
"""

from collections.abc import Iterable, Iterator, Sequence
from types import MethodType
from typing import Any

from torch import nn

from . import probe

# Only a test can look for these, since their libraries take seconds to import.
_READS_WRAPPERS = probe("torch.distributed.fsdp:FSDPModule._get_fsdp_state", lambda: None)
# The attribute that is true of a module whose parameters FSDP frees after their use.
FSDP_MANAGED = "_is_fsdp_managed_module"
# They look at every output of a model, but only to learn when backward begins.
DDP_MODULE = "torch.nn.parallel.distributed"
DEEPSPEED = "deepspeed."
DATA_PARALLEL_MODULES = (DDP_MODULE, "torch.distributed.fsdp.", DEEPSPEED)


def has_backward_hooks(layer: nn.Module) -> bool:
    """None of these wrappers puts one there. If that cannot be told, it has."""
    return bool(getattr(layer, "_backward_hooks", True) or getattr(layer, "_backward_pre_hooks", True))


def fsdp_policy(layer: Any, hooks: list[Any]) -> Any:
    """The `MixedPrecisionPolicy` of a layer that is in an FSDP2 unit, and has only that unit's hooks."""
    if not _READS_WRAPPERS or not all(_origin(hook).startswith("torch.distributed.fsdp.") for hook in hooks):
        return None
    return getattr(getattr(layer, "_get_fsdp_state", lambda: None)(), "_mp_policy", None)


def is_partitioned(weight: object) -> bool:
    """By ZeRO-3, which gathers it only for a while."""
    return hasattr(weight, "ds_id")


def are_zeros(hooks: list[Any]) -> bool:
    """Whether they are ZeRO-3's."""
    return all(_origin(hook).startswith(DEEPSPEED) for hook in hooks)


def is_zeros_linear(function: object) -> bool:
    """ZeRO-3's patch of torch's `linear`, which differs only in saving the weight itself."""
    return _origin(function) == "deepspeed.runtime.zero.linear.zero3_linear_wrap"


def whole_shapes(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, Sequence[int]]]:
    """Of the parameters that ZeRO-3 or FSDP1 has cut into flat parts, with their modules and names."""
    for module in modules:
        for name, each in module.named_parameters(recurse=False, remove_duplicate=False):
            if is_partitioned(each):
                yield module, name, each.ds_shape  # type: ignore[attr-defined]
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            for info, shape in zip(
                getattr(flat, "_param_infos", ()), getattr(flat, "_shapes", ()), strict=False
            ):
                yield info.module, info.param_name, shape


def device_hook(layer: Any) -> Any:
    """The `AlignDevicesHook` that Accelerate's `device_map` has put round the layer's own forward."""
    hook = getattr(layer, "_hf_hook", None) if _READS_WRAPPERS else None
    is_wrapped = _origin(getattr(layer.forward, "func", None)) == "accelerate.hooks.new_forward"
    if not is_wrapped or _origin(type(hook)) != "accelerate.hooks.AlignDevicesHook":
        return None
    return hook if getattr(layer, "_old_forward", None) == MethodType(nn.Linear.forward, layer) else None


def torch_colwise(hooks: list[Any]) -> tuple[Any, Any, bool] | None:
    """The input's and output's layouts and `use_local_output`, if the hooks are `ColwiseParallel`'s two."""
    if len(hooks) != 2:
        return None
    from torch.distributed.tensor.parallel import ColwiseParallel

    before, after = _closure(hooks[0]).get("input_fn"), _closure(hooks[1]).get("output_fn")
    try:
        expected = ColwiseParallel._prepare_input_fn, ColwiseParallel._prepare_output_fn
        ((input_layout,), _), ((output_layout,), is_local) = before.args, after.args
        return (input_layout, output_layout, is_local) if (before.func, after.func) == expected else None
    except (AttributeError, TypeError, ValueError):
        return None


def transformers_colwise(layer: Any) -> tuple[Any, Any, bool] | None:
    """The same, if a `tp_plan` has wrapped the layer's own forward."""
    cells = _closure(layer.forward)
    style = cells.get("self")
    if _origin(type(style)) != "transformers.distributed.tensor_parallel.ColwiseParallel":
        return None
    if cells.get("original_forward") != MethodType(nn.Linear.forward, layer):
        return None
    return style.input_layouts, style.output_layouts, style.use_local_output


def _origin(code: object) -> str:
    return f"{getattr(code, '__module__', '')}.{getattr(code, '__name__', '')}"


def _closure(function: Any) -> Any:
    if not _READS_WRAPPERS or not (cells := getattr(function, "__closure__", None)):
        return {}
    try:
        return dict(zip(function.__code__.co_freevars, [cell.cell_contents for cell in cells], strict=True))
    except ValueError:  # An empty cell.
        return {}
