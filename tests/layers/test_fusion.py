"""Operations inside a forward: what is fused, and that the original code runs whenever it must."""

import functools
import runpy
import traceback

import pytest
import torch
from layers.models import MLP, WIDTH, Block, assert_agree, kinds, step, twins
from torch import nn
from torch.nn import functional as F

import polykernel


def with_forward(base, forward, *args):
    return type(forward.__name__, (base,), {"forward": forward})(*args)


def up_first(self, x):
    return self.down(self.up(x) * F.silu(self.gate(x)))


def in_steps(self, x):
    gate = self.gate(x)
    gate = self.act(gate)
    up = self.up(x)
    gate = gate * up
    return self.down(gate)


def packed(self, x):
    gate, up = self.gate(x).chunk(2, dim=-1)
    return self.act(gate) * up


def packed_gate_last(self, x):
    up, gate = torch.chunk(self.gate(x), 2, -1)
    return up * self.act(gate)


def packed_gelu_last(self, x):
    up, gate = self.gate(x).split(12, dim=-1)
    return up * F.gelu(gate)


def packed_by_batch(self, x):
    gate, up = self.gate(x).chunk(2, dim=0)
    return self.act(gate) * up


def unequal_parts(self, x):
    gate, up = self.gate(x).split([23, 1], dim=-1)
    return self.act(gate) * up


def activation_used_twice(self, x):
    gate = self.act(self.gate(x))
    product = gate * self.up(x)
    return product + gate


def activation_seen_by_a_closure(self, x):
    def later():
        return gate

    gate = self.act(self.gate(x))
    product = gate * self.up(x)
    return product + later()


def shadowed_name(self, x, F=torch):
    return F.tanh(self.gate(x)) * self.up(x)


@pytest.mark.parametrize(
    ("forward", "operator"),
    [
        (MLP.forward, "swiglu"),
        (up_first, "swiglu"),
        (in_steps, "swiglu"),
        (packed, "silu_and_mul"),
        (packed_gate_last, "mul_and_silu"),
        (packed_gelu_last, "mul_and_gelu"),
        (packed_by_batch, "swiglu"),
        (unequal_parts, None),
        (activation_used_twice, None),
        (activation_seen_by_a_closure, None),
        (shadowed_name, None),
    ],
)
def test_gated_products(forward, operator, native_device, calls):
    assert_agree(*twins(with_forward(MLP, forward), native_device))
    assert calls == ({operator: 1} if operator else {})


def test_the_gate_is_read_before_later_code_overwrites_it():
    def forward(self, x):
        gate = self.gate(x)
        return self.act(gate) * gate.mul_(2)

    model, untouched = twins(with_forward(MLP, forward))
    with torch.no_grad():
        x = torch.randn(WIDTH)
        torch.testing.assert_close(model(x), untouched(x))


def test_an_activation_that_is_a_function(calls):
    model, untouched = twins(MLP(F.gelu))
    assert_agree(model, untouched)
    model.act = untouched.act = F.relu
    assert_agree(model, untouched)
    assert calls == {"geglu": 1}


@pytest.mark.parametrize("act", [nn.ReLU(), nn.SiLU(inplace=True), F.mish])
def test_other_activations_are_reported(act):
    block = Block()
    block.mlp = MLP(act)
    model, untouched = twins(block)
    assert kinds(polykernel.report(model).skipped)["mlp"] == "gated_mlp"
    assert_agree(model, untouched)


def through_aliases(self, x):
    hidden = self.mix(x) + x
    residual = hidden
    hidden = self.norm(hidden)
    return residual + self.mlp(hidden)


def in_a_loop(self, x):
    for _ in range(2):
        x = x + self.mix(x)
        x = x + self.norm(x)
        x = self.norm(x)
    return x


def alias_replaced(self, x):
    hidden = self.mix(x) + x
    total = hidden
    hidden = x
    return total + self.norm(hidden)


def sum_overwritten_first(self, x):
    hidden = self.mix(x) + x
    return hidden.mul_(2) + self.norm(hidden)


def broadcast_sum(self, x):
    hidden = x + self.mix.bias
    return self.norm(hidden)


@pytest.mark.parametrize(
    ("forward", "fused"),
    [
        (Block.forward, 1),
        (through_aliases, 1),
        (in_a_loop, 4),
        (alias_replaced, 0),
        (sum_overwritten_first, 0),
        (broadcast_sum, 0),
    ],
)
def test_residual_adds(forward, fused, native_device, calls):
    assert_agree(*twins(with_forward(Block, forward), native_device))
    assert calls["add_rms_norm"] == fused


def test_every_backend(device, calls):
    model, untouched = twins(Block(), device)
    assert_agree(model, untouched)
    assert calls == {"add_rms_norm": 1, "swiglu": 1}
    assert "residual add" in {entry.path: entry.reason for entry in polykernel.report(model).replaced}["norm"]


HOOKS = {
    "register_forward_hook": lambda module, args, output: output * 2 + args[0],
    "register_forward_pre_hook": lambda module, args: args[0] + 1,
    "register_full_backward_hook": lambda module, grad_input, grad_output: (grad_input[0] * 2,),
    "register_full_backward_pre_hook": lambda module, grad_output: (grad_output[0] * 2,),
}


@pytest.mark.parametrize("register", HOOKS)
@pytest.mark.parametrize("path", ["norm", "mlp.act"])
def test_hooks_on_fused_modules(path, register, calls):
    model, untouched = twins(Block())
    handles = [getattr(each.get_submodule(path), register)(HOOKS[register]) for each in (model, untouched)]
    assert_agree(model, untouched)
    assert_agree(polykernel.kernelize(model), untouched)
    handles[0].remove()
    calls.clear()
    step(model)
    assert calls == {"add_rms_norm": 1, "swiglu": 1}


def test_global_hooks_see_fused_modules():
    model, _ = twins(Block())
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        step(model)
    assert set(seen) == set(model.modules())


@pytest.mark.parametrize("kernelized", [False, True])
def test_submodules_swapped_later(kernelized):
    model, untouched = twins(Block())
    for each in (model, untouched):
        each.norm, each.mlp.act = nn.LayerNorm(WIDTH), nn.GELU()
    if kernelized:
        polykernel.kernelize(nn.ModuleList([model.norm, model.mlp.act]))
    assert_agree(model, untouched)


def rotate(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def turn(q, k, cos, sin, axis=1):
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    return q * cos + rotate(q) * sin, k * cos + rotate(k) * sin


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin):
        return turn(q, k, cos, sin, axis=2)


@pytest.mark.parametrize(
    ("k_shape", "table_shape", "fused"),
    [
        ((2, 5, 1, 8), (2, 5, 8), True),
        ((2, 5, 3, 8), (1, 5, 8), True),
        ((2, 5, 3, 8), (2, 5, 1), False),
        ((2, 5, 3, 8), (2, 1, 8), False),
        ((1, 5, 3, 8), (2, 5, 8), False),
        ((5, 3, 8), (2, 5, 8), False),
    ],
)
def test_rotary_shapes(k_shape, table_shape, fused, native_device, calls):
    shapes = [(2, 5, 3, 8), k_shape, table_shape, table_shape]
    inputs = [torch.randn(shape, device=native_device, requires_grad=True) for shape in shapes]

    def results(module):
        q, k = module(*inputs)
        return q, k, torch.autograd.grad(q.square().sum() + k.sum(), inputs)

    torch.testing.assert_close(
        results(polykernel.kernelize(Rotary())), results(Rotary()), rtol=1e-4, atol=1e-4
    )
    assert calls["rope"] == fused


def test_a_rotary_function_patched_later(monkeypatch):
    model = polykernel.kernelize(Rotary())
    monkeypatch.setitem(globals(), "turn", lambda *tensors, axis: axis)
    assert (
        model(torch.ones(1, 2, 2, 4), torch.ones(1, 2, 2, 4), torch.ones(1, 2, 4), torch.ones(1, 2, 4)) == 2
    )


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def test_decorators_closures_private_names_and_super(calls):
    shift = 1.0

    class Fancy(MLP):
        __factor = 3.0

        @doubled
        @torch.enable_grad()
        def forward(self, x, extra=0.25, *, more=0.5):
            product = self.act(self.gate(x)) * self.up(x)
            return self.down(product) * self.__factor + super().forward(x) + shift + extra + more

    model, untouched = twins(Fancy())
    shift = 5.0
    assert_agree(model, untouched)
    assert calls == {"swiglu": 2}


def test_tracebacks_point_at_the_models_own_line():
    lines = []
    for model in twins(MLP()):
        with pytest.raises(RuntimeError) as caught:
            model(torch.ones(3))
        frames = traceback.extract_tb(caught.tb)
        lines.append([(frame.name, frame.line) for frame in frames if frame.filename.endswith("models.py")])
    assert lines[0] == lines[1] != []


SCRIPT = """
class Gated(MLP):
    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x) + 1
"""


@pytest.mark.parametrize("cause", ["differs", "not available"])
def test_source_that_is_not_the_running_code(cause, tmp_path):
    script = tmp_path / "gated.py"
    script.write_text(SCRIPT)
    cls = runpy.run_path(str(script), {"MLP": MLP})["Gated"]
    script.write_text(SCRIPT.replace("+ 1", "+ 2") if cause == "differs" else "")
    model, untouched = twins(cls())
    [entry] = polykernel.report(model).skipped
    assert entry.kind == "gated_mlp" and cause in entry.reason
    assert_agree(model, untouched)
