"""`_compat`'s hooks, versions and engine: the private names are found, and the public ways are safe."""

import importlib.util
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from polykernel import _compat


@pytest.fixture(params=["private", "public"])
def load(request, monkeypatch):
    """Gives a fresh copy of one of the modules, and says whether that has the private names."""

    def load(topic):
        spec = importlib.util.find_spec(f"polykernel._compat.{topic}")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert set(_compat.FOUND.values()) == {request.param == "private"}
        return module, request.param == "private"

    monkeypatch.setattr(_compat, "PUBLIC_ONLY", request.param == "public")
    monkeypatch.setattr(_compat, "FOUND", {})
    return load


def test_hooks_below_a_module(load):
    (hooks, is_exact), model = load("modules"), nn.Sequential(nn.Sequential(nn.ReLU()))
    model.register_forward_hook(id)
    assert bool(list(hooks.hooks_below(model))) != is_exact
    model[0][0].register_full_backward_hook(print)
    found = list(hooks.hooks_below(model))
    assert found == [print] if is_exact else found


def test_gradient_hooks(load):
    (hooks, is_exact), weight = load("unused_outputs"), nn.Parameter(torch.ones(1))
    assert hooks.has_gradient_hooks([weight, None]) != is_exact
    for register in (weight.register_hook, weight.register_post_accumulate_grad_hook):
        with register(print):
            assert hooks.has_gradient_hooks([None, weight])


def test_function_modes(load):
    hooks, is_exact = load("modes")
    with torch.device("cpu"):
        assert hooks.has_function_modes() != is_exact
    with BaseTorchFunctionMode():
        assert hooks.has_function_modes()


def test_versions(load):
    (versions, is_exact), x = load("versions"), torch.ones(2)
    before = versions.version_of(x)
    assert (versions.unchanged(weakref.ref(x), before) is x) == is_exact
    x += 1
    assert versions.version_of(x) != before and versions.unchanged(weakref.ref(x), before) is None


@pytest.mark.parametrize("kind", ["whole", "part", "leaf"])
def test_a_copy_outlasts_a_write(load, native_device, kind):
    versions, is_exact = load("versions")
    x = torch.ones(4, device=native_device, requires_grad=True) * 1
    x = {"whole": x, "part": x[:2], "leaf": x.detach()}[kind]
    address, copy = x.data_ptr(), versions.copy_on_write(x)
    x += 1
    assert copy.tolist() == [1] * len(x) and not copy.requires_grad
    is_lazy = is_exact and kind == "whole" and native_device.type in ("cpu", "cuda")
    assert (copy if is_lazy else x).data_ptr() == address


def test_wanted_gradients(load):
    (engine, is_exact), seen = load("engine"), []

    class Add(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, y: x + y)

        @staticmethod
        def backward(ctx, grad):
            seen.append(list(engine.wanted_gradients(ctx)))
            return grad, grad

    x, y = (torch.ones(1, requires_grad=True) for _ in range(2))
    Add.apply(x * 1, y * 1).backward()
    torch.autograd.grad(Add.apply(x * 1, y * 1), x)
    assert seen == [[True, True], [True, not is_exact]]


def test_a_view_that_follows_writes(load):
    versions, is_exact = load("versions")

    class Fork(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x, x + 1))
        backward = staticmethod(lambda ctx, first, second: first + second)

    leaf = torch.ones(1, requires_grad=True)
    view = versions.following_writes(Fork.apply(x := leaf * 1)[0])
    x.mul_(3)
    with nullcontext() if is_exact else pytest.raises(RuntimeError, match="modified inplace"):
        assert torch.autograd.grad(view.sum(), leaf)[0] == 3
