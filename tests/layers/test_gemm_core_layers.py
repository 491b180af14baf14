"""Kernelized models whose MLPs and input gradients run on the GEMM core."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from layers.models import batch, causal_lm, gradients, twins
from torch.autograd import forward_ad

from polykernel.ops import gemm

HALF = torch.bfloat16


@pytest.fixture
def served(any_gemm, monkeypatch):
    """Counts the calls that the core has served."""
    counts = Counter()

    def counted(function, *args, **kwargs):
        counts[function.__name__] += (result := function(*args, **kwargs)) is not None
        return result

    for function in (gemm.gated, gemm.summed):
        monkeypatch.setattr(gemm, function.__name__, partial(counted, function))
    return counts


def mlps(device):
    return [each.model.layers[0].mlp for each in twins(causal_lm("llama", 1).to(HALF), device)]


def assert_near(ours, theirs):
    assert (ours - theirs).float().norm() <= 0.02 * theirs.float().norm()


@pytest.mark.parametrize(("family", "weights"), [("llama", HALF), ("qwen2", torch.float32), ("gemma", HALF)])
def test_a_step_errs_no_more_than_eagers(device, served, family, weights):
    models = twins(causal_lm(family, 1).to(weights), device)
    exact = copy.deepcopy(models[1]).float()
    expected = gradients(exact, exact(**batch(device)).loss)
    with torch.autocast(device.type, HALF, enabled=weights is not HALF):
        losses = [model(**batch(device)).loss for model in models]
    ours, eagers = map(gradients, models, losses)
    assert served == {"gated": 1, "summed": 2}
    for name in expected.keys() - {"loss"}:
        assert (ours[name] - expected[name]).norm() <= 2 * (eagers[name] - expected[name]).norm(), name


def test_inference_gives_trainings_bits(device, served):
    (mlp, _), x = mlps(device), torch.randn(2, 5, 32).to(device, HALF)
    with torch.inference_mode():
        inferred = mlp(x)
    assert mlp(x).equal(inferred) and served == {"gated": 2}


def test_second_derivatives(device, served):
    x, found = torch.randn(5, 32).to(device, HALF).requires_grad_(), []
    for mlp in mlps(device):
        (d_x,) = torch.autograd.grad(mlp(x).sum(), x, create_graph=True)
        found += torch.autograd.grad(d_x.square().sum(), mlp.gate_proj.weight)
    assert_near(*found)
    assert served["gated"] == 1


def test_forward_mode_without_gradients_keeps_its_tangent(device, served):
    x, tangent = torch.randn(2, 5, 32).to(device, HALF)
    modules = mlps(device)
    with torch.no_grad(), forward_ad.dual_level():
        assert_near(
            *(forward_ad.unpack_dual(mlp(forward_ad.make_dual(x, tangent))).tangent for mlp in modules)
        )
