"""Every operator, on every sample, against float64."""

from itertools import combinations

import pytest
import torch

from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.runtime import KERNEL_DTYPES
from support import accuracy


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("name", CATALOGUE)
def test_outputs_and_gradients(device, name, dtype):
    entry = CATALOGUE[name]
    for sample in entry.samples(Maker(device, dtype)):
        accuracy.check(entry.function, entry.reference, sample.args, sample.kwargs, label=sample.label)


@pytest.mark.parametrize("name", CATALOGUE)
def test_any_subset_of_inputs_may_be_frozen(device, name):
    entry = CATALOGUE[name]
    sample = next(iter(entry.samples(Maker(device, torch.float32))))
    places = range(len(sample.args))
    # With many inputs, all subsets would be too many: each alone, and each left out.
    sizes = places if len(places) <= 4 else (0, 1, len(places) - 1)
    for needs in (subset for size in sizes for subset in combinations(places, size)):
        accuracy.check(entry.function, entry.reference, sample.args, needs=needs, label=f"needs {needs}")
        args = accuracy.leaves(sample.args, needs)
        ours, eager = (accuracy.tensors_of(function(*args)) for function in (entry.function, entry.reference))
        assert [output.requires_grad for output in ours] == [output.requires_grad for output in eager]
