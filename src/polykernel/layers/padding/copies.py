"""Copies of a model's modules that run their classes' own code, with no hooks and as yet no tensors."""

import sys
from collections.abc import Sequence
from types import MethodType

from torch import nn

from ..._compat.modules import ACCELERATE_FORWARD, ACCELERATE_HOOK, bare_copy, children, forward_of
from ..handle import bound_to
from ..linear.bitsandbytes import is_4bit
from ..record import ATTRIBUTE

_LIBRARIES = {"torch", "transformers", "peft", "accelerate", "kernels", "polykernel", "builtins", "math"}


def plain_copies(modules: Sequence[nn.Module]) -> dict[nn.Module, nn.Module]:
    """`modules` are a model and all inside it."""
    copies = {module: bare_copy(module) for module in modules}
    for module, copy in copies.items():
        children(copy).update({name: copies.get(each) for name, each in children(module).items()})  # type: ignore[attr-defined]
        for name, value in vars(module).items():
            if (
                name in ("forward", ATTRIBUTE, ACCELERATE_FORWARD, ACCELERATE_HOOK)
                or bound_to(value) is not None
            ):
                del vars(copy)[name]
            elif type(value) is MethodType and isinstance(value.__self__, nn.Module):
                vars(copy)[name] = MethodType(value.__func__, copies.get(value.__self__, value.__self__))
    return copies


def is_library(module_name: str) -> bool:
    """Whether code from that Python module is of the libraries that the tests run."""
    return module_name.partition(".")[0] in _LIBRARIES


def has_users_code(module: nn.Module) -> bool:
    return not (is_library(getattr(forward_of(type(module)), "__module__", None) or "") or is_4bit(module))


def adapter_dropouts(modules: Sequence[nn.Module]) -> list[nn.Dropout]:
    """Those of PEFT's LoRA layers, which may draw other random numbers than in the model's own code."""
    lora = getattr(sys.modules.get("peft.tuners.lora.layer"), "LoraLayer", ())
    tables = (children(module).get("lora_dropout") for module in modules if isinstance(module, lora))
    return [each for table in tables if table for each in table.children() if type(each) is nn.Dropout]
