"""Letting any code overwrite a kernel's input before backward, as in `x += block(x)`.

A kernel saves its input itself, where a layer that is written out often saves only a widened copy. So the
kernel's node is given a copy on write, which takes no memory or kernel unless somebody does write.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor, float32, is_grad_enabled
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling

from .._compat import autograd
from .._compat.modes import in_jit_trace, intercepted, is_exporting
from .._compat.versions import COPIES_ON_WRITE, copy_on_write, has_aliases, version_of
from ..ops._context import widens_under_autocast
from ..recognize import Formula

Result = TypeVar("Result")
CHANGED = "a variable that is needed for gradient computation has been modified by an inplace operation"


def saving_copies(
    formula: Formula | None,
    function: Callable[..., Result],
    inputs: Sequence[Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Result:
    """`function(*inputs, *args, **kwargs)`, whose backward is not changed by a later write to `inputs`."""
    if not is_grad_enabled() or (formula is not None and _saves_input(formula, inputs[0])):
        return function(*inputs, *args, **kwargs)
    if is_compiling():  # Inductor drops the copies.
        return function(*(inputs if is_exporting() else _clones(inputs)), *args, **kwargs)
    # Autograd refuses to overwrite a leaf, and in fp32 nothing is widened.
    floats = (x for x in inputs if x is not None and x.is_floating_point())
    copied = [x for x in floats if not (x.dtype is float32 and x.is_leaf and x.requires_grad)]
    is_plain = COPIES_ON_WRITE and not intercepted() and all(type(x) is Tensor for x in copied)
    if is_plain and formula is not None and formula.kind == "experts":
        copied = [x for x in copied if not has_aliases(x)]  # The router has saved it, and forbids a write.
    if not copied or in_jit_trace():  # A trace must be the same with gradients and without.
        return function(*inputs, *args, **kwargs)
    if not is_plain or not autograd.may_hook_saved_tensors():
        return function(*_clones(inputs), *args, **kwargs)
    storages = {x.untyped_storage(): _clone if has_aliases(x) else copy_on_write for x in copied}
    outer = autograd.saved_tensors_hooks(False)

    def pack(tensor: Tensor) -> Any:
        """Autograd calls this after the launch, which would count as a write."""
        if type(tensor) is Tensor and (copy := storages.get(tensor.untyped_storage())):
            tensor = copy(tensor)
        if outer is not None:
            return outer[0](tensor)
        # Saved as it is, an output would keep its own node alive.
        return tensor if tensor.grad_fn is None else tensor.detach(), version_of(tensor)

    with saved_tensors_hooks(pack, unless_changed if outer is None else outer[1]):
        result = function(*inputs, *args, **kwargs)
    storages.clear()  # The node keeps `pack`.
    return result


def saving_in_place() -> AbstractContextManager[None]:
    """As autograd saves tensors where no hooks are in force."""
    return saved_tensors_hooks(lambda x: (x.detach(), version_of(x)), unless_changed)


def _saves_input(formula: Formula, x: Tensor) -> bool:
    """Whether the layer's own code does: torch's single calls do, unless they are several in disguise."""
    is_widened = formula.kind == "layer_norm" and widens_under_autocast(x)
    return formula.single_call not in (None, "rms_norm") and not is_widened


def _clones(inputs: Sequence[Any]) -> list[Any]:
    return [x.clone() if x is not None and x.is_floating_point() else x for x in inputs]


def _clone(x: Tensor) -> Tensor:
    return x.detach().clone()


def unless_changed(saved: tuple[Tensor, object]) -> Any:
    """With hooks, autograd does not make this check."""
    if not is_compiling() and version_of(saved[0]) != saved[1]:
        raise RuntimeError(CHANGED)
    return saved[0]
