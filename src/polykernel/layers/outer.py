"""The wrappers that Accelerate and TRL put round an instance's forward, and getting inside them.

They are taken off, and copies go round whatever the forward then is. So the order in which a program calls
`kernelize` and those libraries makes no difference.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .._compat.modules import forward_of
from .binding import free_slot
from .decorators import closes_over, with_cell, wrapper_chain
from .handle import module_of
from .record import record_of

STANDS_FOR = "_polykernel_stands_for"  # An attribute of our stand-in for TRL's wrapper: that wrapper.
_BEFORE_ACCELERATE, _IN_TRL = "_original_forward", "original_forward"

Rewrap = Callable[[Any], Callable[..., Any]]
Adapt = Callable[[nn.Module, FunctionType], Callable[..., Any]]


@contextmanager
def without_wrappers(modules: Iterable[nn.Module], adapt_trls: Adapt | None = None) -> Iterator[None]:
    """Afterwards, `adapt_trls` gives what takes the place of TRL's wrapper."""
    taken = {module: _take_off(module, adapt_trls) for module in modules if "forward" in vars(module)}
    try:
        yield
    finally:
        for module, rewraps in taken.items():
            for rewrap in reversed(rewraps):
                vars(module)["forward"] = MethodType(rewrap(module.forward), module)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether more than those wrappers, and Accelerate's device hook, is round ours or its class's."""
    if free_slot(module) is not None:
        return False
    forward = module.forward
    while _is_method_of(module, forward) and type(function := forward.__func__) is FunctionType:  # type: ignore[attr-defined]
        if function in (forward_of(type(module)), getattr(record_of(module), "function", None)):
            return False
        if (found := _accelerates(module, function) or _trls(module, function, None)) is None:
            break
        forward = found[0]
    return True


def _take_off(module: nn.Module, adapt_trls: Adapt | None) -> list[Rewrap]:
    attributes, rewraps = vars(module), list[Rewrap]()
    while _is_method_of(module, forward := attributes["forward"]) and type(forward.__func__) is FunctionType:
        if (
            found := _accelerates(module, forward.__func__) or _trls(module, forward.__func__, adapt_trls)
        ) is None:
            break
        attributes["forward"] = found[0]
        rewraps.append(found[1])
    if _is_stripped(module, attributes["forward"]):
        attributes["forward"] = MethodType(forward_of(type(module)), module)
    return rewraps


def _is_method_of(module: nn.Module, forward: Any) -> bool:
    return type(forward) is MethodType and module_of(forward.__self__) is module


def _is_stripped(module: nn.Module, forward: Any) -> bool:
    """Accelerate's `unwrap_model` takes the class's decorators off along with its own."""
    with suppress(LookupError):
        is_inner = (
            _is_method_of(module, forward) and forward.__func__ in wrapper_chain(forward_of(type(module)))[1:]
        )
        return is_inner and "accelerate" in sys.modules
    return False


def _accelerates(module: nn.Module, function: Any) -> tuple[Any, Rewrap] | None:
    """Mixed precision: an autocast, inside a conversion of the outputs."""
    home: Any = sys.modules.get("accelerate.utils.operations")
    if home is None or type(converter := vars(function).get("__wrapped__")) is not home.ConvertOutputsToFp32:
        return None
    inner = getattr(casting := converter.model_forward, "__wrapped__", None)
    if (
        type(casting) is not FunctionType
        or type(inner) is not FunctionType
        or not closes_over(casting, inner)
    ):
        return None

    def rewrap(forward: MethodType) -> Any:
        vars(module)[_BEFORE_ACCELERATE] = forward
        return home.convert_outputs_to_fp32(with_cell(casting, inner, forward.__func__))

    return MethodType(inner, module), rewrap


def _trls(module: nn.Module, function: Any, adapt: Adapt | None) -> tuple[Any, Rewrap] | None:
    """Its chunked head, which calls the earlier forward for all else."""
    function = vars(function).get(STANDS_FOR, function)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if not function.__globals__.get("__name__", "").startswith("trl.") or _IN_TRL not in cells:
        return None
    if type(inner := cells[_IN_TRL].cell_contents) is MethodType and not _is_method_of(module, inner):
        return None  # A copy of a model has kept the original's.

    def rewrap(forward: Any) -> Any:
        copy = with_cell(function, inner, forward)
        return copy if adapt is None else adapt(module, copy)

    return inner, rewrap
