"""LoRA under DDP and FSDP2."""

import copy

import pytest
import torch
from layers.adapters import adapted, checkpointed
from layers.batches import counts
from layers.models import causal_lm
from setups.training import assert_near, batch, gradients
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import polykernel
from polykernel.layers.linear import tiles
from polykernel.measure.compare.lora import quantized

SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
OPTIONS = {
    "plain": {},
    "ranks, biases and rsLoRA": {"rank_pattern": {"k_proj": 2}, "lora_bias": True, "use_rslora": True},
    "the head": {"target_modules": [*SEVEN, "lm_head"]},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "trainable tokens": {"trainable_token_indices": {"lm_head": [3, 5, 8]}},
    "dropout": {"lora_dropout": 0.3},
    "DoRA": {"use_dora": True},
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 48 * 5)
    monkeypatch.setattr(tiles, "_FEWEST_ROWS", 1)


def pair(mesh, option, checkpoints, prepare=lambda model: model):
    torch.manual_seed(0)
    eager = adapted(prepare(causal_lm("llama").to(mesh.device_type)), **OPTIONS[option])
    models = copy.deepcopy(eager), eager
    for dropout in (each for each in eager.modules() if isinstance(each, torch.nn.Dropout)):
        dropout.forward = lambda x: x * torch.empty_like(x, dtype=torch.bool).bernoulli_(0.7) / 0.7
    return [checkpointed(model) if checkpoints else model for model in models]


def trained(model, mesh, rate=0.1):
    """The gradients of a second step."""
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], rate)
    torch.manual_seed(mesh.get_local_rank())
    for step in range(2):
        optimizer.step()
        optimizer.zero_grad()
        model(**batch(mesh.device_type, 2 * step + mesh.get_local_rank()), use_cache=False).loss.backward()
    return gradients(model)


def sharded(model, mesh, **options):
    for unit in (*model.model.model.layers, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


@pytest.mark.parametrize("option", OPTIONS)
def test_ddp(mesh, option):
    ours, eager = pair(mesh, option, checkpoints=True)
    models = polykernel.kernelize(ours, offload=True), eager
    assert_near(*(trained(DistributedDataParallel(model), mesh) for model in models))
    assert bool(counts(ours, "linear")[0]) == (option != "DoRA")


def test_ddp_with_qlora(mesh):
    pytest.importorskip("bitsandbytes")
    ours, eager = pair(mesh, "plain", checkpoints=True, prepare=quantized)
    assert_near(
        *(trained(DistributedDataParallel(each), mesh) for each in (polykernel.kernelize(ours), eager))
    )
    assert counts(ours, "linear")[0]


@pytest.mark.parametrize("is_first", [False, True], ids=["kernelize last", "kernelize first"])
@pytest.mark.parametrize("option", OPTIONS)
def test_fsdp(mesh, option, is_first):
    ours, eager = pair(mesh, option, checkpoints=is_first)
    if is_first:
        sharded(polykernel.kernelize(ours, offload=True), mesh)
    else:
        polykernel.kernelize(sharded(ours, mesh))
    assert_near(trained(ours, mesh), trained(sharded(eager, mesh), mesh))
    assert bool(counts(ours, "linear")[0]) == (option != "DoRA")


def test_fsdp_in_mixed_precision(mesh):
    policy = MixedPrecisionPolicy(torch.bfloat16)
    ours, eager = (sharded(model, mesh, mp_policy=policy) for model in pair(mesh, "plain", True))
    models = sharded(pair(mesh, "plain", True)[1], mesh), polykernel.kernelize(ours), eager
    # A larger step would multiply the first one's rounding errors, by a factor that is mostly luck.
    exact, *steps = (trained(each, mesh, rate=0.01) for each in models)
    errors = [sum((step[name] - each).norm() / each.norm() for name, each in exact.items()) for step in steps]
    assert errors[0] < 2 * errors[1] < 0.2 * len(exact)
    assert counts(ours, "linear")[0]
