"""Recording what a call must allocate and launch, from the layout of its tensors alone."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from itertools import pairwise
from math import gcd, prod
from typing import Any, final

import torch

VECTOR_BYTES = 16


@final
@dataclass(frozen=True)
class Buffer:
    """A tensor without its data. `slot` is its place among a call's arguments and allocations."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0
    """The tensor's address modulo VECTOR_BYTES."""
    offset: int = 0
    """Elements from the tensor's address to this buffer's."""

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """Its rows, and their width."""
        return self.numel // self.shape[-1], self.shape[-1]

    @property
    def aligned(self) -> bool:
        return (self.misalignment + self.offset * self.dtype.itemsize) % VECTOR_BYTES == 0

    def shifted(self, elements: int) -> "Buffer":
        return replace(self, offset=self.offset + elements)

    def as_words(self) -> "Buffer":
        """Contiguous, aligned bytes as int32, since Ascend's compiler cannot cast a pointer."""
        return Buffer(self.slot, (self.numel // 4,), (1,), torch.int32, self.misalignment, self.offset // 4)


@final
@dataclass(frozen=True)
class Rows:
    """A buffer read as rows of adjacent elements, each `stride` elements after the one before."""

    buffer: Buffer
    stride: int

    @property
    def is_dense(self) -> bool:
        return self.stride == self.buffer.shape[-1]

    def shifted(self, elements: int) -> "Rows":
        return Rows(self.buffer.shifted(elements), self.stride)


@final
@dataclass(frozen=True)
class Blocks:
    """A matrix that a kernel reads or writes in blocks of `shape`, by TMA."""

    buffer: Buffer
    shape: tuple[int, ...]
    second: Buffer | None = None
    """One of the same layout at a higher address. A block then has a leading axis, with a part of each."""


@final
@dataclass(frozen=True)
class Scalar:
    """A number that is read from its slot at each launch, so that a new value needs no new plan."""

    slot: int


Step = Callable[[Sequence[Any]], None]
"""One kernel launch. It finds its tensors by slot."""


@dataclass(frozen=True)
class AddressCall:
    """A step that hands raw addresses, then scalars, to a native function."""

    function: Callable[..., object]
    pointers: tuple[tuple[int, int] | None, ...]
    """Each pointer's slot and offset in bytes."""
    scalars: tuple[object, ...]

    def __call__(self, tensors: Sequence[Any], /) -> None:
        self.bound(tensors)()

    def bound(self, tensors: Sequence[Any]) -> Callable[[], object]:
        """For as long as the tensors stay where they are."""
        addresses = [tensors[place[0]].data_ptr() + place[1] if place else 0 for place in self.pointers]
        return partial(self.function, *addresses, *resolved(self.scalars, tensors))


@dataclass(frozen=True)
class DriverLaunch:
    """A step that the native launcher can hand straight to the GPU's driver. From Python it is `step`."""

    step: Step
    launch_kernel: int
    """The address of cuLaunchKernel."""
    function: int
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    pointers: tuple[tuple[int, int], ...]
    scalars: tuple[int, ...]
    """The bits of each parameter that follows the pointers."""
    variables: tuple[tuple[int, int, str], ...]
    """For each `Scalar`, its place among `scalars`, its slot, and its format in `struct`'s letters."""
    current_stream: Callable[[], int]
    is_hooked: Callable[[], bool]
    """Whether a profiler wants to hear of launches, which only `step` tells it."""

    def __call__(self, tensors: Sequence[Any], /) -> None:
        self.step(tensors)


@dataclass(frozen=True)
class Uncompiled:
    """Stands for a step until the plan is whole, so that its kernels compile side by side."""

    compile: Callable[[], Step]


@dataclass
class Plan:
    """The copies, allocations and steps of one call, in that order."""

    device: torch.device
    argument_count: int
    backend: str = "triton"
    lists: Sequence[int] = ()
    """The arguments whose items have the slots after all arguments. They count among them."""
    copies: list[Buffer] = field(default_factory=list)
    """Arguments to be replaced by copies with these strides."""
    allocations: list[Buffer] = field(default_factory=list)
    steps: list[Step | Uncompiled] = field(default_factory=list)

    def kernels(self, package: str) -> Any:
        """A family's module for this plan's backend."""
        return backend_module(package, self.backend)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Buffer:
        """A new tensor for each call: an output, or scratch memory."""
        strides = contiguous_strides(shape) if strides is None else strides
        buffer = Buffer(self.argument_count + len(self.allocations), tuple(shape), tuple(strides), dtype)
        self.allocations.append(buffer)
        return buffer

    def unit_stride(self, buffer: Buffer) -> Buffer:
        """An input with adjacent elements in its last dimension, copied only if it must be."""
        if buffer.shape[-1] == 1 or buffer.strides[-1] == 1:
            return buffer
        return self._copy(buffer, range(len(buffer.shape)))

    def contiguous(self, buffer: Buffer) -> Buffer:
        """An input in row-major order with no gaps, copied only if it must be."""
        if is_row_major(buffer.shape, buffer.strides):
            return buffer
        return self._copy(buffer, range(len(buffer.shape)))

    def aligned(self, buffer: Buffer) -> Buffer:
        """A contiguous input at an address that allows the widest loads, copied only if it must be."""
        return buffer if buffer.aligned else self._copy(buffer, range(len(buffer.shape)))

    def rows(self, buffer: Buffer, order: Sequence[int] | None = None) -> Rows:
        """A buffer as rows, copied only if no single stride describes them.

        `order` lists the axes from outermost to innermost. By default, rows run along the last dimension.
        """
        order = range(len(buffer.shape)) if order is None else order
        width = buffer.shape[order[-1]]
        leading = [(buffer.shape[a], buffer.strides[a]) for a in order[:-1] if buffer.shape[a] > 1]
        adjacent = width == 1 or buffer.strides[order[-1]] == 1
        if adjacent and all(outer == size * inner for (_, outer), (size, inner) in pairwise(leading)):
            return Rows(buffer, leading[-1][1] if leading else width)
        return Rows(self._copy(buffer, order), width)

    def call(
        self, function: Callable[..., object], pointers: Sequence[Buffer | None], scalars: Sequence[object]
    ) -> None:
        """Record `function(*addresses, *scalars)`. An absent buffer has the address 0."""
        self.steps.append(AddressCall(function, places(pointers), tuple(scalars)))

    def addresses(self, buffers: Sequence[Buffer], header: Sequence[int] = ()) -> Buffer:
        """An int64 table of `header`, then where the buffers are in each call: a list for kernels."""
        table, fixed = self.empty((len(buffers) + len(header),), torch.int64), array("q", header)
        pointers = [place for place in places(buffers) if place]
        pins = self.device.type not in ("cpu", "meta")  # So that the host does not wait for the copy.

        def upload(tensors: Sequence[Any]) -> None:
            values = array("q", [tensors[slot].data_ptr() + offset for slot, offset in pointers])
            host = torch.frombuffer(fixed + values, dtype=torch.int64)  # Much quicker than from a list.
            tensors[table.slot].copy_(host.pin_memory() if pins else host, non_blocking=True)

        self.steps.append(upload)
        return table

    def _copy(self, buffer: Buffer, order: Sequence[int]) -> Buffer:
        ordered = dict(zip(order, contiguous_strides([buffer.shape[axis] for axis in order]), strict=True))
        copy = Buffer(buffer.slot, buffer.shape, tuple(ordered[axis] for axis in sorted(order)), buffer.dtype)
        self.copies.append(copy)
        return copy


@cache
def backend_module(package: str, backend: str) -> Any:
    return import_module(f".{backend}", package)


def buffer_of(slot: int, tensor: torch.Tensor) -> Buffer:
    return Buffer(slot, tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES)


def buffers_and_strides(matrices: Sequence[Rows | None]) -> tuple[list[Buffer | None], list[int]]:
    """An absent one has the stride 0."""
    return [rows and rows.buffer for rows in matrices], [rows.stride if rows else 0 for rows in matrices]


def joined_extent(first: Rows, *others: Rows) -> tuple[int, int]:
    """The rows and width of `first`. Where no tensor has gaps, all are one long row."""
    is_dense = all(rows.is_dense for rows in (first, *others))
    return (1, first.buffer.numel) if is_dense else first.buffer.extent


def places(pointers: Sequence[Buffer | None]) -> tuple[tuple[int, int] | None, ...]:
    """Each buffer's slot and offset in bytes."""
    return tuple(buffer and (buffer.slot, buffer.offset * buffer.dtype.itemsize) for buffer in pointers)


def resolved(scalars: Sequence[object], tensors: Sequence[Any]) -> list[object]:
    return [tensors[scalar.slot] if type(scalar) is Scalar else scalar for scalar in scalars]


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """With no gaps."""
    axes = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(stride == wanted for size, stride, wanted in axes if size > 1)


def vector_width(buffers: Sequence[Buffer | None], multiples: Sequence[int]) -> int:
    """The most elements per access, up to 128 bits, that divide every width and stride in `multiples`."""
    narrowest = min(buffer.dtype.itemsize for buffer in buffers if buffer)
    return gcd(VECTOR_BYTES // narrowest, *multiples)
