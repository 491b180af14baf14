"""Kernel launches that are planned once for each layout of their arguments."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Annotated, Any, Concatenate, TypeVar, overload

import torch
from torch import Tensor

from ..runtime import backends
from ..runtime.plan import Buffer, Plan, Scalar, backend_module, buffer_of
from ..runtime.program import Program, build_program, python_signature, signature

Value = TypeVar("Value")
# An operator's arguments of these types reach its kernels as a `Scalar`.
RuntimeFloat = Annotated[float, Scalar]
RuntimeInt = Annotated[int, Scalar]

CACHED_LAYOUTS = 1024
_caches: list[dict[Hashable, Any]] = []
# While an operator's function is run for its outputs alone, the planned calls that it makes.
_deferred: ContextVar[list[Any] | None] = ContextVar("deferred", default=None)


def new_cache() -> dict[Hashable, Any]:
    """For plans that live as long as the process."""
    _caches.append({})
    return _caches[-1]


def forget_plans() -> None:
    for plans in _caches:
        plans.clear()


def remember(plans: dict[Hashable, Any], key: Hashable, value: Value) -> Value:
    """A full cache starts again: planning is cheap, and compiled kernels are kept elsewhere."""
    if len(plans) >= CACHED_LAYOUTS:
        plans.clear()
    plans[key] = value
    return value


@overload
def planned(planner: Callable[Concatenate[Plan, ...], None]) -> Callable[..., None]: ...
@overload
def planned(planner: Callable[Concatenate[Plan, ...], Buffer]) -> Callable[..., Tensor]: ...
@overload
def planned(
    planner: Callable[Concatenate[Plan, ...], Sequence[Buffer]],
) -> Callable[..., Sequence[Tensor]]: ...
def planned(planner: Callable[Concatenate[Plan, ...], Any]) -> Callable[..., Any]:
    """Turn `planner(plan, *buffers)` into a function of tensors, which runs what it records.

    Arguments go by position: tensors, numbers, strings, dtypes, None, and lists and named tuples of these.
    It returns the tensors of the buffers that the planner returns.
    """
    _, *parameters = inspect.signature(planner).parameters.values()
    programs, scalars = new_cache(), scalar_bits(parameter.annotation for parameter in parameters)

    @wraps(planner)
    def run(*args: Any) -> Any:
        if (calls := _deferred.get()) is not None:
            return calls.append((planner, args))
        try:
            key = signature(args, backends.forced, None, scalars)
        except (RuntimeError, BufferError):  # The native function cannot read meta tensors.
            key = python_signature(args, backends.forced, None, scalars)
        if (program := programs.get(key)) is None:
            inputs = _Inputs(args, scalars, None)
            results = planner(inputs.plan, *inputs.buffers(inputs.args))
            program = remember(programs, key, build_program(inputs.plan, results))
        return program(*args)

    return run


def without_launches(function: Callable[..., Value], *args: Any) -> tuple[Value, list[Any]]:
    """The uninitialised result of a function that only allocates and launches, and its planned calls."""
    calls: list[Any] = []
    token = _deferred.set(calls)
    try:
        return function(*args), calls
    finally:
        _deferred.reset(token)


def capture(
    function: Callable[..., Any], args: Sequence[Any], backend: str, scalars: int = 0
) -> tuple[Program, list[Tensor]]:
    """One program for what `function` does with such arguments, and those of them that it copies."""
    inputs = _Inputs(args, scalars, backend)
    result, calls = without_launches(function, *inputs.args)
    if len(calls) != 1:
        raise TypeError(f"{function.__name__} must make one planned call, or else be given a fake")
    for output in tensors_in([result]):
        inputs.known[id(output)] = inputs.plan.empty(output.shape, output.dtype, output.stride())
    planner, planner_args = calls[0]
    planner(inputs.plan, *inputs.buffers(planner_args))
    copied = {copy.slot for copy in inputs.plan.copies}
    originals = zip(tensors_in(args), tensors_in(inputs.args), strict=True)
    copies = [tensor for tensor, alias in originals if inputs.known[id(alias)].slot in copied]
    return build_program(inputs.plan, inputs.buffers(result)), copies


def bind(
    function: Callable[..., Value], args: Sequence[Any]
) -> tuple[Value, list[Callable[[], object]], list[Tensor]] | None:
    """What `function` does on the CPU with these very tensors: its outputs, its C++ calls and their scratch.

    The calls hold only addresses. None if an argument would have to be copied.
    """
    result, ((planner, planner_args),) = without_launches(function, *args)
    inputs = _Inputs(planner_args, 0, "cpu")
    planner(plan := inputs.plan, *inputs.buffers(inputs.args))
    if plan.copies:
        return None
    scratch = [torch.empty(x.shape, dtype=x.dtype, device=plan.device) for x in plan.allocations]
    tensors = [*planner_args, *(item for index in plan.lists for item in planner_args[index]), *scratch]
    return result, [step.bound(tensors) for step in plan.steps], scratch  # type: ignore[union-attr]


def scalar_bits(annotations: Iterable[Any]) -> int:
    """A bit for each parameter that is read at run time."""
    return sum(1 << i for i, each in enumerate(annotations) if each in (Scalar, RuntimeFloat, RuntimeInt))


def tensors_in(args: Iterable[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, (list, tuple)):
            yield from tensors_in(arg)


def kernels_for(package: str, device: torch.device) -> Any:
    """A family's module for the backend whose kernels serve `device`."""
    return backend_module(package, backends.kernel_backend(device))


class _Inputs:
    """A call's arguments as a plan sees them."""

    def __init__(self, args: Sequence[Any], scalars: int, backend: str | None) -> None:
        # Aliases keep two arguments apart that are one tensor in this call.
        self.args: list[Any] = [
            Scalar(i) if scalars >> i & 1 else mapped(Tensor.detach, Tensor, arg)
            for i, arg in enumerate(args)
        ]
        lists = [i for i, arg in enumerate(args) if isinstance(arg, (list, tuple)) and [*tensors_in(arg)]]
        slots = [*self.args, *(item for index in lists for item in self.args[index])]
        self.known = {id(arg): buffer_of(i, arg) for i, arg in enumerate(slots) if isinstance(arg, Tensor)}
        device = next(tensors_in(args)).device
        self.plan = Plan(device, len(slots), backend or backends.kernel_backend(device), lists)

    def buffers(self, args: Any) -> Any:
        try:
            return mapped(lambda tensor: self.known[id(tensor)], Tensor, args)
        except KeyError:
            raise TypeError("an operator with no fake may launch only on its arguments and results") from None


def mapped(change: Callable[[Any], Any], kind: type, value: Any) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(mapped(change, kind, item) for item in value)
    return value
