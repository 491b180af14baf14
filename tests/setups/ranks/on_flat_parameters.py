"""FSDP1, whose modules see views of one flat parameter, and only during their unit's forward."""

from functools import partial

import pytest
import torch
from setups.training import assert_near, batch, pair
from setups.watch import FUSED
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

import polykernel

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:FSDP is switching")


def wrapped(model, mesh, **options):
    policy = partial(transformer_auto_wrap_policy, transformer_layer_cls={type(model.model.layers[0])})
    device = torch.device(mesh.device_type, None if mesh.device_type == "cpu" else 0)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **options)


def two_steps(model, mesh):
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1), {}
    for seed in range(2):
        optimizer.zero_grad()
        (output := model(**batch(mesh.device_type, 10 * seed + mesh.get_local_rank()))).loss.backward()
        results |= {
            f"{name} {seed}": x.grad.clone() for name, x in model.named_parameters() if x.grad is not None
        }
        results[f"loss {seed}"] = output.loss.detach()
        optimizer.step()
    return results, output


@pytest.mark.parametrize("is_mixed", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("order", ["before", "after"])
def test_fsdp1(mesh, seen, order, use_orig_params, is_mixed):
    options = {"use_orig_params": use_orig_params}
    options |= {"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16)} if is_mixed else {}
    first, second = (pair(mesh.device_type, tie_word_embeddings=True)[order == "after"] for _ in range(2))
    ours, eager = wrapped(first, mesh, **options), wrapped(polykernel.restore(second), mesh, **options)
    if order == "after":
        polykernel.kernelize(ours)
    seen.clear()
    (actual, output), (expected, eagers) = two_steps(ours, mesh), two_steps(eager, mesh)
    assert_near(actual, expected, 0.1 if is_mixed else 1e-3)
    seen.assert_kernels_ran()
    norms = [
        each
        for each in (*polykernel.report(ours).replaced, *polykernel.report(ours).skipped)
        if each.kind == "rms_norm"
    ]
    assert all(each.backend and each.calls and not each.fallbacks for each in norms), polykernel.report(ours)
    assert seen[FUSED] == 2, polykernel.report(ours)
    assert_near(
        {"logits": output.logits.detach()}, {"logits": eagers.logits.detach()}, 0.1 if is_mixed else 1e-3
    )
