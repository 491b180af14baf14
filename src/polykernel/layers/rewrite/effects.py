"""The one rule about effects: an unknown call is a barrier, and no work is moved across it.

A submodule is known or not by what it is when it is called. So the graph tells which ones lie on the way, and
`write_nothing` is the guard on those.
"""

import ast
from collections.abc import Collection
from types import BuiltinFunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from ..._compat.modules import (
    are_linears,
    children,
    forward_hooks,
    forward_of,
    has_hooks,
    hooks_below,
    is_watched,
)
from ..built_in import current_formula
from ..linear.groups import is_adapted
from ..linear.peft import runs_our_forward
from .fusion import Scope
from .graph import Node
from .operations import ARITHMETIC, FRESH, METADATA, VIEWS

# Where the code comes from whose forwards and hooks leave their inputs alone, unless `inplace` is set.
_DISTRIBUTED = ("torch.distributed.", "transformers.distributed.", "transformers.integrations.")
_WRAPPERS = (*_DISTRIBUTED, "accelerate.hooks")
_LAYERS = (
    *(f"torch.nn.modules.{name}" for name in ("linear", "dropout", "normalization", "activation")),
    *("peft.tuners.", "bitsandbytes.nn.", "transformers.pytorch_utils", *_DISTRIBUTED),
)
_HARMLESS_HOOKS = (*_DISTRIBUTED, "torch.utils.module_tracker", "transformers.utils.")
# How many hooks the process had made when each module was last found to have none inside.
_UNHOOKED: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


class Crossing(NamedTuple):
    """What lies between two nodes."""

    layers: tuple[str, ...]
    barriers: tuple[Node, ...]

    @property
    def reason(self) -> str:
        return f"{self.barriers[0]} comes in between, and may change a tensor" if self.barriers else ""


def between(scope: Scope, start: int, end: Node, own: Collection[Node] = ()) -> Crossing:
    """From the node with index `start` up to `end`. The fusion vouches for its `own` nodes and results."""
    layers, barriers = [], []
    for node in scope.graph.nodes[start : end.index]:
        if node in own or (node.in_place and node.args[0] in own):
            continue
        name = scope.attribute(node.callee) if node.op == "call" else None
        is_property = node.op == "attribute" and isinstance(scope.method(node), property)
        if name and node.is_unary_call and not node.keywords and scope.method(node.callee) is None:
            layers.append(name)
        elif node.op in ("call", "barrier") or node.in_place or _may_be_anyones_method(node) or is_property:
            barriers.append(node)
    return Crossing(tuple(dict.fromkeys(layers)), tuple(barriers))


def _may_be_anyones_method(node: Node) -> bool:
    """As in `made.add(h)`: a submodule may make or take any object, whose `add` may write to `h`."""
    is_method = isinstance(node.syntax, ast.Call) and node.callee is None and node.op in ARITHMETIC
    return is_method and node.is_binary and node.args[0].op not in FRESH and node.args[1].op != "attribute"


def makers(scope: Scope, value: Node, own: Collection[Node]) -> tuple[str, ...] | None:
    """None if unknown code may get at the value's memory. Otherwise the layers that must make new tensors."""
    while value.op in VIEWS:
        value = value.args[0]
    aliases = [value]
    for user in (user for alias in aliases for user in alias.uses()):
        if user.op in VIEWS:
            aliases += [] if user in aliases else [user]
        elif user not in own and (user.in_place or user.op not in (*FRESH, *METADATA)):
            return None
    if value.op in FRESH and not value.in_place:
        return ()
    return (name,) if value.op == "call" and (name := scope.attribute(value.callee)) else None


def overwrites(scope: Scope, node: Node) -> tuple[str, ...] | None:
    """The `makers` of what an operation overwrites, for a fusion that makes a new tensor instead."""
    if not node.in_place:
        return ()
    target = node.args[0]
    return makers(scope, target, [node]) if target.op not in VIEWS and target.uses() == [node] else None


def write_nothing(module: Any, names: tuple[str, ...], projections: bool = False) -> bool:
    """Whether calling these attributes of the module is known to change no tensor.

    `projections` also asks that each make a new tensor, which only the caller gets.
    """
    if type(functional.linear) is not BuiltinFunctionType:
        return False
    layers = children(module)
    if not is_dynamo_compiling() and are_linears(map(layers.get, names)):
        return True
    for name in names:
        if (layer := layers.get(name)) is None:
            if projections or getattr(module, name, False) not in (None, functional.silu, functional.gelu):
                return False
        elif (projections and "in_features" not in layer.__dict__) or not _writes_nothing(layer):
            return False
    return True


def has_hooks_inside(module: nn.Module) -> bool:
    """Whether a hook below the module may be watching its tensors. A compiled graph does not ask."""
    if is_compiling() or _UNHOOKED.get(module) == (made := RemovableHandle.next_id):
        return False
    if not all(comes_from(hook, _HARMLESS_HOOKS) for hook in hooks_below(module)):
        return True
    _UNHOOKED[module] = made
    return False


def _writes_nothing(layer: nn.Module) -> bool:
    attributes, cls = layer.__dict__, type(layer)
    if forward_of(cls) is not nn.Module.forward:  # A container is never called.
        if has_hooks(layer):
            hooks = (hook for table in forward_hooks(layer) for hook in table.values())
            if is_watched(cls) or not all(comes_from(hook, _DISTRIBUTED) for hook in hooks):
                return False
        if (forward := attributes.get("forward")) is not None:
            record: Any = attributes.get("_polykernel")
            is_ours = runs_our_forward(layer)
            if is_ours and record.formula:
                return not isinstance(current_formula(layer, record), str)
            is_linear = is_ours and is_adapted(layer)
            if not is_linear and not origin_of(getattr(forward, "func", forward)).startswith(_WRAPPERS):
                return False
        if attributes.get("inplace") or not origin_of(forward_of(cls)).startswith(_LAYERS):
            return False
    inside = children(layer)
    return not inside or all(child is None or _writes_nothing(child) for child in inside.values())


def comes_from(hook: object, packages: tuple[str, ...]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(packages)


def origin_of(function: Any) -> str:
    """The name of the module that defines it. A patch with `functools.wraps` has another's `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))
