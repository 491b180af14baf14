"""Routed experts under FSDP2. Each rank has its own batch."""

import pytest
import torch
from layers.models import mixture, twins
from setups.training import assert_near, batch, step
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import polykernel


@pytest.mark.parametrize(
    ("family", "own_unit", "dtype", "tolerance"),
    [
        ("qwen3_moe", False, None, 1e-3),
        ("gpt_oss", True, None, 1e-3),
        ("mixtral", False, torch.bfloat16, 0.05),
    ],
)
def test_fsdp_with_experts(mesh, seen, family, own_unit, dtype, tolerance):
    torch.manual_seed(0)
    # In half precision all four are chosen, as rounding could change a router's choice.
    options = {"num_experts_per_tok": 4 if dtype else 2, "output_router_logits": True}
    models = twins(mixture(family, layers=1, **options).train(), mesh.device_type)
    for model in models:
        [block] = model.model.layers
        for unit in ([block.mlp.experts] if own_unit else []) + [block, model]:
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    if own_unit:  # Now its weights are DTensors, and its class is FSDP's.
        polykernel.kernelize(models[0])
    inputs = batch(mesh.device_type, mesh.get_local_rank())
    assert_near(*(step(model, inputs) for model in models), tolerance)
    assert (seen["moe"], seen["reference"]) == (1, 0)
    assert "experts" in {entry.kind for entry in polykernel.report(models[0]).replaced}
