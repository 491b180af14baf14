"""Asserting the accuracy that every operator promises."""

import torch

from polykernel.measure.accuracy import (
    error_and_limit,
    leaves,
    run,
    tensors_of,
    upstream_for,
    without_kernels,
)
from polykernel.ops.catalogue import is_variable

__all__ = ["assert_accurate", "check", "is_variable", "leaves", "run", "tensors_of", "upstream_for"]


def assert_accurate(actual, eager, exact, label="", magnitude=0.0, precision=0.0):
    assert (actual.shape, actual.dtype, actual.device) == (eager.shape, eager.dtype, eager.device), label
    error, limit = error_and_limit(actual, eager, exact, magnitude, precision)
    assert error <= limit, f"{label}: off by {error:.3g}; the limit is {limit:.3g}"


def check(function, reference, args, kwargs=None, needs=None, label="", magnitude=0.0, precision=0.0):
    """Outputs and gradients of `function` are as accurate as promised."""
    reference = without_kernels(reference)
    eager, upstream = run(reference, args, kwargs, needs)
    exact, _ = run(reference, args, kwargs, needs, torch.float64, upstream)
    actual, _ = run(function, args, kwargs, needs, upstream=upstream)
    for index, results in enumerate(zip(actual, eager, exact, strict=True)):
        assert_accurate(*results, f"{label}, result {index}", magnitude, precision)


def check_sample(entry, sample, needs=None):
    """As `check`. By default, every argument that can have a gradient needs one."""
    needs = entry.variables(sample) if needs is None else needs
    call = entry.function, entry.reference, sample.args, sample.kwargs
    check(*call, needs, f"{sample.label}, for {needs}", precision=entry.precision)
