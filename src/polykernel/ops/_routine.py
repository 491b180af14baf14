"""One direction of an operator, forward or backward, planned once per layout of its arguments."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..runtime import backends
from ..runtime.plan import Buffer, Plan, buffer_of
from ..runtime.program import Program, build_program, signature_anywhere
from ._operator import Operator

CACHED_LAYOUTS = 1024
_caches: list[dict[Hashable, Any]] = []


def new_cache() -> dict[Hashable, Any]:
    """For plans that live as long as the process."""
    _caches.append({})
    return _caches[-1]


def forget_plans() -> None:
    for plans in _caches:
        plans.clear()


class Routine:
    """Runs an operator's kernels, with no checks and no autograd."""

    def __init__(self, operator: Operator, *, backward: bool) -> None:
        self._package = operator.package
        self._direction = "backward" if backward else "forward"
        self._outputs = operator.backward_outputs if backward else operator.outputs
        self._work = operator.backward_work if backward else operator.work
        self._unwrap = not backward
        self._programs: dict[Hashable, Program] = new_cache()

    def run(self, backend: str, *args: Any) -> Any:
        return self.cached_program(backend, args)(*args)

    def cached_program(self, backend: str, args: tuple[Any, ...]) -> Program:
        key = signature_anywhere(args, backend)
        return self._programs.get(key) or remember(self._programs, key, self.program(backend, args))

    def program(self, backend: str, args: Sequence[Any], out: Tensor | None = None) -> Program:
        """The program for arguments laid out like these. With `out`, its output is a last argument."""
        plan = Plan(args[0].device, len(args) + (out is not None))
        if out is None:
            with torch.no_grad():
                outputs = [plan.empty(t.shape, t.dtype, t.stride()) for t in self._outputs(*args)]
        else:
            outputs = [buffer_of(len(args), out)]
        planner = getattr(_backend_module(self._package, backend), self._direction)
        planner(plan, self._work(plan, outputs, *_buffers(args)))
        return build_program(plan, outputs, unwrap=self._unwrap)


_PLANNED: dict[Hashable, Program] = new_cache()


def run_plan(planner: Callable[..., Sequence[Buffer]], *args: Any) -> Any:
    """Run what `planner(plan, *args)` records, which sees buffers in the places of tensors.

    The result is the tensors of the buffers that it returns, or the only one.
    """
    key = planner, signature_anywhere(args, backends.forced)
    program = _PLANNED.get(key)
    if program is None:
        plan = Plan(args[0].device, len(args))
        results = planner(plan, *_buffers(args))
        program = remember(_PLANNED, key, build_program(plan, results, unwrap=True))
    return program(*args)


def kernels_for(package: str, device: torch.device) -> Any:
    """A family's module for the backend whose kernels serve `device`."""
    return _backend_module(package, backends.kernel_backend(device))


@cache
def _backend_module(package: str, backend: str) -> Any:
    return import_module(f".{backend}", package)


def _buffers(args: Sequence[Any]) -> list[Any]:
    return [buffer_of(slot, arg) if isinstance(arg, Tensor) else arg for slot, arg in enumerate(args)]


def remember(plans: dict[Hashable, Callable[..., Any]], key: Hashable, call: Program) -> Program:
    """Store `call`. A full cache starts again: planning is cheap, and compiled kernels are kept elsewhere."""
    if len(plans) >= CACHED_LAYOUTS:
        plans.clear()
    plans[key] = call
    return call
