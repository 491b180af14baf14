"""From an edited syntax tree to a function that stands exactly where the original stood."""

import ast
import sys
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any

from ...recognize.bytecode import code_objects
from ..decorators import copy_function, redecorated, wrapper_chain
from .source import Source, compile_like


def rebuild(decorated: Any, source: Source, values: Mapping[str, Any]) -> FunctionType:
    """Compile `source` with the original's globals, decorators and closure, to which `values` are added."""
    before = (original := wrapper_chain(decorated)[-1]).__code__
    cells = dict(zip(before.co_freevars, original.__closure__ or (), strict=True))
    cells.update({name: CellType(value) for name, value in values.items()})
    # Never run: it only gives the function its scopes. Mangling ignores the class name's leading underscores.
    names = ", ".join(name for name in cells if name != "__class__")
    shell: Any = ast.parse(f"def scope({names}):\n class ___{source.class_name}: pass")
    shell.body[0].body[0].body = [source.tree]
    source.tree.decorator_list = []
    code = next(code for code in code_objects(compile_like(shell, before)) if code.co_name == before.co_name)
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=before.co_qualname)
    # A function from outside any class has no __class__, and its super() goes on failing without one.
    function = copy_function(original, code, [cells.get(name, CellType()) for name in code.co_freevars])
    return redecorated(decorated, function)
