"""Which of a model's layers run a kernel from a mapping, in the form that Hugging Face's `kernels` gives."""

from dataclasses import dataclass, field

from torch import nn

from .functions import FunctionKernels
from .record import record_of
from .report import why_inactive
from .repository import Kernel, Repository


@dataclass(frozen=True)
class Kernelized:
    module: nn.Module
    repo: Repository


@dataclass(frozen=True)
class KernelizedLayers:
    layers: dict[str, Kernelized] = field(default_factory=dict)  # By path.
    funcs: dict[tuple[str, str], Kernelized] = field(default_factory=dict)  # By the caller's path, and name.


def get_kernelized_layers(model: nn.Module) -> KernelizedLayers:
    """The layers and functions that a mapping has replaced. `report` also has the built-in kernels."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    found = KernelizedLayers()
    for path, module in model.named_modules():
        record = record_of(module)
        if record is None or record.recipe is None or why_inactive(module, record):
            continue
        if isinstance(record.recipe, Kernel):
            if not record.recipe.built_in:
                found.layers[path] = Kernelized(module, record.recipe.repository)
        elif isinstance(record.recipe, FunctionKernels):
            for function, kernel in record.recipe.kernels:
                name: str = getattr(function, "kernel_layer_name")  # noqa: B009
                found.funcs[path, name] = Kernelized(function, kernel.repository)
        else:  # Of the operations inside a forward, only the rotary call takes a mapped kernel.
            for mapped in filter(None, (getattr(edit, "kernel", None) for edit in record.recipe)):
                name = next(each.kind for each in record.outcomes if each.reason == str(mapped))
                found.funcs[path, name] = Kernelized(module, mapped.repository)
    return found
