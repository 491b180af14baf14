"""Deciding what to do with each module. Nothing is changed here, so an error leaves the model as it was."""

import inspect
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from .._compat.modules import forward_of
from ..recognize import ComposedNorm, Experts, Formula, Recognizer, Unrecognized, candidate_kind
from .binding import free_slot, why_no_slot
from .experts import obstacle
from .forwards import forward_function
from .functions import FunctionKernels
from .hybrids import plan_hybrids
from .linear.planning import plan_adoption, plan_linears
from .mapping import Request, is_mapped
from .marks import Mark, foreign_functions_of, functions_called_by, mark_of
from .mode import KernelizeFallback
from .mxfp4 import PackedExperts
from .padding import plan_padding
from .record import Outcome, Record
from .repository import Kernel
from .rewrite import Finding, Fusion, examine_forward
from .stack import plan_stacks

_UNWANTED = "the condition of its mark is false"
_FOREIGN = "of the functions that `kernels` has marked, only a rotary one of (q, k, cos, sin) can be replaced"
_COMPOSED = "it has a gate or groups, which the mapped kernel would not know of"
_OWN_GATE = "its own gated activation runs between the GEMMs"


def plan_model(requests: Mapping[nn.Module, Request]) -> dict[nn.Module, Record]:
    recognizer = Recognizer()
    plans = {module: _plan_layer(module, request, recognizer) for module, request in requests.items()}
    formulas = {module: plan.formula for module, plan in plans.items() if plan.formula}
    announced_heads: set[nn.Module] = set()
    for module, plan in plans.items():  # Parents come first.
        if plan.recipe is None:
            _plan_functions(module, plan, requests[module])
        if plan.recipe is None and not _is_reserved(mark_of(module)):
            findings = examine_forward(module, recognizer, formulas, announced_heads)
            _plan_fusions(module, plan, findings, requests[module])
            made = plan.recipe if isinstance(plan.recipe, tuple) else ()
            heads = (finding.announced_head for finding in findings if finding.fusion in made)
            announced_heads.update(head for head in heads if head is not None)
    plan_linears(plans, requests, announced_heads)
    plan_padding(plans, requests)
    plan_stacks(plans)
    plan_hybrids(plans, requests)
    plan_adoption(plans, requests)
    for module, plan in plans.items():
        if plan.recipe is not None:
            plan.function = forward_function(forward_of(type(module)), plan.recipe)
    return {module: plan for module, plan in plans.items() if plan.outcomes or plan.notes or plan.recipe}


def _is_reserved(mark: Mark | None) -> bool:
    """Whether the mapping alone decides about a marked module, even if that means leaving it as it is."""
    return mark is not None and is_mapped(mark.name)


def _plan_layer(module: nn.Module, request: Request, recognizer: Recognizer) -> Record:
    """The replacement of the whole forward, under a name from a mark or else from recognition."""
    if isinstance(module, PackedExperts):  # It runs the kernels by itself.
        return Record([], [])
    mark = mark_of(module)
    own_mark = mark is not None and not mark.foreign
    if mark and (own_mark or _is_reserved(mark)):
        if mark.condition and not mark.condition(module):
            return _skip(mark.name, _UNWANTED)
        if _is_reserved(mark) or KernelizeFallback.NO_LAYER not in request.fallback:
            return _plan_named(module, mark.name, request, recognizer)
    kind = candidate_kind(module)
    found = recognizer.layer(module) if kind else None
    if isinstance(found, Formula):
        return _plan_named(module, _layer_name(found), request, recognizer)
    if mark and own_mark:
        return _plan_named(module, mark.name, request, recognizer)
    return _skip(kind, found.reason) if kind and found else Record([], [])


def _plan_named(module: nn.Module, name: str, request: Request, recognizer: Recognizer) -> Record:
    kernel = request.select(name)
    if isinstance(kernel, str):
        return _skip(name, kernel)
    if free_slot(module) is None:
        return _skip(name, why_no_slot(module))
    if not kernel.built_in:
        if name == "rms_norm" and isinstance(recognizer.layer(module), ComposedNorm):
            return _skip(name, _COMPOSED)
        kernel.require_signature(forward_of(type(module)), method=True)
        return Record([Outcome(name, True, str(kernel), built_in=False)], [], recipe=kernel)
    # A mark is somebody's word. The built-in layers go by what the module computes.
    found = recognizer.layer(module)
    if isinstance(found, Unrecognized):
        return _skip(name, found.reason)
    if _layer_name(found) != name:
        return _skip(name, f"it computes {_layer_name(found)}")
    if isinstance(found, Experts):
        return _plan_experts(module, found, kernel)
    gated = isinstance(found, ComposedNorm) and found.gate is not None
    optional = len(inspect.signature(forward_of(type(module))).parameters) > 2 + gated
    reason = f"only for calls with {'an input and a gate' if gated else 'one argument'}" if optional else ""
    return Record([Outcome(name, True, reason)], [], formula=found, recipe=kernel)


def _plan_functions(module: nn.Module, plan: Record, request: Request) -> None:
    """The replacement of the functions that its class names in `use_kernelized_func`."""
    kernels = []
    for function in functions_called_by(module):
        mark = mark_of(function)
        assert mark is not None
        wanted = not mark.condition or mark.condition(function)
        kernel = request.select(mark.name) if wanted else _UNWANTED
        if isinstance(kernel, str) or free_slot(module) is None:
            plan.add(Outcome(mark.name, False, kernel if isinstance(kernel, str) else why_no_slot(module)))
        elif not kernel.built_in:  # Those go by what is computed, not by marks.
            kernel.require_signature(forward_of(type(function)), method=True)
            plan.add(Outcome(mark.name, True, str(kernel), built_in=False))
            kernels.append((function, kernel))
    plan.recipe = FunctionKernels(tuple(kernels)) if kernels else None


def _plan_experts(module: nn.Module, found: Experts, kernel: Kernel) -> Record:
    if reason := obstacle(module, found):
        return _skip(found.kind, reason)
    reason = _OWN_GATE if found.gated and found.gate is None else ""
    fused = found.gate.activations if found.gate else ()
    notes = [(name, "fused into the gated product") for name, _ in fused]
    return Record([Outcome(found.kind, True, reason)], notes, formula=found, recipe=kernel)


def _plan_fusions(module: nn.Module, plan: Record, findings: list[Finding], request: Request) -> None:
    """The replacement of operations inside the forward."""
    fusions: list[Fusion] = []
    names = {each: mark.name for each, mark in foreign_functions_of(module).items() if is_mapped(mark.name)}
    for finding in findings:
        if finding.function in names:
            finding = replace(finding, kind=names[finding.function])
        fusion, reason = finding.fusion, finding.reason
        if finding.beside:
            if _extend(plan, finding) and fusion is not None:
                fusions.append(fusion)
            continue
        if finding.serves and not getattr(request.select(finding.serves), "built_in", False):
            continue
        if fusion is not None and free_slot(module) is None:
            fusion, reason = None, why_no_slot(module)
        if fusion is not None and finding.kind is not None:
            kernel = request.select(finding.kind)
            if isinstance(kernel, str):
                fusion, reason = None, kernel
            elif not kernel.built_in and finding.function is None and not finding.is_whole_forward:
                fusion, reason = None, finding.why_not_mapped
            elif not kernel.built_in:
                outcome = Outcome(finding.kind, True, str(kernel), built_in=False)
                if finding.function is None:
                    kernel.require_signature(forward_of(type(module)), method=True)
                    plan.outcomes, plan.notes, plan.recipe = [outcome], [], kernel
                    return
                kernel.require_signature(finding.function, method=False)
                fusions.append(replace(fusion, kernel=kernel))
                plan.add(outcome)
                continue
        if fusion is not None:
            fusions.append(fusion)
        if finding.kind is not None:
            plan.add(Outcome(finding.kind, fusion is not None, reason))
        if finding.child is not None and (fusion is not None or finding.kind is None):
            plan.notes.append((finding.child, finding.note if fusion else f"not {finding.note}: {reason}"))
    for name in names.values():
        if all(outcome.kind != name for outcome in plan.outcomes):
            plan.add(Outcome(name, False, _FOREIGN))
    plan.recipe = tuple(fusions) or None


def _extend(plan: Record, finding: Finding) -> bool:
    """Add the finding's remark to the built-in kernel that it goes beside. False if there is none."""
    remark = finding.note if finding.fusion else f"not {finding.note}: {finding.reason}"
    for index, outcome in enumerate(plan.outcomes):
        if outcome.kind in finding.beside and outcome.replaced and outcome.built_in:
            if remark not in outcome.reason:
                reason = "; ".join(filter(None, (outcome.reason, remark)))
                plan.outcomes[index] = replace(outcome, reason=reason)
            return True
    return False


def _layer_name(formula: Formula) -> str:
    return "rms_norm" if isinstance(formula, ComposedNorm) else formula.kind


def _skip(kind: str, reason: str) -> Record:
    return Record([Outcome(kind, False, reason)], [])
