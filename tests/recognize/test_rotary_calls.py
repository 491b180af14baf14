"""Each rotary layout, called from a forward, gives its own results through the operator."""

import pytest
import torch
from recognize.test_rotary import halves, leading_part, neighbours, rotary, whole
from torch import nn

import polykernel

HEAD = 12


def twice(table):
    return table.repeat_interleave(2, dim=-1)


def first_half(table):
    return table[..., : table.shape[-1] // 2]


def by_pairs(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


def separating(x, cos, sin):
    return by_pairs(torch.cat((x[..., ::2], x[..., 1::2]), dim=-1), first_half(cos), first_half(sin))


def trailing_part(x, cos, sin):
    passed, turned = x.split([x.shape[-1] - cos.shape[-1], cos.shape[-1]], dim=-1)
    return torch.cat((passed, whole(turned.float(), cos, sin).to(x.dtype)), dim=-1)


# The rotation of one tensor, and the width of its tables.
LAYOUTS = {
    "whole": (whole, HEAD),
    "backwards": (lambda x, cos, sin: x * cos - halves(x) * sin, HEAD),
    "sin first": (lambda x, sin, cos: x * twice(cos) + neighbours(x) * twice(sin), HEAD // 2),
    "first half": (lambda x, c, s: x * twice(first_half(c)) + neighbours(x) * twice(first_half(s)), HEAD),
    "pairs": (by_pairs, HEAD // 2),
    "separating": (separating, HEAD),
    "keeps the dtype": (lambda x, cos, sin: whole(x.float(), cos, sin).to(x.dtype), HEAD),
    "leading part": (leading_part, 4),
    "leading part that is all": (leading_part, HEAD),
    "trailing part": (trailing_part, 4),
}


class Both(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.turn = rotary(rotate)

    def forward(self, q, k, cos, sin):
        return self.turn(q, k, cos, sin)


class OneByOne(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.turn = lambda x, a, b, axis=2: rotate(x, a.unsqueeze(axis), b.unsqueeze(axis))

    def forward(self, q, k, cos, sin):
        return self.turn(q, cos, sin, 1), self.turn(k, b=sin, axis=1, a=cos)


def inputs(width, device, dtype=torch.float32):
    heads = [torch.randn(2, 5, count, HEAD, dtype=dtype).transpose(1, 2) for count in (3, 2)]
    return [x.to(device).requires_grad_() for x in (*heads, *torch.randn(2, 2, 5, width))]


def results(module, tensors):
    q, k = module(*tensors)
    return q, k, torch.autograd.grad(q.float().square().sum() + k.float().sin().sum(), tensors)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("caller", [Both, OneByOne])
def test_values_gradients_dtypes_and_order_in_memory(name, caller, native_device, calls):
    rotate, width = LAYOUTS[name]
    module, untouched = polykernel.kernelize(caller(rotate)), caller(rotate)
    tensors = inputs(width, native_device)
    torch.testing.assert_close(results(module, tensors), results(untouched, tensors), rtol=1e-4, atol=1e-4)
    assert calls["rope"] == (1 if caller is Both else 2)
    tensors = inputs(width, native_device, torch.bfloat16)
    for ours, theirs in zip(module(*tensors), untouched(*tensors), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-4)
        assert ours.stride() == theirs.stride()


class Direct(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.turn = rotate

    def forward(self, q, k, cos, sin):
        return self.turn(q, cos, sin), self.turn(k, cos, sin)


def tokens_first(x, cos, sin):
    if x.ndim != 4:
        raise ValueError("x must have four dimensions")
    return whole(x, cos[None, :, None, :], sin[None, :, None, :])


@pytest.mark.parametrize(
    ("rotate", "table", "fused"),
    [
        (whole, (3, HEAD), True),
        (whole, (1, 1, 3, HEAD), True),
        (whole, (3, 3, 1, HEAD), True),
        (by_pairs, (1, 3, 1, HEAD // 2), True),
        (leading_part, (3, 1, 3, 4), True),
        (tokens_first, (3, HEAD), True),
        (whole, (3, 3, 3, HEAD), False),
        (whole, (3, 1, 1, HEAD), False),
        (whole, (3, 3, HEAD), False),
        (whole, (1, HEAD), False),
    ],
)
def test_tables_that_the_caller_has_shaped(rotate, table, fused, native_device, calls):
    # Batch, heads and tokens are equally many, so that a wrong axis would go through.
    shapes = [(3, 3, 3, HEAD)] * 2 + [table] * 2
    tensors = [torch.randn(shape, device=native_device, requires_grad=True) for shape in shapes]
    ours = results(polykernel.kernelize(Direct(rotate)), tensors)
    torch.testing.assert_close(ours, results(Direct(rotate), tensors), rtol=1e-4, atol=1e-4)
    assert calls["rope"] == 2 * fused


def test_one_tensor_on_every_backend(device):
    module, tensors = polykernel.kernelize(OneByOne(separating)), inputs(HEAD, device)
    expected = results(OneByOne(separating), tensors)
    torch.testing.assert_close(results(module, tensors), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shaped", [False, True])
def test_compiled_without_a_break(shaped, native_device):
    caller, tensors = Direct if shaped else OneByOne, inputs(4, native_device)
    tensors[2:] = [table.unsqueeze(1) if shaped else table for table in tensors[2:]]
    module = polykernel.kernelize(caller(trailing_part))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    expected = results(caller(trailing_part), tensors)
    torch.testing.assert_close(results(compiled, tensors), expected, rtol=1e-4, atol=1e-4)


def test_tables_that_are_broadcast_go_to_the_function(calls):
    module, tensors = polykernel.kernelize(OneByOne(by_pairs)), inputs(1, "cpu")
    torch.testing.assert_close(results(module, tensors), results(OneByOne(by_pairs), tensors))
    assert not calls


def test_a_mapped_kernel_is_not_given_another_layout():
    class Standard(nn.Module):
        can_torch_compile = True

        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            return rotary(whole)(q, k, cos, sin)

    class Repository:
        def load(self):
            return Standard

    with polykernel.use_kernel_mapping({"rope": {"cpu": Repository()}}):
        model = polykernel.kernelize(nn.ModuleList([Both(whole), Both(separating)]))
    report = polykernel.report(model)
    assert [entry.path for entry in report.replaced] == ["0"]
    assert "mapped kernel expects" in report.skipped[0].reason
