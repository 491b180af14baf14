"""Starts the tests in `ranks/` under torchrun, all in one launch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

RANKS = Path(__file__).with_name("ranks")
DEEPSPEED = Path(sys.prefix, "judges", "deepspeed")


@pytest.mark.slow
def test_two_gloo_ranks_or_one_of_nccl(native_device, tmp_path):
    pytest.importorskip("transformers")
    if not torch.distributed.is_available() or native_device.type not in ("cpu", "cuda"):
        pytest.skip("needs gloo or NCCL")
    count, target = (2, "cpp") if native_device.type == "cpu" else (1, "cuda")
    launch = (
        f"--nproc-per-node {count} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    tests = f"-m pytest -x -q --tb=short -p no:cacheprovider -o python_files=on_*.py -k {target}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if DEEPSPEED.exists():  # It compiles its CPU collectives with ninja.
        for name, folder in (("PYTHONPATH", DEEPSPEED), ("PATH", DEEPSPEED / "bin")):
            environment[name] = os.pathsep.join(filter(None, (str(folder), environment.get(name))))
    assert DEEPSPEED.exists() or not os.environ.get("POLYKERNEL_REQUIRE_JUDGES"), "run make judges"
    if target == "cpp":  # transformers would look for a GPU for each rank.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    run = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch.split(), *tests.split(), str(RANKS)],
        env=environment | {"OMP_NUM_THREADS": "1", "SHARED_FOLDER": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert run.stdout.count(" passed") == count
