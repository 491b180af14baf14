"""The vocabulary in which each family lists its sample inputs and benchmark shapes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor

POISON = 1e4  # Fills the gaps of strided samples, so that a kernel which reads them gives itself away.

Place = int | str
"""An argument's position, or its keyword."""


def is_variable(arg: object) -> TypeGuard[Tensor]:
    """Whether it can have a gradient. Floats of one byte are quantised values, and count as integers."""
    return isinstance(arg, Tensor) and arg.is_floating_point() and arg.element_size() > 1


@dataclass(frozen=True)
class Sample:
    """The arguments of one call. None requires a gradient yet."""

    label: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def arguments(self) -> dict[Place, Any]:
        return dict([*enumerate(self.args), *self.kwargs.items()])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Sample":
        """The same call with each tensor changed."""

        def changed(arg: Any) -> Any:
            return change(arg) if isinstance(arg, Tensor) else arg

        kwargs = {name: changed(arg) for name, arg in self.kwargs.items()}
        return Sample(self.label, tuple(map(changed, self.args)), kwargs)


class Maker:
    """Seeded random tensors of one dtype on one device."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype or self.dtype)

    def integers(self, below: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(below, shape, generator=self._generator, device=self.device, dtype=dtype)

    def padded(self, *shape: int, before: int = 0, after: int = 0) -> Tensor:
        """A view whose rows lie between poisoned padding."""
        *leading, width = shape
        whole = torch.full((*leading, before + width + after), POISON, device=self.device, dtype=self.dtype)
        return whole[..., before : before + width].copy_(self(*shape))


Build = Callable[[Maker], Sample]
Samples = Callable[[Maker], Iterable[Sample]]


def tensors(*shapes: tuple[int, ...]) -> Build:
    """A call that takes just a random tensor of each shape."""
    return lambda make: Sample("", tuple(make(*shape) for shape in shapes))


def layouts(make: Maker, halves: int, scale: float = 1.0) -> Iterator[tuple[str, Tensor]]:
    """Tensors whose last dimension is a multiple of `halves`."""
    yield "plain", max(3.0, scale) * make(2, 3, 64 * halves)
    yield "one element", make(halves)
    yield "odd width", scale * make(5, 37 * halves)
    yield "half-aligned rows", make(3, 3420 * halves)
    yield "one element in", make.padded(3, 40 * halves, before=1, after=7)
    yield "sliced columns", make.padded(2, 3, 4 * halves, after=60)
    yield "transposed", scale * make(24 * halves, 5).T
    yield "sliced middle", make(3, 4, 16 * halves)[:, 1:]
    yield "every other", make(3, 32 * halves)[:, ::2]
    yield "broadcast", make(1, 16 * halves).expand(4, -1)
    yield "no rows", make(0, 8 * halves)
    yield "no columns", make(3, 0)


@dataclass(frozen=True)
class Workload:
    """One benchmark row."""

    shape: str
    build: Build
    forward_elements: int
    """The fewest elements that forward must move: each large input read once, each output written once."""
    backward_elements: int
    constants: int = 0
    """How many of the last positional arguments get no gradient in a model, as rope's tables do not."""
    gemms: Callable[[Sample, bool], Callable[[], object]] | None = None
    """Where arithmetic sets the floor: a call of just the GEMMs, with backward's if asked."""
    fixed_bytes: int = 0
    """What forward moves besides, in tensors such as indices and quantised values, whatever the dtype."""

    def with_options(self, label: str, options: Callable[[Maker], Mapping[str, Any]]) -> "Workload":
        def build(make: Maker) -> Sample:
            return replace(self.build(make), kwargs=options(make))

        return replace(self, shape=f"{self.shape}, {label}", build=build)


Workloads = Mapping[str, Sequence[Workload]]


@dataclass(frozen=True)
class Entry:
    """An operator, declared once for the tests and for every tool that loops over operators."""

    function: Callable[..., Any]
    reference: Callable[..., Any]
    """Plain PyTorch that takes the same arguments: the definition, and the eager rival in benchmarks."""
    samples: Samples
    """Most generic tests take the first, in which each floating-point tensor must be one of `variables`."""
    workloads: Workloads
    """By size: "gpu" fills a GPU, "cpu" suits a few cores, and "token" is one step of decoding.

    "models" are those of Llama 3 8B, Qwen3 0.6B and Qwen3 32B, and what else reaches another kernel.
    """
    differentiable: bool = True
    """False if no output ever has a gradient."""
    trained_keywords: tuple[str, ...] = ()
    """The keyword arguments that get a gradient, as the positional ones all do."""
    composite: bool = False
    """True unless a call is just one call of the torch operator of its name."""
    awkward: str = "transposed"
    """The label of a sample with unusual strides, which `opcheck` gets after the first."""
    many_tiles: Build | None = None
    """The smallest call that makes two programs loop. None if another entry's runs the same kernels."""
    precision: float = 0.0
    """For torch's own kernels, the share of the largest value that takes the place of fp32's last place."""

    @property
    def name(self) -> str:
        return self.function.__name__

    def variables(self, sample: Sample, constants: int = 0) -> list[Place]:
        """The arguments that get a gradient, leaving out the last `constants` positional ones."""
        places: list[Place] = [*range(len(sample.args) - constants), *self.trained_keywords]
        return [place for place in places if self.differentiable and is_variable(sample.arguments.get(place))]
