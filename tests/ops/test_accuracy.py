"""Every operator, on every sample, against float64."""

from itertools import combinations

import pytest

from polykernel.ops.catalogue import Maker, is_variable
from polykernel.runtime import KERNEL_DTYPES
from support import accuracy
from support.calls import differentiable_entries, every_entry, first_call


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@every_entry
def test_outputs_and_gradients(device, entry, dtype):
    for sample in entry.samples(Maker(device, dtype)):
        accuracy.check_sample(entry, sample)


@differentiable_entries
def test_any_subset_of_inputs_may_be_frozen(device, entry):
    function, reference, tensors = first_call(entry, device)
    places = [place for place, tensor in enumerate(tensors) if is_variable(tensor)]
    # With many inputs, all subsets would be too many: each alone, and each left out.
    sizes = range(len(places)) if len(places) <= 4 else (0, 1, len(places) - 1)
    for needs in (subset for size in sizes for subset in combinations(places, size)):
        accuracy.check(
            function, reference, tensors, needs=needs, label=f"needs {needs}", precision=entry.precision
        )
        ours, eager = (
            accuracy.tensors_of(f(*accuracy.leaves(tensors, needs))) for f in (function, reference)
        )
        assert [output.requires_grad for output in ours] == [output.requires_grad for output in eager]
