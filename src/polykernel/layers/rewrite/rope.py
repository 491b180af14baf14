"""A call of a function that applies rotary position embedding: `apply_rotary(q, k, cos, sin)`."""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ... import ops
from ...ops.rope import rope_one
from ...ops.rope.operators import cast_rope
from ...recognize import Rope, Unrecognized, rotate, standard_table
from ...recognize.rotation import unpacked
from ..built_in import is_unchanged
from ..calls import count_call, count_fallback, is_ordinary, replayed
from ..marks import function_behind
from ..overwritten import saving_copies
from .autocast import AttentionReader, may_cast, sdpa_dtype
from .effects import has_hooks_inside
from .expressions import as_rotation
from .fusion import Finding, Fusion, Scope
from .graph import Node
from .lift import global_value
from .local_functions import imported_function, nested_function
from .patch import Patch

_UNUSUAL = "its arguments are not the q, k, cos and sin that the mapped kernel expects"
_OTHER_ARGUMENTS = Unrecognized("it is not called with one or two tensors, its tables and constants")
_CHANGED = "its rotary function has changed since kernelize"
_HOOKED = "a layer inside it has a hook"
_UNCONFIRMED = "its tensors' shapes, strides or dtypes were not confirmed"

# A layout, with its tables' axis for heads and their rank if those are not the operator's.
Form = tuple[Rope, int, int]


@dataclass(frozen=True)
class RopeCall(Fusion):
    ops = ("call",)

    function: Any
    rope: Rope
    is_nested: bool = False  # Each call then makes the function anew, from the same code.
    reader: AttentionReader | None = None

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        nested = nested_function(node, scope)
        callee = nested or imported_function(node, scope) or scope.resolve(node.callee)
        if not inspect.isfunction(function := function_behind(callee)):
            return None
        names, extra, options = _arguments(node)
        found: Rope | Unrecognized = _OTHER_ARGUMENTS
        if len(names) in (2, 3, 4):
            found = scope.recognizer.rope(function, extra, options, tuple(names.values()))
        if isinstance(found, Rope):
            mapped = function if found.is_standard() and not any(names.values()) else None
            fusion = cls(node, callee, found, nested is not None)
            if fusion.is_plain and len(node.args) == 4:
                fusion = replace(fusion, reader=AttentionReader.of(node, scope))
            return Finding("rope", fusion, function=mapped, why_not_mapped=_UNUSUAL)
        name = ast.unparse(node.syntax.func).rpartition(".")[
            2
        ]  # It only decides whether to report a refusal.
        return Finding("rope", reason=f"{name}: {found.reason}") if _is_rotary_name(name) else None

    @classmethod
    def suspect(cls, scope: Scope, reason: str) -> Iterator[Finding]:
        for name in scope.function.__code__.co_names:
            function = function_behind(global_value(scope.function, (name,)) or vars(scope.module).get(name))
            if inspect.isfunction(function) and (_is_rotary_name(name) or _is_rotation(scope, function)):
                yield Finding("rope", reason=reason)

    def rewrite(self, patch: Patch, rotation: Callable[..., Any] | None = None) -> None:
        tensors = ", ".join(f"ARG{index}" for index in _arguments(self.node)[0] if index >= 0)
        call, parts = f"{patch.name(rotation or self.rotation())}(MODULE, CALLEE, {tensors}", {}
        if self.reader is not None:
            tests = [*self.reader.tests, f"{patch.name(may_cast)}()"]
            call += f", attention=LOOKUP if {' and '.join(tests)} else None"
            parts = {"LOOKUP": self.reader.lookup}
        patch.replace(self.node, f"{call})", **parts)

    @property
    def is_plain(self) -> bool:
        """Whether the function needs no steps around the operator."""
        rope, names = self.rope, _arguments(self.node)[0].values()
        return rope.is_standard() and not (any(names) or rope.keeps_dtype or rope.contiguous)

    def rotation(self) -> Callable[..., Any]:
        """`rotate(module, callee, *tensors)`. Under autocast it may get the `attention` that comes next."""
        expected, rope, (places, extra, options) = self.function, self.rope, _arguments(self.node)
        names: list[Any] = list(places.values())
        names = names[names.count(None) :]
        is_plain, is_nested, forms = self.is_plain, self.is_nested, forms_of(rope)
        mapped, label = self.kernel.layer.forward if self.kernel else None, str(self.kernel)
        # One autograd node rotates both. If only one reaches the loss, the other's hooks get None.
        joins = mapped is None and rope.rotated == 2

        def rotation(module: Any, callee: Any, *tensors: Any, attention: Any = None) -> Any:
            kind = "rope" if mapped is None or is_compiling() else _mapped_kind(module, label)
            reason = None if (is_nested or callee is expected) and is_unchanged(None, rope) else _CHANGED
            if is_grad_enabled():
                reason = _HOOKED if joins and not reason and has_hooks_inside(module) else reason
                reason = replayed(module, "rope", reason)
            if reason:
                pass
            elif mapped is not None:
                count_call(module, kind)
                return mapped(module, *tensors, *extra, **options)
            elif is_plain:
                if len(tensors) == 4 and (heads_axis := heads_axis_of(rope, *tensors)) is not None:
                    count_call(module, kind, tensors[0])
                    if attention and (cast := sdpa_dtype(module, attention, tensors[0], tensors[2])):
                        return cast_rope(*tensors, heads_axis, rope.interleaved, cast)  # type: ignore[call-arg]
                    return ops.rope(*tensors, unsqueeze_dim=heads_axis, interleaved=rope.interleaved)
            elif (found := fitting(forms, tensors)) is not None:
                count_call(module, kind, tensors[0])
                return rotate(ops.rope, *found, _rope_one)
            count_fallback(module, kind, reason or _UNCONFIRMED)
            positional = len(tensors) - len(names)
            named = dict(zip(names, tensors[positional:], strict=True))
            return callee(*tensors[:positional], *extra, **named, **options)

        return rotation


@dataclass(frozen=True)
class WrittenOutRope(RopeCall):
    """The rotation itself, in code that also does more, such as choosing among the tables of each axis."""

    ops = ("add",)  # type: ignore[assignment]

    operands: tuple[ast.expr, ...] = ()

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        found = as_rotation(node.syntax, scope.function) if scope.claimed.isdisjoint(node.args) else None
        if found is None or not isinstance(
            rope := scope.recognizer.rope(found[0], (), {}, (None,) * 3), Rope
        ):
            return None
        return Finding("rope", cls(node, found[0], rope, operands=tuple(found[1])), why_not_mapped=_UNUSUAL)

    def rewrite(self, patch: Patch, rotation: Callable[..., Any] | None = None) -> None:
        template = f"{patch.name(self.rotation())}(MODULE, {patch.name(self.function)}, X, COS, SIN)"
        parts = dict(zip(("X", "COS", "SIN"), self.operands, strict=True))
        patch.replace_syntax(self.node.syntax, template, **parts)


def _arguments(call: Node) -> tuple[dict[int, str | None], tuple[Any, ...], dict[str, Any]]:
    """The keywords of the operands that may be tensors, by their place; and the constants.

    A last `*tables` counts for two, and the second has the place -1.
    """
    if call.op == "add":
        return dict.fromkeys(range(3)), (), {}
    are_constant = all(each.op == "constant" for each in call.keywords.values())
    if are_constant and [type(each.syntax) for each in call.args[1:][-1:]] == [ast.Starred]:
        if any(each.op in ("constant", "starred") for each in call.args[:-1]):
            return {}, (), {}
        return dict.fromkeys((*range(len(call.args)), -1)), (), {k: v.value for k, v in call.keywords.items()}
    count = len(list(takewhile(lambda each: each.op not in ("constant", "starred"), call.args)))
    if any(each.op != "constant" for each in call.args[count:]):
        return {}, (), {}
    options = {name: each.value for name, each in call.keywords.items() if each.op == "constant"}
    named = {place: name for place, name in enumerate(call.keywords, len(call.args)) if name not in options}
    return {**dict.fromkeys(range(count)), **named}, tuple(each.value for each in call.args[count:]), options


def _is_rotation(scope: Scope, function: Any) -> bool:
    tensors = function.__code__.co_argcount - len(function.__defaults__ or ())
    return tensors in (3, 4) and isinstance(scope.recognizer.rope(function, (), {}, (None,) * tensors), Rope)


def _is_rotary_name(name: str) -> bool:
    words = name.lower().strip("_").split("_")
    return words[0] != "get" and ("rotary" in name.lower() or "rope" in words)  # That one makes tables.


def _mapped_kind(module: Any, label: str) -> str:
    """The name under which the kernel was mapped, which may be that of a function's mark."""
    return next((each.kind for each in module._polykernel.outcomes if each.reason == label), "rope")


def _rope_one(x: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> Tensor:
    """For learned tables it saves `x`, which the function's caller may overwrite with the result."""
    if cos.requires_grad or sin.requires_grad:
        return saving_copies(None, rope_one, (x,), cos, sin, *options)
    return rope_one(x, cos, sin, *options)


def forms_of(rope: Rope) -> list[Form]:
    forms = [(replace(rope, layouts=((4, axis),)), axis, rank) for axis, rank in rope.table_forms]
    return [*forms, (rope, 0, 0)] if rope.layouts else forms


def fitting(forms: list[Form], arguments: Sequence[Any], shape: Any = None) -> tuple[Rope, int, Any] | None:
    """The first form that fits the function's arguments, with the axis of the heads and the tensors.

    `shape` is that of the heads, if the tensor in their place is only a part of them.
    """
    if (tensors := unpacked(forms[0][0], arguments)) is None:
        return None
    for form, axis, rank in forms:
        *heads, cos, sin = tensors
        if rank:
            tables = [each for each in (cos, sin) if isinstance(each, Tensor) and each.dim() == rank]
            if len(tables) < 2 or (rank != 2 and not cos.shape[axis] == sin.shape[axis] == 1):
                continue
            cos, sin = standard_table(cos, axis), standard_table(sin, axis)
        heads_axis = heads_axis_of(form, heads[0], heads[-1], cos, sin, shape)
        if heads_axis is not None and heads[0].shape[heads_axis]:
            return form, heads_axis, (*heads, cos, sin)
    return None


def _has_operators_order(x: Tensor) -> bool:
    """Eager's result lies in memory as `x` does, and a later `view` may rely on that.

    The operator's has the batch outermost and the head innermost.
    """
    strides = x.stride()
    if len(strides) == 4 and strides[3] == 1 and strides[0] >= strides[1] and strides[0] >= strides[2]:
        return True
    steps = [stride for stride, size in zip(strides, x.shape, strict=True) if size > 1 and stride]
    has_batch = len(strides) == 4 and x.shape[0] > 1 and strides[0] > 0
    return all(steps[-1] <= each and (not has_batch or each <= steps[0]) for each in steps)


def heads_axis_of(rope: Rope, q: Any, k: Any, cos: Any, sin: Any, shape: Any = None) -> int | None:
    """The operator's `unsqueeze_dim`, or None for tensors unlike those that the function was confirmed on."""
    is_plain = type(q) is type(k) is type(cos) is type(sin) is Tensor
    if not (is_plain or (is_ordinary(q) and is_ordinary(k) and is_ordinary(cos) and is_ordinary(sin))):
        return None
    dtypes = (q.dtype, cos.dtype)
    if dtypes != (k.dtype, sin.dtype) or dtypes not in rope.dtypes or q.is_nested:
        return None
    if not q.device == k.device == cos.device == sin.device:  # The function may move them.
        return None
    if shape is None and not (_has_operators_order(q) and _has_operators_order(k)):
        return None
    q_shape, k_shape, table = shape or q.shape, shape or k.shape, cos.shape
    for dimensions, heads_axis in rope.layouts:
        if len(q_shape) == len(k_shape) == len(table) + 1 == dimensions and sin.shape == table:
            rotary, size, positions = table[-1], q_shape[-1], 3 - heads_axis if dimensions == 4 else 0
            rotary *= 2 if rope.tables == "pairs" else 1
            if rotary % 2 or size != k_shape[-1] or not (rotary == size or (rope.partial and rotary < size)):
                return None
            if q_shape[positions] != table[-2] or k_shape[positions] != table[-2] or q_shape[0] != k_shape[0]:
                return None
            return heads_axis if table[0] == 1 or table[0] == q_shape[0] else None
    return None
