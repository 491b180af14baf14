"""Refusing a user's layer that computes with the number of its tokens, which may matter only past a limit."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch.overrides import TorchFunctionMode

from ..._compat import subclasses
from ..attention.packing import Packing
from ..logits.operands import name_of
from .copies import is_library
from .dispatch import Mixing

_TAKE_SHAPES = ("view", "reshape", "expand", "unflatten", "new_", "zeros", "ones", "empty", "__getitem__")


def _refuse(*_: object) -> NoReturn:
    raise Mixing("computes with the number of its tokens")


class _Count:
    """A multiple of the number of tokens, which is good for shapes and little else."""

    def __init__(self, value: int) -> None:
        self.value = value

    def __index__(self) -> int:
        return self.value

    def __mul__(self, other: Any) -> "_Count":
        return _Count(self.value * other.__index__()) if isinstance(other, (int, _Count)) else _refuse()

    def _against(self, other: object) -> int:
        """Code often asks whether there is more than one token."""
        return other.value if isinstance(other, _Count) else other if other in (0, 1) else _refuse()  # type: ignore[return-value]

    def __eq__(self, other: object) -> bool:
        return self.value == self._against(other)

    def __gt__(self, other: object) -> bool:
        return self.value > self._against(other)

    __rmul__ = __mul__
    __int__ = __float__ = __hash__ = __lt__ = __le__ = __ge__ = __mod__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __floordiv__ = _refuse


class HiddenLengths(TorchFunctionMode):
    def __init__(self, packing: Packing) -> None:
        super().__init__()
        self._packing = packing

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, packing = name_of(func), self._packing
        if not packing.in_layer:
            return func(*args, **kwargs or {})
        if any(type(each) is _Count for each in subclasses.tree_leaves((args, kwargs))):
            if not name.startswith(_TAKE_SHAPES):
                _refuse()
            args, kwargs = subclasses.tree_map_only(_Count, _Count.__index__, (args, kwargs))
        result = func(*args, **kwargs or {})
        if name not in ("shape", "size", "numel", "__len__") or is_library(subclasses.calling_module()):
            return result
        sizes = [
            _Count(n) if n and n % packing.count == 0 else n
            for n in (result if isinstance(result, tuple) else [result])
        ]
        if not any(type(each) is _Count for each in sizes):
            return result
        return _refuse() if name == "__len__" else tuple(sizes) if isinstance(result, tuple) else sizes[0]
