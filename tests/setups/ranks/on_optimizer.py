"""AdamW's norm and rounding across ranks."""

from functools import partial

import pytest
import torch
from layers.batches import entry
from setups.trainers import ADAMW, STEPS, plain_trainer, trained, transformers
from setups.training import assert_near, batch, pair
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import polykernel
from polykernel.optim import AdamW


def from_each_rank(x, mesh):
    parts = [torch.empty_like(x) for _ in range(mesh.size())]
    torch.distributed.all_gather(parts, x)
    return parts


def test_clipping_under_fsdp2_and_across_a_checkpoint(mesh):
    def results(model, classes):
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
        norms, saved = [], None
        for seed, cls in enumerate(classes):
            options = {"max_grad_norm": 0.1} if cls is AdamW else {}
            optimizer = cls(model.parameters(), lr=0.01, eps=1e-2, fused=True, **options)
            if saved:
                set_optimizer_state_dict(model, optimizer, saved)
            model(**batch(mesh.device_type, 10 * seed + mesh.get_local_rank())).loss.backward()
            norm = None if options else torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor()
            optimizer.step()
            optimizer.zero_grad()
            norms.append(optimizer.grad_norm if options else norm)
            saved = get_optimizer_state_dict(model, optimizer)
        assert min(norms) > 0.2
        return norms, [parameter.full_tensor() for parameter in model.parameters()]

    runs = [AdamW, torch.optim.AdamW, AdamW], [torch.optim.AdamW] * 3
    torch.testing.assert_close(*map(results, pair(mesh.device_type), runs), rtol=1e-4, atol=1e-5)


def test_each_element_counts_once_whatever_its_placement(mesh):
    device = mesh.device_type
    grid = init_device_mesh(device, (mesh.size(), 1))
    places = [(mesh, [Shard(0)]), (mesh, [Shard(1)]), (mesh, [Replicate()])]
    places += [(grid, [Replicate(), Shard(0)]), (grid, [Shard(0), Shard(1)])]
    wholes = [
        torch.randn(rows, 5, device=device) for rows in (1, 7) for _ in places
    ]  # Some shards are empty.
    params = [distribute_tensor(x.clone(), *place) for x, place in zip(wholes, places * 2, strict=True)]
    for param, whole in zip(params, wholes, strict=True):
        whole.grad = torch.randn_like(whole)
        param.grad = distribute_tensor(whole.grad.clone(), param.device_mesh, param.placements)
    params[2].grad = DTensor.from_local(wholes[2].grad / mesh.size(), mesh, [Partial()])
    plain = [torch.ones(3, device=device) for _ in range(2)]
    for each in plain:
        each.grad = torch.ones_like(each)
    (ours := AdamW([plain[0], *params], lr=0.1, eps=0.1, max_grad_norm=1.0)).step()
    norm = torch.nn.utils.clip_grad_norm_([plain[1], *wholes], 1.0)
    torch.optim.AdamW([plain[1], *wholes], lr=0.1, eps=0.1).step()
    found = [ours.grad_norm, plain[0], *(param.full_tensor() for param in params)]
    torch.testing.assert_close(found, [norm, plain[1], *wholes])
    assert all(each.equal(ours.grad_norm) for each in from_each_rank(ours.grad_norm, mesh))


def test_replicas_round_alike_and_shards_do_not(mesh):
    torch.manual_seed(mesh.get_local_rank())
    ones = torch.ones(4096, device=mesh.device_type, dtype=torch.bfloat16)
    shard = DTensor.from_local(ones.clone(), mesh, [Shard(0)])
    params = [shard, DTensor.from_local(ones.clone(), mesh, [Replicate()]), ones]
    for param in params:
        param.grad = torch.ones_like(param)
    AdamW(params, lr=1e-3, stochastic_rounding=True).step()
    for x, count in ((shard.to_local(), mesh.size()), (params[1].to_local(), 1), (ones, 1)):
        assert len(x.unique()) == 2
        assert len(torch.stack(from_each_rank(x, mesh)).float().unique(dim=0)) == count


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:FSDP is switching")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1s_norm_is_refused(mesh, use_orig_params):
    device = torch.device(mesh.device_type, None if mesh.device_type == "cpu" else 0)
    model = FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=device, use_orig_params=use_orig_params)
    with pytest.raises(ValueError, match="FSDP1"):
        AdamW(model.parameters(), max_grad_norm=1.0).step()


@pytest.mark.parametrize("setup", ["ddp", "fsdp2 by transformers", "fsdp2 by accelerate"])
def test_a_trainer_clips_in_the_step(mesh, native_device, shared_folder, fresh_accelerator, setup):
    models, options = pair(native_device), ADAMW
    if setup == "fsdp2 by transformers":
        if mesh.get_local_rank() == 0:
            models[1].save_pretrained(shared_folder)
        torch.distributed.barrier()
        config = partial(transformers.distributed.DistributedConfig, fsdp_size=mesh.size())
        load = transformers.AutoModelForCausalLM.from_pretrained
        models = [load(shared_folder, distributed_config=config(), use_kernels=False) for _ in models]
    elif setup == "fsdp2 by accelerate":
        if native_device.type == "cpu":
            pytest.skip("Accelerate shards only on accelerators")
        options = ADAMW | {"fsdp": True, "fsdp_config": {"version": 2}}
    ours, eager = (plain_trainer(model, shared_folder, native_device, **options) for model in models)
    found = [trained(each, ["loss", "grad_norm"]) for each in (polykernel.kernelize(ours), eager)]
    assert_near(*found)
    assert entry(ours, "optimizer").calls == STEPS and ours.args.world_size == mesh.size()
    assert mesh.size() == 1 or isinstance(ours.model.lm_head.weight, DTensor) == (setup != "ddp")


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_a_callback_on_one_rank_makes_all_clip_alike(
    mesh, native_device, shared_folder, fresh_accelerator, sharded
):
    class Reader(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            pass

    model = pair(native_device)[1].bfloat16()
    if sharded:
        if mesh.get_local_rank() == 0:
            model.save_pretrained(shared_folder)
        torch.distributed.barrier()
        config = transformers.distributed.DistributedConfig(fsdp_size=mesh.size())
        model = type(model).from_pretrained(shared_folder, distributed_config=config, use_kernels=False)
    trainer = polykernel.kernelize(plain_trainer(model, shared_folder, native_device, **ADAMW))
    if trainer.is_world_process_zero():
        trainer.add_callback(Reader)
    for found in trained(trainer, ["grad_norm"]).values():
        assert all(each.equal(found.to(each)) for each in from_each_rank(found.to(native_device), mesh))
    assert sum(entry(trainer, "optimizer").fallbacks.values()) == STEPS
