"""torch's tools see in our operators what they see in eager code."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import polykernel
from polykernel.ops.catalogue import CATALOGUE
from support import accuracy
from support.calls import entries_that, first_call, variables


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return accuracy.tensors_of(self.function(*args))


@pytest.mark.parametrize("needs", [None, [0]], ids=str)
@entries_that(lambda entry: entry.name.startswith("linear_") or entry.name in ("grouped_matmul", "moe"))
def test_flops_of_each_pass(native_device, entry, needs):
    def flops(function):
        leaves = accuracy.leaves(args, needs)
        with FlopCounterMode(display=False) as forward:
            outputs = variables(function(*leaves))
        with FlopCounterMode(display=False) as backward:
            sum(output.sum() for output in outputs).backward()
        return forward.get_total_flops(), backward.get_total_flops()

    function, reference, args = first_call(entry, native_device)
    assert flops(function) == flops(reference) > (0, 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_run_decompositions_leaves_none_of_our_operators(native_device):
    # The GELUs differ from the SiLUs in their reference alone.
    calls = [first_call(entry, native_device) for name, entry in CATALOGUE.items() if "gelu" not in name]
    module = Call(
        lambda *args: [
            result
            for call, each in zip(calls, args, strict=True)
            for result in accuracy.tensors_of(call.function(*each))
        ]
    )
    args = tuple(accuracy.leaves(call.args) for call in calls)
    exported = torch.export.export(module, args)
    # Those that write to a state are traced as their references.
    in_place = [name for name in CATALOGUE if name.endswith("_step")] + ["decode_attention", "sample_tokens"]
    assert exported.graph_module.code.count("ops.polykernel.") >= len(calls) - len(in_place)
    decomposed = exported.run_decompositions()
    assert "polykernel" not in decomposed.graph_module.code
    actual, expected = decomposed.module()(*args), module(*args)
    assert [result.stride() for result in actual] == [result.stride() for result in expected]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_loss_of_dynamic_length_stays_when_nothing_is_to_be_decomposed(native_device):
    function, _, args = first_call(CATALOGUE["linear_cross_entropy"], native_device)
    length = {1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Call(function), tuple(args), dynamic_shapes=[(length, None, length)])
    kept = exported.run_decompositions({})
    assert "polykernel.linear_token_losses" in kept.graph_module.code
    torch.testing.assert_close(kept.module()(*args), [function(*args)])


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(16))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Norm(), Norm()
        self.gate, self.up, self.down = (torch.nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        h = self.first(x)
        x = x + self.down(torch.nn.functional.silu(self.gate(h)) * self.up(h))
        return x + self.second(x)


@pytest.fixture
def kernelized(native_device):
    """A model, an input, and the output before `kernelize`."""
    model, x = Block().to(native_device).eval(), torch.randn(2, 3, 16, device=native_device)
    expected = model(x)
    return polykernel.kernelize(model), x, expected


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_trace_passes_its_own_check(kernelized):
    model, x, expected = kernelized
    torch.testing.assert_close(torch.jit.trace(model, torch.randn_like(x))(x), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_onnx_export(kernelized):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    model, x, expected = kernelized
    exported = torch.export.export(model, (x,))
    assert "polykernel.rms_norm" in exported.graph_module.code
    program = torch.onnx.export(exported, input_names=["x"], verbose=False)
    (actual,) = ReferenceEvaluator(program.model_proto).run(None, {"x": x.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), expected.cpu(), rtol=1e-4, atol=1e-4)
