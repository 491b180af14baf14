"""A call of the head that has been put off, and whether it can still be made."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops._shards import local, whole

SAMPLED_VALUES, FEWEST_SAMPLED_COLUMNS = 2**18, 8
STALE = (
    "these logits were never computed, because kernelize fused the head with the loss, and the head's weight "
    "or input has since been changed or freed. Read them before the optimizer step (logits.clone() will do), "
    "or call the model without labels"
)
CHANGED = (
    "the head's weight was changed between its call and the loss, which kernelize has fused. "
    "Clone the logits before that change"
)


class Projection:
    """`linear(input, weight, bias)` as it would have been at the time of the call, autocast included."""

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.tensors, self.dtype = (input, weight, bias), dtype
        self._local_tensors = [local(tensor) for tensor in self.tensors]
        self._versions = self._current_versions()
        # Fused optimizers and writes to `.data` leave the version alone, and inference tensors have none.
        self._samples = [sample.clone() for sample in self._current_samples()]

    def is_untouched(self) -> bool:
        """By the tensors' versions, which cost no wait for the device."""
        return self._versions == self._current_versions()

    def assert_same_samples(self) -> None:
        """Of untouched tensors. On a GPU it is a device assertion, so that the host need not wait."""
        for sample, current in zip(self._samples, self._current_samples(), strict=True):
            torch._assert_async((_bits(sample) == _bits(current)).all(), CHANGED)

    def require_fresh(self) -> None:
        pairs = zip(self._samples, self._current_samples(), strict=True) if self.is_untouched() else None
        if pairs is None or not all(torch.equal(*map(_bits, pair)) for pair in pairs):
            raise RuntimeError(STALE)

    def compute(self) -> Tensor:
        self.require_fresh()
        with torch.no_grad(), self.without_autocast():
            logits: Tensor = whole(functional.linear(*self.cast(self.tensors)))
        return logits

    def cast(self, tensors: Any) -> list[Any]:
        return [None if tensor is None else tensor.to(self.dtype) for tensor in tensors]

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        with torch.autocast(self.tensors[0].device.type, enabled=False):
            yield

    def _current_versions(self) -> list[tuple[object, ...]]:
        # `Module.to` swaps a parameter's storage.
        return [
            (None if tensor.is_inference() else tensor._version, tensor.data_ptr(), tensor.dtype)
            for tensor in self._local_tensors
            if tensor is not None
        ]

    def _current_samples(self) -> list[Tensor]:
        input, weight, bias = self._local_tensors
        entire = [] if bias is None else [bias.detach()]
        return entire + [
            _columns(tensor) for tensor in ((input, weight) if input.is_inference() else (weight,))
        ]


def _columns(tensor: Tensor) -> Tensor:
    """Evenly spaced ones, and all of a small tensor's."""
    step = min(tensor.numel() // SAMPLED_VALUES, tensor.shape[-1] // FEWEST_SAMPLED_COLUMNS)
    return tensor.detach()[..., :: max(1, step)]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int16)
