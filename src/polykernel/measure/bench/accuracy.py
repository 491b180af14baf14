"""Whether an operator's results are right, at the size at which it is timed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...ops.catalogue import Entry, Maker, Place, Sample, is_variable
from ..limits import bits, share_of_limit, without_kernels
from .contender import Contender

FP32_TOLERANCE = 2e-5  # Of the largest value. Sums over millions of rows differ by their order.


def check_accuracy(entry: Entry, sample: Sample, upstream: Sequence[Tensor], needs: Sequence[Place]) -> None:
    """Raise unless polykernel is as accurate as promised. At these sizes, fp32 stands in for float64."""
    reference = without_kernels(entry.reference)
    wide = sample.map(lambda tensor: tensor.float() if is_variable(tensor) else tensor)
    exact = _named(Contender(reference, wide, [grad.float() for grad in upstream], needs))
    eager = _named(Contender(reference, sample, upstream, needs))
    ours = _named(Contender(entry.function, sample, upstream, needs))
    for name, truth in exact.items():
        share_of_limit(name, ours[name], eager[name], truth, FP32_TOLERANCE)


def upstream_for(outputs: Sequence[Tensor], make: Maker) -> list[Tensor]:
    """Random gradients for the outputs that can have one, with their strides, as a model's would be."""
    return [torch.empty_like(output).copy_(make(*output.shape)) for output in outputs if is_variable(output)]


def bit_equal(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        output.dtype == other.dtype and torch.equal(bits(output), bits(other))
        for output, other in zip(outputs, expected, strict=True)
    )


def _named(contender: Contender) -> dict[str, Tensor]:
    groups = zip(("output", "gradient"), contender.results(), strict=True)
    return {f"{kind} {index}": tensor for kind, tensors in groups for index, tensor in enumerate(tensors)}
