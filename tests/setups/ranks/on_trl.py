"""`kernelize(trainer)` with DDP."""

import pytest
import torch
from layers.batches import entry
from setups.of_trl import run, saved, trainer_of
from setups.training import assert_near

import polykernel


@pytest.mark.parametrize(
    ("name", "lora"), [("SFT", True), ("DPO", False), ("GKD", False), ("Distillation", True)]
)
def test_a_run_agrees(mesh, native_device, shared_folder, fresh_accelerator, name, lora):
    if mesh.get_local_rank() == 0:
        saved(shared_folder), saved(shared_folder, 1)
    torch.distributed.barrier()
    ours, theirs = (trainer_of(name, shared_folder, native_device, lora=lora) for _ in range(2))
    (changed, logged), (expected_changes, expected) = run(polykernel.kernelize(ours)), run(theirs)
    assert_near(changed, expected_changes, 2e-3)
    torch.testing.assert_close(logged, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
    assert entry(ours, "loss").calls and entry(ours, "padding").calls and ours.args.world_size == mesh.size()
