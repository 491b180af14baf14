"""Recording a Triton kernel's launch in a plan.

Triton's own launch binds and hashes every argument on each call. A plan does that once, and then calls the
compiled kernel with raw addresses, where `_compat` knows how.
"""

import ctypes
import inspect
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from .._compat.compiled_kernels import CompiledKernel, is_known_version, takes_option
from ..hardware import Tile, describe
from .backends import interpreting
from .driver import cuda_driver, ensure_context
from .plan import Blocks, Buffer, DriverLaunch, Plan, Scalar, Step, Uncompiled, places, resolved

SCALAR_FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}
_COMPILED: dict[Hashable, CompiledKernel] = {}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that takes pointers, then typed scalars, then constants.

    No scalar's value is compiled in, so a new sequence length compiles nothing. To let the compiler see that
    a stride is aligned, pass it in units of a constant and multiply in the kernel.
    """
    parameters = inspect.signature(function).parameters.values()
    scalars = [parameter.name for parameter in parameters if isinstance(parameter.annotation, tl.dtype)]
    return triton.jit(function, do_not_specialize=scalars)


@dataclass(frozen=True)
class Launch:
    """A kernel with all its arguments. As a step, it launches the ordinary way."""

    kernel: Any
    grid: tuple[int, int, int]
    tile: Tile
    blocks: Sequence[Blocks]
    pointers: Sequence[Buffer | None]
    scalars: Sequence[int | float | Scalar]
    constants: Mapping[str, object]
    options: Mapping[str, object]
    reads_rows: bool

    @property
    def variant(self) -> Hashable:
        """All that its compiled code depends on."""
        buffers = *(blocks.buffer for blocks in self.blocks), *self.pointers
        types = tuple(buffer and (buffer.dtype, buffer.aligned) for buffer in buffers)
        return self.kernel.__name__, types, *self.constants.items(), *self.options.items()

    def __call__(self, tensors: Sequence[Any], /) -> None:
        matrices = [_descriptor(blocks, tensors) for blocks in self.blocks]
        pointers = [buffer and _view(tensors[buffer.slot], buffer) for buffer in self.pointers]
        scalars = resolved(self.scalars, tensors)
        self.kernel[self.grid](*matrices, *pointers, *scalars, **self.constants, **self.options)


# In a dry run on the meta device, what would have been launched.
recorded_launches: list[Launch] = []


def launch(
    plan: Plan,
    kernel: Any,
    *,
    grid: int | tuple[int, ...],
    tile: Tile,
    pointers: Sequence[Buffer | None],
    scalars: Sequence[int | float | Scalar],
    blocks: Sequence[Blocks] = (),
    stages: int | None = None,
    registers: int | None = None,
    flush_subnormals: bool = False,
    asserts: bool = False,
    reads_rows: bool = True,
    overlaps: bool = False,
    **constants: object,
) -> None:
    """Add one launch to `plan`. A kernel sees an absent buffer as the constant None.

    Unless they are given, a kernel's ROWS and COLS are the tile's, and it LOOPS if the chip caps the grid.
    `blocks` come before the pointers, as tensor descriptors.
    `registers` is a thread's most on NVIDIA, so that more programs share a core.
    `flush_subnormals` lets exponentials and roots treat subnormal numbers as zero, which saves instructions.
    `asserts` keeps the kernel's device assertions, which Triton otherwise drops.
    A launch that `reads_rows` must do so with the widest loads, or `check` fails it.
    One that `overlaps` the kernel before it has PDL set if the chip can, and must follow `triton_overlap`.
    """
    chip = describe(plan.device)
    usual = {"ROWS": tile.rows, "COLS": tile.cols, "LOOPS": chip.caps_grid}
    usual["PDL"] = has_pdl = overlaps and chip.has_pdl and not interpreting() and takes_option("launch_pdl")
    constants = {name: value for name, value in usual.items() if name in kernel.arg_names} | constants
    # A multiply and an add are fused only where a kernel says so: Triton's default differs between versions.
    options: dict[str, object] = {"num_warps": tile.warps, "enable_fp_fusion": False}
    if stages:
        options["num_stages"] = stages
    if registers and chip.vendor == "nvidia":
        options["maxnreg"] = registers
    if has_pdl:
        options["launch_pdl"] = True
    if asserts:
        options |= {"debug": True, "sanitize_overflow": False}
    if chip.vendor == "nvidia" and not interpreting() and takes_option("enable_reflect_ftz"):
        options["enable_reflect_ftz"] = flush_subnormals
    x, y, z = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
    ordinary = Launch(kernel, (x, y, z), tile, blocks, pointers, scalars, constants, options, reads_rows)
    if plan.device.type == "meta":
        plan.steps.append(lambda _: recorded_launches.append(ordinary))
        return
    if interpreting():
        plan.steps.append(ordinary)
        return
    with torch.get_device_module(plan.device).device(plan.device.index):
        target = triton.runtime.driver.active.get_current_target()
        nvidia = target.backend == "cuda"
        known = (nvidia or target.backend == "hip") and is_known_version()

    def compiled() -> Step:
        with torch.get_device_module(plan.device).device(plan.device.index):
            return _direct(ordinary, plan.device.index, nvidia=nvidia)

    if not known:
        plan.steps.append(ordinary)
    else:
        is_compiled = _key_of(ordinary, plan.device.index) in _COMPILED
        plan.steps.append(compiled() if is_compiled else Uncompiled(compiled))


def _key_of(launch: Launch, device_index: int) -> Hashable:
    """Each new length is planned anew, and Triton takes longer to find its kernel than all the rest."""
    return launch.kernel, launch.variant, device_index, *(blocks.shape for blocks in launch.blocks)


def _direct(launch: Launch, device_index: int, *, nvidia: bool) -> Step:
    fixed = [0 if isinstance(scalar, Scalar) else scalar for scalar in launch.scalars]
    if (compiled := _COMPILED.get(key := _key_of(launch, device_index))) is None:
        mocks = [_descriptor(blocks, None) for blocks in launch.blocks]
        mocks += [buffer and _MockTensor(buffer) for buffer in launch.pointers]
        compiled = _COMPILED[key] = CompiledKernel(
            launch.kernel, device_index, *mocks, *fixed, **launch.constants, **launch.options
        )
    pointers = places(launch.pointers)
    parameters = compiled.parameters[len(launch.blocks) + len(launch.pointers) :]
    constants = [launch.constants[name] for name, _ in parameters[len(fixed) :]]

    def step(tensors: Sequence[Any]) -> None:
        if nvidia and launch.blocks:  # Triton encodes them before it sees to that.
            ensure_context(device_index)
        args = [_descriptor(blocks, tensors) for blocks in launch.blocks]
        args += [place and tensors[place[0]].data_ptr() + place[1] for place in pointers]
        compiled.launch(launch.grid, *args, *resolved(launch.scalars, tensors), *constants)

    if not nvidia or launch.blocks or compiled.needs_tritons_launcher:
        return step
    formats = [SCALAR_FORMATS[annotation] for _, annotation in parameters[: len(fixed)]]
    bits = [int.from_bytes(struct.pack(f"<{f}", n), "little") for n, f in zip(fixed, formats, strict=True)]
    return DriverLaunch(
        step,
        ctypes.cast(cuda_driver().cuLaunchKernel, ctypes.c_void_p).value or 0,
        compiled.handle(),
        launch.grid,
        threads=32 * compiled.warps,
        shared_bytes=compiled.shared_bytes,
        pointers=tuple(place for place in pointers if place),
        scalars=(*bits, 0, 0),  # Triton appends two scratch pointers.
        variables=tuple(
            (i, n.slot, formats[i]) for i, n in enumerate(launch.scalars) if isinstance(n, Scalar)
        ),
        current_stream=compiled.current_stream,
        is_hooked=compiled.is_hooked,
    )


class _MockTensor:
    """What Triton asks of a tensor when it compiles: the dtype, and whether the address is aligned."""

    def __init__(self, buffer: Buffer) -> None:
        self.dtype = buffer.dtype
        self._aligned = buffer.aligned

    def data_ptr(self) -> int:
        return 0 if self._aligned else 2

    def ptr_range(self) -> int:
        return 2**63 - 1  # Keeps AMD's compiler from assuming that offsets fit 32 bits.


def _view(tensor: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    if tensor.dtype != buffer.dtype:
        tensor = (tensor if tensor.itemsize == buffer.dtype.itemsize else tensor.view(-1)).view(buffer.dtype)
    offset = buffer.offset
    return tensor.detach().as_strided((1,), (1,), tensor.storage_offset() + offset) if offset else tensor


def _descriptor(blocks: Blocks, tensors: Sequence[Any] | None) -> object:
    """Without `tensors`, one that will do for compiling."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # Older versions lack it.

    buffer = blocks.buffer
    base = _MockTensor(buffer) if tensors is None else _view(tensors[buffer.slot], buffer)
    shape, strides = [*buffer.shape], [*buffer.strides]
    if second := blocks.second:
        end = base if tensors is None else _view(tensors[second.slot], second)
        shape, strides = [2, *shape], [(end.data_ptr() - base.data_ptr()) // buffer.dtype.itemsize, *strides]
    return TensorDescriptor(base, shape, strides, [*blocks.shape])
