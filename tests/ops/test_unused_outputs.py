"""Behind an output that does not reach the loss, hooks and gradients are as in eager code."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from polykernel import ops
from polykernel._compat import engine
from polykernel.ops.activation.gating import SPLIT
from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.ops.norm.residual import rms_norm_and_input
from polykernel.ops.projection import project_gated, project_shared
from support import accuracy
from support.calls import first_call


class Doubled(torch.autograd.Function):
    """Like most functions written in Python, it is given zeros for a gradient of None."""

    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def case(name, device):
    make = Maker(device, torch.float32)
    if name == "rms_norm_and_input":
        return (
            lambda x, w: rms_norm_and_input(x, w, (1e-6, 0.0, "llama")),
            lambda x, w: (functional.rms_norm(x, (8,), w, 1e-6), x * 1),
            [make(3, 8), make(8)],
        )
    if name == "shared":
        return (
            lambda x, a, b, c: project_shared(x * 1, [a, None, b, c]),
            lambda x, a, b, c: (functional.linear(x, a), functional.linear(x, b, c)),
            [make(3, 8), make(4, 8), make(4, 8), make(4)],
        )
    return first_call(CATALOGUE[name], device)


@pytest.mark.parametrize("between", [lambda x: x, torch.sin, Doubled.apply], ids=["leaf", "sin", "function"])
@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("name", ["rope", "rms_norm_rope", "add_rms_norm", "rms_norm_and_input", "shared"])
def test_hooks_on_parameters(native_device, name, used, between):
    def run(function):
        leaves, calls = accuracy.leaves(args), []
        outputs = function(*map(between, leaves))
        for place, leaf in enumerate(leaves):
            leaf.register_hook(lambda grad, place=place: calls.append((place, 0)) or grad.clamp(-1, 1))
            leaf.register_post_accumulate_grad_hook(lambda _, place=place: calls.append((place, 1)))
        torch.autograd.graph.register_multi_grad_hook(leaves, lambda _: calls.append((-1, 0)))
        hooks = [dict(leaf._backward_hooks) for leaf in leaves]
        outputs[used].square().sum().backward()
        assert hooks == [leaf._backward_hooks for leaf in leaves]
        return sorted(calls), [leaf.grad for leaf in leaves]

    function, reference, args = case(name, native_device)
    torch.testing.assert_close(run(function), run(reference), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("counted", [False, True])
def test_hooks_on_the_queries_and_on_what_they_are_a_view_of(native_device, counted):
    make, calls = Maker(native_device, torch.float32), []
    x, table = make(1, 3, 16).requires_grad_(), make(1, 3, 8)

    def heads(name):
        projected = x.sin()
        projected.register_hook(lambda grad: calls.append(name))
        return projected.view(1, 3, 2, 8).transpose(1, 2)

    q = heads("q")
    with FlopCounterMode(display=False) if counted else torch.enable_grad():
        _, k = ops.rope(q, heads("k"), table, table)
    q.register_hook(lambda grad: calls.append("late"))
    k.sum().backward()
    assert calls == ["k"]


def test_projections_make_only_the_gradients_that_are_asked_for(native_device):
    make = Maker(native_device, torch.float32)
    x, *weights = accuracy.leaves([make(3, 8), make(8, 8), make(8, 8), make(8, 8)])

    def fused():
        return project_gated(
            SPLIT["silu"], project_shared(x * 1, [weights[0], None, weights[1], None]), weights[2], None
        )

    def eager():
        return (functional.silu(x @ weights[0].T) * (x @ weights[1].T)) @ weights[2].T

    def run(forward, asked):
        loss = forward().sum()
        with FlopCounterMode(display=False) as counter:
            gradients = torch.autograd.grad(loss, asked)
        return gradients, counter.get_total_flops()

    for asked in ([x], [weights[1]], [x, *weights]):
        torch.testing.assert_close(run(fused, asked), run(eager, asked), rtol=1e-4, atol=1e-4)


def test_the_engine_is_asked_about_few_leaves_when_all_are_wanted(native_device, monkeypatch):
    make, asked, ask = Maker(native_device, torch.float32), [], engine._will_execute
    if ask is None:
        pytest.skip("this torch cannot be asked")
    x, *weights = accuracy.leaves([make(8, 8) / 3 for _ in range(41)])
    fused = eager = x * 1
    for first, second in zip(weights[::2], weights[1::2], strict=True):
        fused = torch.add(*project_shared(fused, [first, None, second, None])).sin()
        eager = (eager @ first.T + eager @ second.T).sin()
    monkeypatch.setattr(engine, "_will_execute", lambda node: asked.append(node) or ask(node))
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), weights) for y in (fused, eager)), rtol=1e-3, atol=1e-3
    )
    assert len(asked) <= 12


def test_shared_projections_mind_only_changes_to_what_they_read(native_device):
    make = Maker(native_device, torch.float32)
    x, first, second = accuracy.leaves([make(3, 8), make(4, 8), make(4, 8)])
    outputs = project_shared(x * 1, [first, None, second, None])
    first.detach().add_(1)
    expected = torch.autograd.grad((x @ second.T).sum(), (x, second))
    torch.testing.assert_close(
        torch.autograd.grad(outputs[1].sum(), (x, second), retain_graph=True), expected
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs[0].sum().backward()
