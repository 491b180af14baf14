"""Padded batches under DDP and FSDP2, where one rank has pads to drop and the other has none."""

import pytest
from layers.batches import counts, padded, reasons
from setups.training import assert_near, gradients, pair
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import polykernel

UNEVEN = [("right", ("1111", "1111")), (("1111", "1111"), "left"), ("holes", ("000", "000"))]


def batches(mesh):
    return [
        padded(masks[mesh.get_local_rank()], mesh.device_type) | {"num_items_in_batch": 9} for masks in UNEVEN
    ]


def accumulated(model, mesh, extra=lambda output: 0):
    for inputs in batches(mesh):
        output = model(**inputs)
        (output.loss + extra(output)).backward()
    return gradients(model)


def sharded(model, mesh):
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    return model


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}], ids=str)
def test_ddp(mesh, options):
    models = pair(mesh.device_type)
    assert_near(*(accumulated(DistributedDataParallel(model, **options), mesh) for model in models))
    assert counts(models[0], "padding") == (2, 0)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_ddp_with_a_loss_made_of_the_logits(mesh, reentrant):
    def both_losses(model):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        wrapped = DistributedDataParallel(model, find_unused_parameters=not reentrant)
        return accumulated(wrapped, mesh, lambda output: output.logits.sin().mean())

    assert_near(*map(both_losses, pair(mesh.device_type)))


def test_fsdp_keeps_the_pads_so_that_one_rank_may_read_the_logits(mesh):
    def read_on_one_rank(model):
        found, output = accumulated(sharded(model, mesh), mesh), model(**batches(mesh)[0])
        return found | ({"logits": output.logits} if mesh.get_local_rank() == 0 else {})

    assert_near(*map(read_on_one_rank, models := pair(mesh.device_type)))
    assert "unpad=True" in reasons(models[0], "padding")


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("is_first", [False, True], ids=["kernelize last", "kernelize first"])
def test_fsdp_with_unpad(mesh, checkpoints, is_first):
    model, _ = models = pair(mesh.device_type)
    polykernel.kernelize(model, unpad=True) if is_first else polykernel.restore(model)
    for each in models:
        if checkpoints:
            each.gradient_checkpointing_enable()
        sharded(each, mesh)
    if not is_first:
        polykernel.kernelize(model, unpad=True)
    assert_near(*(accumulated(each, mesh) for each in models))
    assert counts(model, "padding") == (2, 0)
