"""Triton's launch hooks, which profilers such as Proton set, on the short ways to a kernel."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from polykernel import ops
from polykernel.hardware import Tile
from polykernel.ops._plans import forget_plans
from polykernel.runtime import program
from polykernel.runtime.plan import Plan

triton = pytest.importorskip("triton")
HOOKS = "launch_enter_hook", "launch_exit_hook"


@pytest.fixture(params=["native", "python"])
def launcher(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(program, "native", None)
    elif program.native is None:
        pytest.skip("no native launcher")
    forget_plans()
    yield request.param
    forget_plans()


@pytest.fixture
def mocked(launcher, monkeypatch):
    """A program of one launch, and who launched it. Triton's CompiledKernel is real down to its launcher."""
    from polykernel._compat import compiled_kernels
    from polykernel.runtime import triton_launch

    launched = []

    def run(x, y, z, stream, function, packed, metadata, enter, leave, *args):
        for hook in filter(None, (enter, leave)):
            hook(metadata)
        launched.append("python")
        assert (x, y, z, stream, function, args[1:]) == (3, 1, 1, 13, 11, (7,))

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def launch_kernel():
        launched.append("native")
        return 0

    class Loaded(triton.compiler.CompiledKernel):
        def __init__(self):
            self.name, self.function, self._run = "scale", 11, run
            self.module = self.src = self.packed_metadata = None
            self.metadata = SimpleNamespace(num_warps=4, shared=0)

        def _init_handles(self):
            pass

    parameters = [SimpleNamespace(name=name, annotation="") for name in ("out", "WIDTH")]
    kernel = type("scale", (), {"warmup": lambda *_, **__: Loaded(), "params": parameters})
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda _: 13))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(compiled_kernels, "_load", lambda *_: 11)
    monkeypatch.setattr(triton_launch, "cuda_driver", lambda: SimpleNamespace(cuLaunchKernel=launch_kernel))
    plan = Plan(torch.device("cpu"), 0)
    out = plan.empty((2,), torch.float32)
    launch = triton_launch.Launch(kernel, (3, 1, 1), Tile(1, 2, 4), (), [out], (), {"WIDTH": 7}, {}, True)
    plan.steps.append(triton_launch._direct(launch, 0, nvidia=True))
    return program.build_program(plan, out), launched


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("way", ["added", "assigned"])
def test_a_hook_hears_of_launches_only_while_it_is_set(mocked, launcher, name, way, monkeypatch):
    (run, launched), heard = mocked, []

    def hook(metadata):
        heard.append(metadata.get()["name"])

    run()
    with monkeypatch.context() as patch:
        if way == "added":
            patch.setattr(getattr(triton.knobs.runtime, name), "calls", [])
            getattr(triton.knobs.runtime, name).add(hook)
        else:
            patch.setattr(triton.knobs.runtime, name, hook)
        run()
    run()
    assert (heard, launched) == (["scale"], [launcher, "python", launcher])


def test_hooks_fire_on_a_gpu_for_plans_made_before_they_were_set(gpu, launcher):
    x = torch.randn(4, 64, device=gpu, requires_grad=True)
    weight = torch.randn(128, 64, device=gpu, dtype=torch.bfloat16)

    def step():
        y = ops.silu(x)
        loss = ops.linear_cross_entropy(y.bfloat16(), weight, torch.arange(4, device=gpu))
        return loss, torch.autograd.grad(loss, x)

    expected, entered, left = step(), [], []
    hooks = {
        triton.knobs.runtime.launch_enter_hook: lambda metadata: entered.append(metadata.get()["name"]),
        triton.knobs.runtime.launch_exit_hook: lambda metadata: left.append(metadata.get()["name"]),
    }
    for chain, hook in hooks.items():
        chain.add(hook)
    try:
        actual = step()
    finally:
        for chain, hook in hooks.items():
            chain.remove(hook)
    step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert entered == left and len(entered) > 2
    assert (entered[0], entered[-1]) == ("activation_forward", "activation_backward")
    assert entered.count("activation_forward") == 1
