"""Packed batches in recurrent models, where one rank has three documents and the other has one."""

import pytest
import torch
from layers.test_hybrids import tokens
from layers.test_packed_recurrences import twins
from setups.ranks.on_deepspeed import engine_of
from setups.training import assert_near, gradients
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import polykernel

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def lengths(mesh):
    return [21] if mesh.get_local_rank() else [8, 1, 12]


def packed(model, mesh):
    positions = torch.cat([*map(torch.arange, lengths(mesh))])[None].to(mesh.device_type)
    return model(input_ids=tokens(mesh.device_type, 1), position_ids=positions, use_cache=False).logits


def one_by_one(model, mesh):
    documents = tokens(mesh.device_type, 1).split(lengths(mesh), 1)
    return torch.cat([model(input_ids=each, use_cache=False).logits for each in documents], 1)


def trained(model, logits):
    logits.sin().mean().backward()
    return gradients(model) | {"logits": logits.detach()}


def has_stayed(model):
    return "as in the untouched model" in str(polykernel.report(model))


@pytest.mark.parametrize(("name", "reentrant"), [("mamba", True), ("zaya", None), ("jamba", False)])
def test_fsdp_by_layer_after_kernelize(mesh, name, reentrant):
    model, eager = (each.train() for each in twins(name, mesh.device_type))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for unit in (*model.base_model.layers, model):
        fully_shard(unit, mesh=mesh)
    logits = one_by_one(eager, mesh)
    logits.sin().mean().backward()
    for each in eager.parameters():
        if each.grad is not None:
            torch.distributed.all_reduce(each.grad.div_(mesh.size()))
    expected = gradients(eager) | {"logits": logits.detach()}
    torch.testing.assert_close(trained(model, packed(model, mesh)), expected, rtol=2e-3, atol=2e-4)


@pytest.mark.filterwarnings("ignore:FSDP", "ignore:.*returned a view")
@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_units_inside_a_mixer(mesh, version):
    def run(model):
        mixers = [layer.mixer for layer in model.train().base_model.layers]
        if version == 1:
            device = torch.device(mesh.device_type, None if mesh.device_type == "cpu" else 0)
            for each in mixers:
                each.x_proj = FullyShardedDataParallel(each.x_proj, device_id=device)
        else:
            for unit in (*(each.x_proj for each in mixers), model):
                fully_shard(unit, mesh=mesh)
        return trained(model, packed(model, mesh))

    assert_near(*map(run, models := twins("mamba", mesh.device_type)), 1e-3)
    assert has_stayed(models[0]) == (mesh.get_local_rank() == 0)


@pytest.mark.parametrize(("name", "stays"), [("minimax", True), ("qwen3_5_text", False)])
def test_zero_3(mesh, name, stays, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", torch.nn.functional.linear)  # ZeRO-3 patches it.
    model, eager = (each.train() for each in twins(name, mesh.device_type))
    expected, engine = (packed if stays else one_by_one)(eager, mesh), engine_of(model, 3)
    engine.backward((logits := packed(engine, mesh)).sin().mean())
    engine.step()
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-4)
    assert has_stayed(model) == (stays and mesh.get_local_rank() == 0)
