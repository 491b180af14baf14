"""Giving a class a layer name by hand."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._compat.introspection import closure_of
from .._compat.modules import KERNEL_FUNCTIONS, forward_of
from .functions import kernel_in_force

Condition = Callable[[nn.Module], bool]

_OWN_MARK = "_polykernel_marked"
_CALLED = "_polykernel_called"
_FUNCTION = "_polykernel_function"


@dataclass(frozen=True)
class Mark:
    name: str
    condition: Condition | None
    # Set by Hugging Face's `kernels`, whose marks count only where a mapping asks for their name.
    foreign: bool


def replace_kernel_forward_from_hub(cls: type, layer_name: str, condition: Condition | None = None) -> None:
    """Let mappings for `layer_name` replace the forward of those instances of `cls` that meet `condition`."""
    if not isinstance(cls, type) or not issubclass(cls, nn.Module):
        raise TypeError(f"only a subclass of nn.Module can be given a layer name; got {cls!r}")
    # Every module is callable. cloudpickle may store the class, and must find no function of ours in it.
    members = {"kernel_layer_name": layer_name, "kernel_condition": staticmethod(condition or callable)}
    for name, value in {**members, _OWN_MARK: True}.items():
        setattr(cls, name, value)


def use_kernel_forward_from_hub(layer_name: str, condition: Condition | None = None) -> Callable[[Any], Any]:
    """`replace_kernel_forward_from_hub` as a decorator.

    A decorated function becomes a module, which is replaced where it is a submodule, or in the layers that
    name it in `use_kernelized_func`.
    """

    def decorate(target: Any) -> Any:
        cls = _module_class(target) if inspect.isfunction(target) else target
        replace_kernel_forward_from_hub(cls, layer_name, condition)
        return cls if cls is target else cls()

    return decorate


def use_kernelized_func(*functions: Any) -> Callable[[Any], Any]:
    """A decorator for a layer that calls these marked functions, so that mappings replace them there."""
    for function in functions:
        if not isinstance(function, MarkedFunction):
            name = getattr(function, "__name__", function)
            raise ValueError(f"{name!r} is not a function under polykernel's @use_kernel_forward_from_hub")

    def decorate(cls: Any) -> Any:
        if not isinstance(cls, type) or not issubclass(cls, nn.Module):
            raise TypeError(f"use_kernelized_func is for a subclass of nn.Module; got {cls!r}")
        setattr(cls, _CALLED, tuple(dict.fromkeys((*getattr(cls, _CALLED, ()), *functions))))
        return cls

    return decorate


def functions_called_by(module: nn.Module) -> tuple[nn.Module, ...]:
    return getattr(type(module), _CALLED, ())


def foreign_functions_of(module: nn.Module) -> dict[Any, Mark]:
    """The plain functions that its class names in the `use_kernelized_func` of Hugging Face's `kernels`."""
    marks = {each: mark_of(each) for each in vars(module).get(KERNEL_FUNCTIONS, {}).values()}
    return {
        function_behind(each): mark
        for each, mark in marks.items()
        if mark and (not mark.condition or mark.condition(each))
    }


def mark_of(module: nn.Module) -> Mark | None:
    """The module's mark. It describes one forward, so a subclass that overrides it is unmarked."""
    marked: Any = next((cls for cls in type(module).__mro__ if "kernel_layer_name" in vars(cls)), None)
    if marked is None or inspect.unwrap(forward_of(type(module))) is not inspect.unwrap(marked.forward):
        return None
    condition = getattr(marked, "kernel_condition", None)
    return Mark(marked.kernel_layer_name, condition, foreign=_OWN_MARK not in vars(marked))


def function_behind(callee: Any) -> Any:
    """The function that either library's decorator turned into the module `callee`, or else `callee`."""
    if not isinstance(callee, nn.Module) or mark_of(callee) is None:
        return callee
    function = getattr(type(callee), _FUNCTION, None) or closure_of(forward_of(type(callee))).get("func")
    return function if inspect.isfunction(function) else callee


class MarkedFunction(nn.Module):
    pass


def _module_class(func: Callable[..., Any]) -> type[nn.Module]:
    class Function(MarkedFunction):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            kernel = kernel_in_force(self)
            return func(*args, **kwargs) if kernel is None else kernel(self, *args, **kwargs)

        def __reduce__(self) -> str:
            return func.__qualname__  # Like the function, it is pickled by name.

    signature = inspect.signature(func)
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [receiver, *signature.parameters.values()]
    Function.forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    Function.__name__, Function.__module__ = func.__name__, func.__module__
    setattr(Function, _FUNCTION, staticmethod(func))
    return Function
