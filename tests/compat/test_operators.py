"""The private names behind the operators, and the public ways round them."""

import os
import subprocess
import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import pytest
import torch
from layers.models import assert_agree, causal_lm, twins
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import polykernel
from polykernel import _compat
from polykernel.ops.attention import cpu, flash, operators, sdpa
from polykernel.ops.catalogue import CATALOGUE
from support import accuracy
from support.calls import first_sample
from support.flash import flash_on_the_cpu
from support.private_names import private_names

TESTS = Path(__file__).parents[1]


@pytest.fixture(params=["private", "public"])
def load(request, monkeypatch):
    """Runs a module of `_compat` afresh, and checks that it takes the way that was asked for."""
    monkeypatch.setattr(_compat, "PUBLIC_ONLY", request.param == "public")
    monkeypatch.setattr(_compat, "FOUND", {})

    def run(topic):
        spec = find_spec(f"polykernel._compat.{topic}")
        spec.loader.exec_module(module := module_from_spec(spec))
        assert set(_compat.FOUND.values()) <= {request.param == "private"}
        return module

    return run


def inside(transform, ask):
    answers = []
    transform(lambda x: answers.append(ask(x)) or x.sum())(torch.ones(2))
    return answers[0]


def test_no_private_name_is_used_elsewhere(tmp_path):
    assert private_names() == []
    (tmp_path / "a.py").write_text("import torch._C\nx._base\ngetattr(x, '_hooks')\nx._polykernel")
    assert [line.split()[-1] for line in private_names(tmp_path)] == ["_C", "_base", "_hooks"]


def test_transforms_and_traces(load):
    modes = load("modes")
    assert not (modes.in_func_transform() or modes.in_forward_ad() or modes.in_jit_trace())
    assert inside(torch.vmap, lambda _: modes.in_func_transform() and modes.intercepted())
    assert inside(torch.func.grad, lambda _: modes.in_func_transform())
    assert inside(
        lambda f: lambda x: torch.jit.trace(f, x, check_trace=False), lambda _: modes.in_jit_trace()
    )
    with forward_ad.dual_level():
        assert modes.in_forward_ad() and modes.intercepted()


def test_what_cannot_be_asked_is_assumed(load):
    modes = load("modes")
    questions = modes.dispatch_modes, modes.function_modes, modes.may_autocast
    contexts = FlopCounterMode(display=False), BaseTorchFunctionMode(), torch.autocast("cpu")
    for ask, context in zip(questions, contexts, strict=True):
        assert bool(ask()) == _compat.PUBLIC_ONLY
        with context:
            assert ask()


def test_the_compiler_and_export(load):
    modes, calls = load("modes"), []
    torch.compiler.reset()

    @modes.assume_constant_result
    def factor():
        print(calls.append(1), end="")  # Dynamo could not trace this.
        return 3

    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * (factor() + modes.is_exporting())

    x = torch.ones(())
    assert (Scaled()(x), torch.export.export(Scaled(), (x,)).module()(x)) == (3, 4)
    compiled = torch.compile(lambda x: x * factor(), fullgraph=True, backend="eager")
    assert (compiled(x), compiled(x), len(calls)) == (3, 3, 3)


def test_saved_tensors_hooks_and_apply(load):
    autograd = load("autograd")
    assert autograd.saved_tensors_hooks(False) is None
    with torch.autograd.graph.save_on_cpu():
        assert len(autograd.saved_tensors_hooks(False)) == 2

    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(autograd.fast_apply(Doubled)(x), x) == (2,)


def test_kinds_of_tensor(load):
    tensors, x, seen = load("tensors"), torch.ones(2, requires_grad=True), []
    assert tensors.is_zero_tensor(torch._efficientzerotensor(2))
    assert not any(map(tensors.is_zero_tensor, (x, x[:0], x.to("meta"))))
    (y := x * 2).register_hook(lambda grad: seen.append(tensors.is_batched_gradient(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]
    with torch._subclasses.FakeTensorMode():
        assert isinstance(torch.ones(2), tensors.TRACING_TENSORS) != _compat.PUBLIC_ONLY


def test_memory_and_values(load):
    tensors, steps = load("tensors"), [torch.zeros(()), torch.ones(())]
    made = tensors.allocator(torch.device("cpu"))((2, 3), (1, 2), torch.int8)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.int8)
    tensors.add_to_each(steps, [torch.ones(())] * 2)
    assert tensors.read_values(torch.stack(steps)) == [1, 2]
    assert inside(torch.vmap, tensors.read_values) is None
    assert inside(torch.func.grad, tensors.read_values) == (None if _compat.PUBLIC_ONLY else [1, 1])
    assert sys.platform != "linux" or Path(tensors.NATIVE_LIBRARY).is_file()


def test_flops_and_decompositions(load):
    tracing, name = load("tracing"), f"compat_{_compat.PUBLIC_ONLY}"
    operator = torch.library.custom_op(
        f"{name}::f", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    packet = getattr(torch.ops, name).f
    teach = tracing.flop_counter_teacher(packet, lambda x: 7 * len(x))
    with FlopCounterMode(display=False) as counter:
        teach()
        operator(torch.ones(3))
    assert counter.get_total_flops() == 21
    assert tracing.is_being_decomposed(packet.default) == _compat.PUBLIC_ONLY


def test_unused_outputs_and_tritons_launcher(load):
    assert load("unused_outputs").AVAILABLE != _compat.PUBLIC_ONLY
    triton = pytest.importorskip("triton")
    launcher = load("compiled_kernels")
    is_known = triton.__version__.startswith(launcher.KNOWN_VERSIONS)
    assert launcher.is_known_version() == (is_known and not _compat.PUBLIC_ONLY)


def test_attention_on_the_cpu(load, monkeypatch):
    aten, entry = load("attention"), CATALOGUE["varlen_attention"]
    monkeypatch.setattr(operators, "aten", aten)
    sample = first_sample(entry, torch.device("cpu"))
    assert operators.kernels_for(*sample.args[1:]) is (sdpa if _compat.PUBLIC_ONLY else cpu)
    accuracy.check_sample(entry, sample)


def test_flash_attention(load, monkeypatch):
    """Through torch's schemas, to a stand-in. Where it does not serve, SDPA does."""
    monkeypatch.setattr(flash, "aten", load("attention"))
    entry, device = CATALOGUE["varlen_attention"], torch.device("cpu")
    with flash_on_the_cpu(monkeypatch):
        assert flash.serves(device, torch.bfloat16, 16) != _compat.PUBLIC_ONLY
        if not _compat.PUBLIC_ONLY:
            accuracy.check_sample(entry, first_sample(entry, device, torch.bfloat16))


def test_a_model_agrees_with_eager(native_device):
    pytest.importorskip("transformers")
    model, untouched = twins(causal_lm("qwen3").train(), native_device)
    assert_agree(model, untouched)
    assert any(entry.calls for entry in polykernel.report(model).replaced)


@pytest.mark.slow
def test_results_are_right_with_no_private_name():
    tests = ["ops/test_promises.py", "ops/test_unused_outputs.py", "ops/test_optim.py", __file__]
    wanted = (
        "a_model_agrees or test_hooks_on_parameters and rope or half_precision"
        " or test_promises and (add_rms_norm or moe or linear_cross_entropy)"
        " or test_promises and varlen_attention"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", *tests, "-k", f"not interpreter and ({wanted})"],
        cwd=TESTS,
        env={**os.environ, "POLYKERNEL_PUBLIC_API_ONLY": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout
