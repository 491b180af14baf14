"""Applying the rules to a forward, and to the helpers that it calls."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from itertools import takewhile
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._compat.modules import forward_of
from ...recognize import Formula, Recognizer
from ...recognize.routes import guard_of
from ..calls import as_attribute, count_fallback, definition_of, replayed
from ..decorators import redecorated, wrapper_chain
from ..marks import function_behind
from .fusion import Finding, Fusion, Helper, Scope, Wrapper
from .graph import Node
from .head import missed_loss
from .lift import global_value, graph_of
from .patch import Patch
from .rebuild import rebuild
from .recurrence import calls_a_hook, is_unwatched
from .rules import RULES

_HELPER_DEPTH = 3
_LIBRARIES = ("torch", "transformers", "peft", "accelerate", __name__.partition(".")[0])
_OTHER_OBJECT = "its {} has other code than at kernelize"


def examine_forward(
    module: nn.Module,
    recognizer: Recognizer,
    formulas: Mapping[nn.Module, Formula],
    announced_heads: Collection[nn.Module],
) -> list[Finding]:
    forward = forward_of(type(module))
    function = inspect.unwrap(forward)
    is_method = isinstance(function, FunctionType) and function.__code__.co_argcount
    if forward is nn.Module.forward or not is_method:
        return []
    receiver = {function.__code__.co_varnames[0]: ()}
    scope = partial(Scope, module, recognizer, formulas, announced_heads, function, parameters=receiver)
    try:
        graph = graph_of(forward)
    except LookupError as error:
        empty: Any = None
        return [finding for rule in RULES for finding in rule.suspect(scope(empty), str(error))]
    findings = list(_examine(scope(graph)))
    if all(finding.kind != "loss" for finding in findings):
        findings += missed_loss(scope(graph))
    return sorted(findings, key=lambda finding: bool(finding.beside))


def _examine(scope: Scope) -> Iterator[Finding]:
    for rule in RULES:
        for node in scope.graph.with_op(*rule.ops):
            if (finding := rule.match(node, scope)) is None:
                continue
            if finding.fusion is None:
                yield finding
            elif scope.claimed.isdisjoint(finding.fusion.claims):
                scope.claimed.update(finding.fusion.claims)
                yield replace(finding, fusion=replace(finding.fusion, helpers=scope.helpers))
    for call in scope.graph.with_op("call") if len(scope.helpers) < _HELPER_DEPTH else ():
        # A method may also be handed to a function that calls it, such as `checkpoint`.
        for callee in (call.callee, *call.args[:1]) if call not in scope.claimed else ():
            if callee and (inner := _helper_scope(scope, call, callee)):
                yield from _examine(inner)


def _helper_scope(scope: Scope, call: Node, callee: Node) -> Scope | None:
    """For the module's method, a function of the model's own, or an object that gets the module."""
    found = (inherited := _inherited(scope, callee)) or scope.method(callee)
    is_method, found = isinstance(found, FunctionType), found or scope.resolve(callee)
    is_bound = is_method or isinstance(found, classmethod)
    found = found.__func__ if isinstance(found, (staticmethod, classmethod)) else found
    holder = found if isinstance(found, nn.Module) and calls_a_hook(function_behind(found)) else None
    found = found if holder is None else function_behind(holder)
    is_given_module = callee is call.callee and any(scope.path(each) == () for each in call.arguments)
    if is_of_object := is_given_module and callable(found) and not isinstance(found, FunctionType):
        found, is_bound = inspect.getattr_static(type(found), "__call__"), True
    if not isinstance(found, FunctionType) or callee.users != [call]:
        return None
    function = inspect.unwrap(found)
    home, closed = getattr(function, "__module__", None) or "", ("torch",) if inherited else _LIBRARIES
    if home != scope.function.__module__ and home.partition(".")[0] in closed:
        return None
    try:
        graph = graph_of(found, is_method)
    except LookupError:
        return None
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    if not (names if is_method else callee is call.callee and function is found):
        return None
    positional = takewhile(lambda each: each.op != "starred", call.args)
    given = [*zip(names[is_bound:], positional, strict=False), *call.keywords.items()]
    if callee is not call.callee:
        given = []
    parameters = {name: path for name, value in given if (path := scope.path(value)) is not None}
    parameters |= {names[0]: ()} if is_method else {}
    way = *scope.helpers, Helper(callee, found, graph, is_method, is_bound, holder, is_of_object)
    return replace(scope, function=function, graph=graph, parameters=parameters, helpers=way, claimed=set())


def _inherited(scope: Scope, callee: Node) -> Any:
    """The function behind `super().name`."""
    if callee.op != "attribute" or scope.resolve((owner := callee.args[0]).callee) is not super:
        return None
    cls = scope.resolve(owner.args[0]) if owner.args else global_value(scope.function, ("__class__",))
    bases = order[order.index(cls) + 1 :] if cls in (order := type(scope.module).__mro__) else ()
    return next((vars(base)[callee.value] for base in bases if callee.value in vars(base)), None)


def rewritten_forward(forward: Any, changes: Sequence[Fusion | Wrapper]) -> Any:
    fusions = [each for each in changes if isinstance(each, Fusion)]
    forward = _rewritten(forward, fusions) if fusions else forward
    wrappers = [each for each in changes if isinstance(each, Wrapper)]
    # The inner ones first, as an outer one may keep a second way to the forward that it was given.
    for decorate, is_inside in sorted(wrappers, key=lambda each: not each.is_inside):
        inner = wrapper_chain(forward)[-1] if is_inside else forward
        wrapper: Any = update_wrapper(decorate(inner), inner, updated=())
        wrapper.__code__ = wrapper.__code__.replace()  # torch.compile limits its cache by code object.
        forward = redecorated(forward, wrapper) if is_inside else wrapper
    return forward


def _rewritten(function: Any, fusions: Sequence[Fusion], way: tuple[Helper, ...] = ()) -> Any:
    """The forward, or the helper at the end of `way`, with the fusions made and inside its decorators."""
    graph, is_method = (way[-1].graph, way[-1].is_method) if way else (graph_of(function), True)
    patch, inner = Patch(), dict[Helper, list[Fusion]]()
    for fusion in fusions:
        if fusion.helpers == way:
            fusion.rewrite(patch)
        else:
            inner.setdefault(fusion.helpers[len(way)], []).append(fusion)
    for helper, inside in inner.items():
        rewritten = _rewritten(helper.function, inside, (*way, helper))
        switch = (_object_switch if helper.is_of_object else _switch)(helper, rewritten)
        patch.replace(helper.node, f"{patch.name(switch)}(MODULE, ORIGINAL)")
    source = replace(graph.source, tree=patch.finish(graph.source.tree, is_method))
    return rebuild(function, source, patch.values)


def _switch(helper: Helper, rewritten: Callable[..., Any]) -> Callable[..., Any]:
    node, function, _, is_method, is_bound, holder, _ = helper
    definition, is_inherited = as_attribute(guard_of(definition_of(function))), not node.name

    def switch(module: Any, callee: Any) -> Any:
        """What to call in place of `callee`."""
        bind: Any = partial if is_dynamo_compiling() else MethodType
        if is_inherited and bind is partial:  # torch.compile cannot tell which function `super()` gives.
            return callee
        found = (callee.__func__ if isinstance(callee, MethodType) else None) if is_bound else callee
        found = function if holder is not None and callee is holder and is_unwatched(callee) else found
        is_same = found is function and (not is_method or callee.__self__ is module)
        if not replayed(module, "helper", is_same and definition.holds):
            return callee
        bound = bind(rewritten, module)
        return bound if is_bound is is_method else bind(bound, callee.__self__)

    return switch


def _object_switch(helper: Helper, rewritten: Callable[..., Any]) -> Callable[..., Any]:
    function, reason = helper.function, _OTHER_OBJECT.format(helper.node.name[-1])
    definition = as_attribute(guard_of(definition_of(function)))

    def switch(module: Any, callee: Any) -> Any:
        """Any object of a class with that `__call__` will do."""
        if replayed(module, "object", type(callee).__call__ is function and definition.holds):
            return partial(rewritten, module, callee)
        for outcome in module._polykernel.outcomes:
            if outcome.replaced:
                count_fallback(module, outcome.kind, reason)
        return callee

    return switch
