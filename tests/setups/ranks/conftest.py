"""Every rank runs these tests, in the same order. `test_distributed.py` starts them."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed


@pytest.fixture
def mesh(native_device):
    from torch.distributed.device_mesh import init_device_mesh

    if not distributed.is_initialized():
        if native_device.type == "cuda":
            torch.cuda.set_device(native_device)
        distributed.init_process_group(
            "gloo" if native_device.type == "cpu" else "nccl", timeout=timedelta(minutes=5)
        )
    return init_device_mesh(native_device.type, (distributed.get_world_size(),))


@pytest.fixture
def shared_folder(request):
    """The same on every rank."""
    folder = Path(os.environ["SHARED_FOLDER"], request.node.originalname)
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def leave_together():
    yield
    if distributed.is_initialized():
        distributed.destroy_process_group()
