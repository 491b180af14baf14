"""What a model is like now: what may watch its insides, and all that a proof about it took as fixed."""

from collections.abc import Collection, Hashable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn

from ..._compat.attention import checkpoints_reentrantly
from ..._compat.modules import hooks_of, is_compiled, is_watched, own_parameters
from ..._compat.parallel import FSDP_MANAGED
from ..binding import free_slot
from ..calls import is_ordinary

_SETTINGS = {bool, int, float, str, type(None), FunctionType, BuiltinFunctionType, type}
# The hooks that collect outputs when asked to, and those of `enable_input_require_grads`.
_HARMLESS = ("transformers.utils.", "transformers.modeling_utils", "peft.utils.other")
_FSDP = "torch.distributed.fsdp."
_SHARDED = "reading the logits would need all ranks to run the model again; pass unpad=True"
_REENTRANT = "DDP could not take a second pass through reentrant checkpoints; pass use_reentrant=False"


def settings_of(modules: Sequence[Any]) -> Hashable:
    found: list[Any] = []
    for module in modules:
        found += type(module), type(module).forward, is_ordinary(own_parameters(module).get("weight"))
        found += [value for value in vars(module).values() if type(value) in _SETTINGS]
        found.append(getattr(vars(module).get("forward"), "__func__", None))
    configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    for config in configs.values():
        found += [value for value in getattr(config, "__dict__", {}).values() if type(value) in _SETTINGS]
    return tuple(found)


def obstacle(modules: Sequence[nn.Module], *, zeroes: bool) -> str | None:
    """Something that a twin does not have. `modules` are the model and all inside it."""
    if is_watched(type(modules[0])):
        return "a global hook may be watching"
    if not zeroes and any(vars(module).get(FSDP_MANAGED) for module in modules):
        return _SHARDED
    for module in modules[1:]:
        if is_compiled(module):
            return "a part of it is compiled"
        if "forward" in vars(module) and free_slot(module) is None:
            return f"a {type(module).__name__} in it has a forward of its own"
    return None if zeroes else watcher(modules[1:], _HARMLESS)


def obstacle_in_layers(layers: Collection[nn.Module], *, zeroes: bool) -> str | None:
    if zeroes:  # The hooks of a layer itself see the padded batch.
        inner = [module for layer in layers for module in layer.modules() if module is not layer]
        return watcher(inner, (*_HARMLESS, _FSDP))
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return _REENTRANT if is_distributed and any(map(checkpoints_reentrantly, layers)) else None


def watcher(modules: Sequence[nn.Module], harmless: tuple[str, ...]) -> str | None:
    for module in modules:
        for hook in hooks_of(module):
            if not str(getattr(hook, "__module__", "")).startswith(harmless):
                return f"a {type(module).__name__} in it has a hook"
    return None
