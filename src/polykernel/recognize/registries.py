"""What a forward looks up as it runs: tables of functions, such as activations by name, and imports."""

import builtins
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

from torch import nn

from .attributes import Reader, Reads
from .bytecode import names_in
from .formulas import Refusal
from .purity import IMPORT, Dependencies, Place


def checked_forward(cls: Place, code: Dependencies) -> Any:
    """The class's forward if it is pure, as a copy in which each global table checks what is looked up."""
    place = code.step(cls, ("member", "forward"))
    if not isinstance(function := place[1], FunctionType):
        raise Refusal("its forward is not a plain method")
    scope = function.__globals__
    names = [name for name in function.__code__.co_names if isinstance(scope.get(name), Mapping)]
    imports = names_in(function.__code__).imports
    code.require_pure(place, cls, tables=[*names, IMPORT] if imports else names)
    if not (names or imports):
        return function
    scope = scope | {name: _Registry(name, code.step(place, ("global", name)), code) for name in names}
    if imports:  # One is harmless in a branch that is not taken.
        scope["__builtins__"] = vars(builtins) | {IMPORT: partial(_import_unless, imports)}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _import_unless(refused: tuple[str, ...], name: str, *args: Any) -> Any:
    """Torch's C++ imports through its caller's builtins too."""
    if name in refused:
        raise Refusal(f"it imports {name}")
    return __import__(name, *args)


class _Registry:
    def __init__(self, name: str, table: Place, code: Dependencies) -> None:
        self._name, self._table, self._code = name, table, code
        self._refusal = f"it uses {name}, whose effects cannot be traced"

    def __getitem__(self, key: Any) -> Callable[..., Any]:
        table, code = self._table[1], self._code
        if type(key) not in (str, int) or key not in table or not callable(entry := table[key]):
            self._refuse()
        stored = code.step(self._table, ("item", key))
        if entry is stored[1] and not isinstance(entry, nn.Module):
            code.require_pure(stored)
            return entry  # type: ignore[no-any-return]
        # A module that the table keeps has a state that may change, and one that it makes afresh has none.
        if isinstance(stored[1], tuple):  # A class and its arguments.
            code.require_pure_items(code.step(stored, ("item", 1)), self._name)
            stored = code.step(stored, ("item", 0))
        if stored[1] is not type(entry) or type(entry).__call__ is not nn.Module.__call__:
            self._refuse()
        code.note_code(code.step(stored, ("member", "__init__")))
        code.require_pure(code.step(stored, ("member", "forward")), stored)
        return partial(self._run, entry, stored)

    def _run(self, entry: nn.Module, cls: Place, *args: Any, **kwargs: Any) -> Any:
        reads = Reads(code=self._code)
        reader = Reader(entry, reads, {}, {}, self._refusal, cls[0])
        result = type(entry).forward(reader.stand_in(), *args, **kwargs)
        for (name, *_), value in reads.settings.items():
            if callable(value):
                self._refuse()
            if name not in vars(entry):
                self._code.step(cls, ("member", name))
        return result

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal(self._refusal)

    __getattr__ = __contains__ = __iter__ = __bool__ = __eq__ = __setitem__ = __delitem__ = _refuse
