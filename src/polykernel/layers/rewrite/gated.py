"""An activation times another tensor, as one operator: `act(gate) * up`.

`gate` and `up` may be the halves of one tensor. A linear layer that is the result's only user shares its
autograd node, so that the result is not saved.
"""

import ast
import dis
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from inspect import isbuiltin, isfunction
from typing import Any

from torch import Tensor, is_grad_enabled, nn, strided
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._compat.modules import children, submodules
from ...ops._context import autocast_dtype, widens_under_autocast
from ...ops.activation.gating import PACKED, SPLIT
from ...ops.projection import gated_mlp, may_fuse, project_gated
from ...recognize import Activation, Unrecognized, candidate_kind
from ..built_in import UNCONFIRMED_DTYPE, UNCONFIRMED_STRIDES, fusable_formula, is_row_major, is_still
from ..calls import count_call, count_fallback, is_dense, replayed, replayed_lazily
from ..linear.calls import mlp_of, project_gated_adapted, run_whole_mlp
from ..linear.groups import is_adapted, is_projection
from ..linear.tiles import tile_for
from ..linears import call_layer, linear_parameters, may_inline
from ..overwritten import saving_copies
from .activation import CHANGED, method_activation, still_computes
from .effects import between, makers, overwrites, write_nothing
from .fusion import Finding, Fusion, Scope
from .graph import Node, Path, other_use, paths_to
from .lift import COMPREHENSIONS, SCOPES, global_value
from .operations import VIEWS
from .patch import Deferred, Patch, compute

KIND = "gated_mlp"
_PATCHED = "torch's multiplication is patched"
_PLAIN_OPS = ("input", "global", "attribute", "constant", "item", "chunk", "split")


@dataclass(frozen=True)
class GatedMul(Fusion):
    ops = ("mul", "barrier")

    path: Path  # From the call of the activation.
    function: tuple[Any, Activation] | None  # Unless that is a submodule. A method has None for itself.
    crossed: tuple[str, ...] | None  # The layers that now run before it. None if there is a barrier.
    makers: tuple[str, ...] | None  # Of the gate.
    overwritten: tuple[str, ...]  # The makers of `up`, if the multiplication is in place on it.
    split: Node | None
    projection: Node | None
    layers: tuple[str, ...]  # Gate, up and down, if all of the MLP is one expression.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if node.op == "barrier":
            return _in_inner_scope(node, scope)
        operands = node.args if node.is_binary else []
        found = [
            finding
            for factor, up in zip(operands, operands[::-1], strict=True)
            for path in paths_to(factor, VIEWS)
            if path[0].is_unary_call and up.op != "attribute"  # That is a scale.
            if (finding := cls._match(node, path, up, scope))
        ]
        return next((finding for finding in found if finding.fusion), found[0] if found else None)

    @classmethod
    def _match(cls, node: Node, path: Path, up: Node, scope: Scope) -> Finding | None:
        call, callee = path[0], scope.resolve(path[0].callee)
        if (found := _activation(call, callee, scope)) is None:
            return None
        crossing = between(scope, call.index + 1, node)
        if isinstance(found, Unrecognized) or found.operator not in SPLIT:
            why = found.reason if isinstance(found, Unrecognized) else "it has no gated kernel"
            name = ast.unparse(call.syntax.func)
            return Finding(KIND, reason=f"the activation {name} is left alone: {why}")
        if views := [each for each in path[1:] if each.op != "phi"]:
            return Finding(KIND, reason=f"the activation's result is changed first, by {views[0]}")
        if other := other_use(path, node):
            return Finding(KIND, reason=f"the activation's result is also needed by {other}")
        # A copy of the gate may wait for a value. What is there only for its effect may also switch a mode.
        if not all(barrier.op != "barrier" and barrier.users for barrier in crossing.barriers):
            return Finding(KIND, reason=crossing.reason)
        if (overwritten := overwrites(scope, node) if up is node.args[0] else ()) is None:
            return Finding(KIND, reason=f"{node} overwrites a tensor that other code may hold")
        is_module, crossed = isinstance(callee, nn.Module), None if crossing.barriers else crossing.layers
        split = _split_of(call, node, up) if crossed == () and len(path) == 1 else None
        gate_makers = makers(scope, call.args[0], (call, node))
        function = None if is_module else (callee, found)
        down = _projection(node, scope)
        layers = _layers(scope, node, call, up, down) if down and callee is not None else ()
        fusion = cls(node, path, function, crossed, gate_makers, overwritten, split, down, layers)
        child, note = scope.attribute(call.callee) if is_module else None, "fused into the gated product"
        return Finding(KIND, fusion, child=child, note=note, is_whole_forward=fusion._is_plain_mlp(scope))

    @classmethod
    def suspect(cls, scope: Scope, reason: str) -> Iterator[Finding]:
        names, steps = scope.function.__code__.co_names, dis.get_instructions(scope.function)
        if "mul" not in names and not any("MULTIPLY" in s.opname or s.argrepr in ("*", "*=") for s in steps):
            return
        functions = [global_value(scope.function, (name,)) or vars(scope.module).get(name) for name in names]
        called = [*names, *(getattr(each, "__name__", "") for each in functions if callable(each))]
        if children(scope.module) and any(_is_activation_name(name, scope) for name in called):
            yield Finding(KIND, reason=reason)

    @property
    def claims(self) -> Collection[Node]:
        return list(filter(None, (self.node, self.path[0], self.projection)))

    def _is_plain_mlp(self, scope: Scope) -> bool:
        """Whether the forward is this between projections, and nothing else."""
        *nodes, last = (node for node in scope.graph.nodes if node not in (self.node, self.path[0]))
        calls = [node for node in nodes if node.op not in _PLAIN_OPS]
        projects = all(hasattr(scope.resolve(call.callee), "in_features") and not call.arms for call in calls)
        return projects and not (scope.helpers or last.users) and len(calls) == (2 if self.split else 3)

    def rewrite(self, patch: Patch) -> None:
        packed = "None"
        if self.split is not None:
            patch.replace_syntax(self.split.operands[0], f"({(packed := patch.variable())} := ORIGINAL)")
        patch.replace(self.path[0], f"{patch.name(self._deferrer())}(MODULE, CALLEE, ARG0)")
        patch.carry(self.path, self.node)
        patch.replace(self.node, f"{patch.name(self._multiplier())}(MODULE, CALLEE, ARG0, ARG1, {packed})")
        if self.projection is not None:
            patch.replace(self.projection, f"{patch.name(_project)}(CALLEE, ARG0)")
        if self.projection and self.layers:
            call, whole = self.path[0], f"({patch.name(self._whole())}(MODULE, ACT, X) or (ORIGINAL,))[0]"
            patch.replace(self.projection, whole, ACT=call.syntax.func, X=call.args[0].operands[0])

    def _whole(self) -> Callable[..., tuple[Tensor] | None]:
        (function, formula), layers = self.function or (None, None), self.layers
        mul, is_torchs = self.node.value.function, self.node.value.guard()

        gate_is_first = self.node.args[0] is self.path[-1]

        def gating_of(callee: Any, x: Tensor) -> Any:
            found = formula or fusable_formula(callee, "activation")
            if type(found) is str or (formula and not is_still(callee, function, formula)):
                return None
            dtype, gating = autocast_dtype(x), is_torchs(mul) and SPLIT.get(found.operator)
            fits = gating and not (dtype and found.widens) and (dtype or x.dtype) in found.dtypes
            return gating if fits else None

        def grouped(projections: list[Any], callee: Any, x: Tensor, tile: int) -> Any:
            found = (gating := gating_of(callee, x)) and mlp_of(projections, x, gating, tile)
            # Single layers would draw their dropout in the order of their calls.
            return found if found and (gate_is_first or not found[0].groups[0].has_dropout) else None

        def whole(module: Any, callee: Any, x: Any) -> tuple[Tensor] | None:
            if is_compiling() or type(x) is not Tensor or None in (inside := submodules(module, layers)):
                return None
            output, tile = None, tile_for(module, inside[0], x)
            if tile or any(map(is_adapted, inside)):
                if found := replayed_lazily(module, "mlp", grouped, inside, callee, x, tile):
                    output = run_whole_mlp(module, inside, x, *found)
            elif may_inline(x) and (parameters := linear_parameters(inside, x)) is not None:
                is_unbiased = parameters[1] is parameters[3] is parameters[5] is None
                if is_unbiased and (gating := gating_of(callee, x)):
                    output = gated_mlp(gating, x, *parameters[::2])
            if output is None:
                return None
            count_call(module, KIND, fused=() if formula else ((callee, "activation"),))
            return (output,)

        return whole

    def _deferrer(self) -> Callable[..., Any]:
        function, formula = self.function or (None, None)
        options = {name: each.value for name, each in self.path[0].keywords.items()}
        crossed, gate_makers = self.crossed, self.makers

        def defer(module: Any, callee: Any, gate: Any) -> Any:
            found: Any = formula
            if formula is None:
                found = fusable_formula(callee, "activation")
                if type(found) is str or found.operator not in SPLIT:
                    why = found if isinstance(found, str) else "it has no gated kernel"
                    count_fallback(module, KIND, f"its activation is called, as {why}")
                    return callee(gate)
            elif not still_computes(module, callee, function, formula):
                count_fallback(module, KIND, CHANGED)
                return callee(gate, **options)
            if crossed != ():  # The compiler drops a needless copy.
                is_safe = not is_dynamo_compiling() and (
                    (gate_makers is not None and write_nothing(module, gate_makers, True))
                    or (crossed is not None and write_nothing(module, crossed))
                )
                if not (replayed(module, "gate", is_safe) if is_grad_enabled() else is_safe):
                    gate = gate.clone() if isinstance(gate, Tensor) else gate
            return Deferred(partial(callee, **options) if options else callee, gate, found, gate)

        return defer

    def _multiplier(self) -> Callable[..., Any]:
        is_torchs, gate_first = self.node.value.guard(), self.node.args[0] is self.path[-1]
        gate_is_first_half = self.split is not None and self.path[0].args[0].value == 0
        is_module, projects = self.function is None, self.projection is not None
        gate_makers, overwritten = self.makers, self.overwritten

        def multiply(module: Any, mul: Any, left: Any, right: Any, packed: Any) -> Any:
            deferred, up = (left, right) if gate_first else (right, left)
            if type(deferred) is not Deferred:
                return mul(left, right)
            callee, gate, activation, _, _ = deferred
            reason = _why_unfit(activation, gate, up) if is_torchs(mul) else _PATCHED
            if overwritten and not replayed(module, "up", write_nothing(module, overwritten, True)):
                reason = "it overwrites a tensor that other code may hold"
            if reason:
                count_fallback(module, KIND, reason)
                return mul(compute(left), compute(right))
            count_call(module, KIND, gate, fused=((callee, "activation"),) if is_module else ())
            # On the packed tensor, backward writes one gradient and does not have to join two.
            is_packed = packed is not None and is_dense(packed)
            gating: Any = PACKED.get((activation.operator, gate_is_first_half)) if is_packed else None
            tensors = (gate, up) if gating is None else (packed,)
            gating = gating or SPLIT[activation.operator]
            if not is_grad_enabled():
                return gating(*tensors)
            # The kernel saves both factors. So does torch's own activation, if the gate needs a gradient.
            is_safe = gate.requires_grad or not up.requires_grad
            if is_safe and activation.single_call is None:
                is_private = gate_makers is not None and write_nothing(module, gate_makers, True)
                is_safe = replayed(module, "private", is_private)
            if not is_safe:
                return saving_copies(None, gating, tensors)
            is_deferred = projects and not is_compiling()
            return Deferred(gating, tensors, None, None) if is_deferred else gating(*tensors)

        return multiply


def _project(layer: Any, value: Any) -> Any:
    if type(value) is not Deferred:
        return call_layer(layer, value)
    gating, tensors, _, _, _ = value
    if is_adapted(layer):
        output = project_gated_adapted(layer, gating, tensors)
    else:
        parameters = linear_parameters((layer,), tensors[0]) if may_fuse() else None
        output = None if parameters is None else project_gated(gating, tensors, *parameters)
    return call_layer(layer, gating(*tensors)) if output is None else output


def _why_unfit(activation: Activation, gate: Any, up: Any) -> str | None:
    if type(gate) is type(up) is Tensor:
        are_dense = gate.layout is strided and up.layout is strided and not (gate.is_nested or up.is_nested)
    else:
        are_dense = is_dense(gate) and is_dense(up)
    if not are_dense or gate.shape != up.shape:
        return "its factors are not dense tensors of one shape"
    if (dtype := gate.dtype) != up.dtype or dtype not in activation.dtypes:
        return UNCONFIRMED_DTYPE
    if not (activation.follows_strides or is_row_major(gate)):
        return UNCONFIRMED_STRIDES
    if activation.widens and widens_under_autocast(gate):
        return "autocast gives its activation another dtype than the kernel's"
    return None


def _activation(call: Node, callee: Any, scope: Scope) -> Any:
    """What the callee computes, or None if there is no sign that it is an activation."""
    options = {name: each.value for name, each in call.keywords.items()}
    if isinstance(callee, nn.Module) and not options and candidate_kind(callee) == "activation":
        if not isinstance(found := scope.recognizer.layer(callee), (Activation, Unrecognized)):
            return None  # A norm with no weight.
        is_replaced = callee in scope.formulas or isinstance(found, Unrecognized)
        return found if is_replaced else Unrecognized("it does not run the built-in kernel")
    if isfunction(callee) or isbuiltin(callee):
        found = scope.recognizer.activation(callee, options)
        is_likely = scope.path(call.callee) is not None or _is_activation_name(callee.__name__, scope)
        return found if is_likely or not isinstance(found, Unrecognized) else None
    is_likely = callee is None and _is_activation_name(ast.unparse(call.syntax.func), scope)
    if (found := method_activation(call, scope)) and (is_likely or isinstance(found, Activation)):
        return found
    return Unrecognized("it is neither a submodule nor a global function") if is_likely else None


def _is_activation_name(name: str, scope: Scope) -> bool:
    """This only decides whether a refusal is worth reporting."""
    name, words = name.rpartition(".")[2], ("silu", "gelu", "swish")
    return scope.has_kind(name, "activation") or any(word in name.lower() for word in words)


def _in_inner_scope(node: Node, scope: Scope) -> Finding | None:
    for part in ast.walk(node.syntax) if isinstance(node.syntax, SCOPES + COMPREHENSIONS) else ():
        is_mul = isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mult)
        calls = (each for each in ast.iter_child_nodes(part) if is_mul and isinstance(each, ast.Call))
        if any(_is_activation_name(ast.unparse(call.func), scope) for call in calls):
            return Finding(KIND, reason="it is inside a nested function or a comprehension")
    return None


def _split_of(call: Node, node: Node, up: Node) -> Node | None:
    """The chunk or split along the last dimension whose two parts only the pattern uses."""
    gate = call.args[0]
    if not (gate.op == up.op == "item" and gate.args == up.args and gate.uses() + up.uses() == [call, node]):
        return None
    split = gate.args[0]
    axis = split.keywords.get("dim") or next(iter(split.args[2:]), None)
    is_last = split.op in ("chunk", "split") and axis and axis.op == "constant" and axis.value == -1
    return split if is_last and len(split.users) == 2 and split.args[0].op != "starred" else None


def _projection(node: Node, scope: Scope) -> Node | None:
    """The call of a linear layer that is the node's only user, and comes straight after it."""
    match node.uses():
        case [user] if user.args == [node] and not user.keywords and user.arms == node.arms:
            is_next = not any(between(scope, node.index + 1, user)) and user not in scope.claimed
            return user if is_next and is_projection(scope.resolve(user.callee)) else None
    return None


def _layers(scope: Scope, node: Node, call: Node, up: Node, down: Node) -> tuple[str, ...]:
    """The names in `self.down(act(self.gate(x)) * self.up(x))`, if it is just that."""
    gate, parts = call.args[0], [*down.operands, *node.operands, call.operands[0]]
    is_nested = isinstance(node.syntax, ast.BinOp) and {*parts} == {n.syntax for n in (node, call, up, gate)}
    names: Any = tuple(map(scope.linear, (gate, up, down)))
    # Any other layer on that input is grouped with these two by `SharedInput`, and relies on their calls.
    is_alone = all(names) and {*filter(scope.linear, gate.args[0].users)} == {gate, up}
    fits = is_nested and is_alone and scope.may_skip((gate, up, down))
    return names if fits and {*gate.operands, *up.operands} <= scope.graph.reads.keys() else ()
