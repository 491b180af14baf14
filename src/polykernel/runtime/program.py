"""Running a recorded plan, and the key under which it is cached."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

import torch

from .._compat.tensors import allocator, is_zero_tensor
from .launcher import native
from .plan import VECTOR_BYTES, Buffer, Plan, Step, Uncompiled

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# A slice of lazy zeros has its offset for an address. Few real tensors lie this low, so few are asked.
_LARGEST_OFFSET = 2**40

Program = Callable[..., Any]
Results = Buffer | tuple[Buffer, ...] | list[Buffer] | None


def python_signature(
    args: Sequence[Any], backend: str | None, mode: bool | None = None, scalars: int = 0
) -> Hashable:
    """All that a plan may depend on: each tensor's layout, each other argument's value, and the modes.

    `scalars` has a bit for each argument that is a `Scalar`, whose value is left out.
    """
    key: list[object] = [backend, mode]
    for index, arg in enumerate(args):
        if type(arg) in PLAIN_TENSORS:
            address = arg.data_ptr()
            key += (arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad, arg.is_neg())
            has_memory = address >= _LARGEST_OFFSET or (address and not is_zero_tensor(arg))
            key.append(address % VECTOR_BYTES if has_memory else None)
        elif isinstance(arg, (list, tuple)):
            key += (type(arg), python_signature(arg, None))
        else:
            key += (type(arg), None if scalars >> index & 1 else arg)
    return tuple(key)


signature = native.signature if native else python_signature


def is_plain(arg: object) -> bool:
    """False for a tensor whose values are not simply in its memory: a subclass, or lazy negation or zeros."""
    if not isinstance(arg, torch.Tensor):
        return True
    return type(arg) in PLAIN_TENSORS and not arg.is_neg() and not is_zero_tensor(arg)


def build_program(plan: Plan, results: Results) -> Program:
    """A function of the call's arguments that returns the tensors of `results`, in the same container."""
    device, copies, steps, pick = plan.device, tuple(plan.copies), _compiled(plan.steps), _picker(results)
    allocations = tuple((buffer.shape, buffer.strides, buffer.dtype) for buffer in plan.allocations)
    empty, lists = allocator(device), plan.lists

    def run_in_python(*args: Any) -> Any:
        tensors = [*args, *(item for index in lists for item in args[index])]
        for copy in copies:
            original = tensors[copy.slot].detach()
            tensors[copy.slot] = empty(copy.shape, copy.strides, copy.dtype).copy_(original)
        for shape, strides, dtype in allocations:
            tensors.append(empty(shape, strides, dtype))
        for step in steps:
            step(tensors)
        return pick(tensors)

    is_native = native and not copies
    run: Program = native.Program(lists, empty, allocations, steps, pick) if is_native else run_in_python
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


def _compiled(steps: Sequence[Step | Uncompiled]) -> tuple[Step, ...]:
    waiting = [each for each in steps if type(each) is Uncompiled]
    if len(waiting) > 1:  # The threads only fill a cache. An error comes again below.
        with ThreadPoolExecutor() as pool:
            for each in waiting:
                pool.submit(each.compile)
    return tuple(each.compile() if isinstance(each, Uncompiled) else each for each in steps)


def _picker(results: Results) -> Callable[[list[Any]], Any]:
    if results is None:
        return list.clear
    if isinstance(results, Buffer):
        return itemgetter(results.slot)
    slots, container = [buffer.slot for buffer in results], type(results)
    if container is tuple and len(slots) > 1:
        return itemgetter(*slots)
    if container is list and slots and slots == list(range(slots[0], slots[-1] + 1)):
        return itemgetter(slice(slots[0], slots[-1] + 1))
    return lambda tensors: container([tensors[slot] for slot in slots])
