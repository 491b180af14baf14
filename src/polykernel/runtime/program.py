"""Running a recorded plan, and the key under which it is cached."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from .launcher import native
from .plan import VECTOR_BYTES, Buffer, Plan

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

Program = Callable[..., Any]


def python_signature(args: tuple[Any, ...], backend: str | None, mode: bool | None = None) -> Hashable:
    """All that a plan may depend on: each tensor's layout, each other argument's value, and the modes."""
    key: list[object] = [backend, mode]
    for arg in args:
        if type(arg) in PLAIN_TENSORS:
            address = arg.data_ptr()
            key += (arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad, arg.is_neg())
            key.append(address % VECTOR_BYTES if address else None)
        else:
            key += (type(arg), arg)
    return tuple(key)


signature = native.signature if native else python_signature


def signature_anywhere(args: tuple[Any, ...], backend: str | None) -> Hashable:
    """Also for meta tensors, which the native function cannot read."""
    return python_signature(args, backend) if args[0].is_meta else signature(args, backend)


def is_plain(arg: object) -> bool:
    """False for a tensor whose values are not simply in its memory: a subclass, or lazy negation or zeros."""
    if not isinstance(arg, torch.Tensor):
        return True
    return type(arg) in PLAIN_TENSORS and not arg.is_neg() and not arg._is_zerotensor()


def build_program(plan: Plan, results: Sequence[Buffer], *, unwrap: bool) -> Program:
    """A function of the call's arguments that returns `results` as a tuple, or the only one if `unwrap`."""
    device, copies, steps = plan.device, tuple(plan.copies), tuple(plan.steps)
    allocations = tuple((buffer.shape, buffer.strides, buffer.dtype) for buffer in plan.allocations)
    slots = [buffer.slot for buffer in results]
    pick = itemgetter(*slots) if unwrap or len(slots) > 1 else lambda tensors: (tensors[slots[0]],)
    empty = allocator(device)

    def run_in_python(*args: Any) -> Any:
        tensors = list(args)
        for copy in copies:
            tensors[copy.slot] = empty(copy.shape, copy.strides, copy.dtype).copy_(args[copy.slot].detach())
        for shape, strides, dtype in allocations:
            tensors.append(empty(shape, strides, dtype))
        for step in steps:
            step(tensors)
        return pick(tensors)

    run: Program = native.Program(empty, allocations, steps, pick) if native and not copies else run_in_python
    if device.type in ("cpu", "meta"):
        return run
    module = torch.get_device_module(device)
    if module.device_count() == 1:
        return run

    def run_on_its_device(*args: Any) -> Any:
        if module.current_device() == device.index:
            return run(*args)
        with module.device(device.index):
            return run(*args)

    return run_on_its_device


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty(shape, strides, dtype)` for `device`, which must be the current one when it is called."""
    # The allocators that torch.compile's own code uses skip the dispatcher, and half the cost with it.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return direct or partial(_empty_strided, device)


def _empty_strided(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
