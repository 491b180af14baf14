"""A tensor that stands for another, which is made when any code first reads it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._compat import subclasses
from .._compat.subclasses import disable_dynamo
from .logits.deferred import forbid_access
from .logits.memory import Valueless, share_memory
from .logits.operands import name_of

Subclass = TypeVar("Subclass", bound="Lazy")

_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "element_size", "itemsize", "nbytes"),
    *("dtype", "is_floating_point", "is_complex", "device", "get_device", "is_cpu", "is_cuda", "is_meta"),
    *("layout", "is_sparse", "is_nested", "requires_grad", "is_leaf", "is_inference", "_version"),
}


class Lazy(Valueless):
    """Every use but a look at its shape, dtype or device goes to the tensor from `make`."""

    made: Tensor | None = None

    @classmethod
    def empty(
        cls: type[Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Subclass:  # type: ignore[misc]
        lazy: Subclass = subclasses.make_wrapper(cls, shape, dtype=dtype, device=device)
        forbid_access(lazy)
        return lazy

    def make(self) -> Tensor:
        raise NotImplementedError

    def without_values(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call on it that needs none, or NotImplemented."""
        return NotImplemented

    @property
    def value(self) -> Tensor:
        if self.made is None:
            self.made = self.make()
            share_memory(self, self.made)
        return self.made

    def before_sharing(self) -> None:
        share_memory(self, self.value)

    def as_subclass(self, cls: Any) -> Any:
        """torch's own goes round `__torch_function__`."""
        return self.value.as_subclass(cls)

    @cached_property
    def computed(self) -> Tensor:
        return self.value.detach()

    @classmethod
    @subclasses.inline_only
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            with subclasses.without_subclass_hooks():
                return func(*args, **kwargs or {})
        return _function(func, args, kwargs or {})

    @classmethod
    @disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _with_values(func, args, kwargs or {})


@disable_dynamo
def _function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, first = name_of(func), args[0] if args else None
    if isinstance(first, Lazy):
        if first.made is None and name in _METADATA and func.__name__ != "__set__":
            with subclasses.without_subclass_hooks():
                return func(*args, **kwargs)
        if (result := first.without_values(name, func, args, kwargs)) is not NotImplemented:
            return result
        if name == "detach" and subclasses.calling_module() == nn.parameter.__name__:
            # `nn.Parameter(lazy)` demands that it keep the type.
            alias = type(first).empty(first.shape, first.dtype, first.device)
            alias.made = first.value.detach()
            share_memory(alias, alias.made)
            return alias
    elif func in (torch.autograd.grad, torch.autograd.backward):
        inputs = kwargs.get("inputs", args[1:2] if func is torch.autograd.grad else ())
        args = _with_values(tuple, [first], {}), *args[1:]
        if lazy := [each for each in subclasses.tree_leaves(inputs) if isinstance(each, Lazy)]:
            result = lazy[0].without_values("grad", func, args, kwargs)
            return _with_values(func, args, kwargs) if result is NotImplemented else result
    return _with_values(func, args, kwargs)


def _with_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    values, kwargs = subclasses.tree_map_only(Lazy, lambda lazy: lazy.value, (args, kwargs))
    result = func(*values, **kwargs)
    # What works in place returns what it was given.
    return (
        args[0]
        if args and isinstance(args[0], Lazy) and result is values[0] and name_of(func).endswith("_")
        else result
    )
