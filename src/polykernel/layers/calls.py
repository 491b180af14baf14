"""What a replaced forward does on every call: check that it still applies, and count what ran.

This runs for each layer and token, so the usual case comes first and calls little.
"""

from collections.abc import Callable
from itertools import count
from types import FunctionType, ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, is_grad_enabled, is_inference_mode_enabled, strided
from torch.compiler import is_compiling, is_dynamo_compiling

from .._compat.autograd import saved_tensors_hooks
from .._compat.modes import assume_constant_result, intercepted
from ..ops._context import needs_pytorch_operators
from ..ops._plans import new_cache
from ..ops._shards import is_distributed
from ..recognize.routes import Guard, Lookup, guard_of
from ..runtime import backends, choose_backend
from ..runtime.program import PLAIN_TENSORS
from .handle import Handle
from .recomputation import PASS, Unasked, start_recording

Answer = TypeVar("Answer")

CLASS_CHANGED = "the forward of its class has changed since kernelize"
CANNOT_SAVE = "gradients were enabled in inference mode"
CLOCK = count().__next__

_WHY_REFERENCE = new_cache()
_TRACED_AT: WeakKeyDictionary[type, int] = WeakKeyDictionary()


def definition_of(forward: Any) -> list[Lookup]:
    """What copies of the forward and of its wrappers are made from. Autoreload replaces it in place."""
    found = []
    while isinstance(forward, FunctionType):
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            found.append((f"{{owner}}.{name}", forward, name, getattr(forward, name)))
        forward = getattr(forward, "__wrapped__", None)
    return found


def as_attribute(guard: Guard) -> ModuleType:
    """Its `holds` is the verdict. torch.compile reads a module's attribute untraced, and guards on it."""

    def attribute(name: str) -> bool:
        if name != "holds":
            raise AttributeError(name)
        return bool(guard(None))

    vars(holder := ModuleType("definition"))["__getattr__"] = attribute
    return holder


def method_for(body: Callable[..., Any]) -> Any:
    """A method for a handle, from one for its module. Accelerate and others rebind it to the module."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is Handle:  # In 2.9, torch.compile can guard `body` only if it comes from the handle.
            return self._function._polykernel_body(self._module(), *args, **kwargs)
        return body(self, *args, **kwargs)

    vars(forward)["_polykernel_body"] = body
    return forward


def guarded_method(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    """As `method_for`, for a `replacement` that holds only while the class's forward is `original`."""
    definition = as_attribute(is_current := guard_of(definition_of(original)))

    def body(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Somebody's wrapper may hold on to this function after `restore`. And the class may have been
        # patched, or swapped for a subclass with wrappers of its own, as FSDP does.
        record = getattr(self, "_polykernel", None)
        if record is not None and record.function is not None and record.function._polykernel_body is body:
            holds = definition.holds if is_dynamo_compiling() else is_current(None)
            is_same = replayed(self, "class", holds and type(self).forward is original)
            if is_same and not (is_grad_enabled() and cannot_save()):
                return replacement(self, *args, **kwargs)
            for outcome in record.outcomes:
                if outcome.replaced:
                    count_fallback(self, outcome.kind, CANNOT_SAVE if is_same else CLASS_CHANGED)
        return type(self).forward(self, *args, **kwargs)

    return _with_fast_path(body, original, replacement, is_current)


def _with_fast_path(body: Any, original: Any, replacement: Any, is_current: Guard) -> Any:
    """It shares no cell with `body`: older compilers cannot guard one that they first meet in a method."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not Handle:
            return body(self, *args, **kwargs)
        module = self._module()
        if not is_dynamo_compiling() and type(module).forward is original and is_current(None):
            record = module.__dict__.get("_polykernel")
            is_unusual = is_grad_enabled() and (saved_tensors_hooks(True) or is_inference_mode_enabled())
            if record is not None and record.function is forward and not is_unusual:
                return replacement(module, *args, **kwargs)
        return self._function._polykernel_body(module, *args, **kwargs)

    vars(forward)["_polykernel_body"] = body
    return forward


def cannot_save() -> bool:
    """There torch's own operators record nothing under `enable_grad`, but an autograd function raises."""
    return not is_dynamo_compiling() and is_inference_mode_enabled()


def replayed(subject: object, question: str, answer: Answer) -> Answer:
    """`answer`, or in a checkpoint's recomputation the one that forward had here. It must hold no tensor."""
    if is_dynamo_compiling() or not is_grad_enabled() or (hooks := saved_tensors_hooks(True)) is None:
        return answer
    settle = None if is_compiling() else getattr(hooks[0], PASS, None) or start_recording(hooks[0])
    return answer if settle is None else settle((id(subject), question), answer)


def replayed_lazily(subject: object, question: str, ask: Callable[..., Answer], *args: Any) -> Answer:
    """As `replayed`, for an answer that takes time. It may hold parameters, and is not asked for twice."""
    if not is_grad_enabled() or (hooks := saved_tensors_hooks(True)) is None:
        return ask(*args)
    settle = getattr(hooks[0], PASS, None) or start_recording(hooks[0])
    return ask(*args) if settle is None else settle((id(subject), question), Unasked(ask, args))


def is_ordinary(value: object) -> bool:
    """Whether it is a tensor, and not of a subclass that could give the model's calls another meaning."""
    if type(value) in PLAIN_TENSORS:
        return True
    return isinstance(value, Tensor) and type(value).__module__.startswith(("torch.", "polykernel."))


def is_dense(value: Any) -> bool:
    return (type(value) is Tensor or is_ordinary(value)) and value.layout == strided and not value.is_nested


def count_call(module: Any, kind: str, x: Tensor | None = None, operator: str = "", fused: Any = ()) -> None:
    """A call that ran the replacement. If that is an operator on `x`, its reference counts as a fallback.

    `fused` has the module and kind of each other entry whose work the call did.
    """
    reason = None
    if is_dynamo_compiling():
        reason = "compiled"
    elif x is not None:
        if type(x) is Tensor and not intercepted():
            reason = _WHY_REFERENCE.get((backends.forced, x.device, x.dtype, operator))
        if reason is None:
            reason = _why_reference(x, operator)
    for owner, entry in ((module, kind), *fused):
        if reason:
            count_fallback(owner, entry, reason)
        elif (record := owner.__dict__.get("_polykernel")) is not None:
            record.calls[entry] += 1


def count_fallback(module: Any, kind: str, reason: str) -> None:
    """A call that ran the model's own code. `reason` must not vary with the sizes of the call."""
    if is_dynamo_compiling():
        _note_compiled(type(module))
    elif (record := module.__dict__.get("_polykernel")) is not None:
        record.count_fallback(kind, reason)


def latest_fallbacks(module: Any) -> dict[str, str]:
    """By kind, why the latest call fell back. The report lists such an entry as skipped."""
    return getattr(getattr(module, "_polykernel", None), "latest_fallbacks", {})


def was_compiled(module: Any) -> bool:
    """Whether torch.compile has traced the module's class since its counts began. Those calls are uncounted.

    A count in a graph would recompile it on each call, and layers of one class share a graph.
    """
    record = module.__dict__.get("_polykernel")
    return record is not None and _TRACED_AT.get(type(module), -1) > record.since


@assume_constant_result  # It runs while torch.compile traces, and is left out of the graph.
def _note_compiled(cls: type) -> None:
    _TRACED_AT[cls] = CLOCK()


def _why_reference(x: Tensor, operator: str) -> str:
    is_unusual = intercepted() or (type(x) not in PLAIN_TENSORS and not is_distributed(x))
    if is_unusual and needs_pytorch_operators([x]):
        return "a tensor subclass, torch.func or torch.jit.trace needs torch's own operators"
    key = backends.forced, x.device, x.dtype, operator
    if (reason := _WHY_REFERENCE.get(key)) is None:
        choice = choose_backend(x.device, (x.dtype,), operator)
        reason = _WHY_REFERENCE[key] = choice.reason if choice.backend == "reference" else ""
    return reason  # type: ignore[no-any-return]
