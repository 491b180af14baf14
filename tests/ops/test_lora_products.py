"""The adapters' products, by the kernels and by torch, against autograd's of their definition."""

import random
from dataclasses import replace

import pytest
import torch

from polykernel.hardware import target
from polykernel.measure.dry_run import META, planned_for
from polykernel.ops.activation.gating import SPLIT
from polykernel.ops.catalogue import Maker
from polykernel.ops.lora import Adapter, FusedProducts
from polykernel.ops.projection.core import Group, Linear
from polykernel.ops.projection.grouped import project_group
from polykernel.ops.projection.grouped_mlp import Mlp, can_fuse, run_mlp
from polykernel.runtime import KERNEL_DTYPES, backends


def group_of(make, width, heights, rank, dropout=0.0, has_bias=False, without=()):
    def variable(*shape):
        return (make(*shape, dtype=torch.float32) / shape[-1] ** 0.5).requires_grad_()

    layers = []
    for index, height in enumerate(heights):
        bias = variable(height) if has_bias else None
        adapter = Adapter(variable(rank, width), variable(height, rank), bias, 0.7 + index, dropout)
        base = make(height, width) / width**0.5, make(height).requires_grad_() if has_bias else None
        layers.append(Linear(*base, () if index in without else (adapter,)))
    return Group(layers, make.dtype, make.device)


def has_kernels(make):
    return backends.forced == "triton" and (make.dtype.itemsize == 2 or make.device.type == "cpu")


def assert_as_defined(make, function, definition, groups, x):
    """Within twice the error of the definition in the same dtype. It takes the masks and the variables."""
    variables = [each for group in groups for each in group.variables]
    leaves = [x.requires_grad_(), *(each for each in variables if each is not None and each.requires_grad)]
    torch.manual_seed(0)
    upstream = [make(*each.shape) for each in function(x)]

    def results(outputs):
        pairs = zip(outputs, upstream, strict=True)
        return [*outputs, *torch.autograd.grad(outputs, leaves, [grad.to(y) for y, grad in pairs])]

    def defined(dtype):
        torch.manual_seed(0)
        masks = [group.draw(x.shape[:-1].numel(), x) for group in groups]
        return results(definition([Group(g.layers, dtype, x.device) for g in groups], masks, x.to(dtype)))

    torch.manual_seed(0)
    actual = results(function(x))
    for place, (ours, eager, exact) in enumerate(
        zip(actual, defined(make.dtype), defined(torch.float64), strict=True)
    ):
        error, eagers = ((each.double() - exact).abs().max() for each in (ours, eager))
        assert ours.dtype == eager.dtype
        assert error <= 2 * eagers + max(torch.finfo(make.dtype).eps, 4e-6) * exact.abs().max(), place
    torch.manual_seed(0)
    assert all(map(torch.equal, results(function(x)), actual))


def check_group(make, group, x):
    def definition(groups, masks, x):
        return groups[0].reference(x, masks[0], groups[0].variables)

    assert isinstance(group.products, FusedProducts) == has_kernels(make)
    assert_as_defined(make, lambda x: project_group(fresh(group, x), x), definition, [group], x)


def check_mlp(make, x, inner, rank, function="silu", tile=0, **options):
    def definition(groups, masks, x):
        gate, up = groups[0].reference(x, masks[0], groups[0].variables)
        approximate = "tanh" if function == "gelu_tanh" else "none"
        gate = (
            torch.nn.functional.silu(gate)
            if function == "silu"
            else torch.nn.functional.gelu(gate, approximate=approximate)
        )
        return groups[1].reference(gate * up, masks[1], groups[1].variables)

    def ours(x):
        return [
            run_mlp(Mlp(fresh(first, x), SPLIT[function], fresh(last, x), tile, can_fuse(first, last)), x)
        ]

    first = group_of(make, x.shape[-1], (inner, inner), rank, **options)
    last = group_of(make, inner, x.shape[-1:], rank, **options)
    assert can_fuse(first, last) == (has_kernels(make) and not (rank > 16 and last.has_dropout))
    assert_as_defined(make, ours, definition, [first, last], x)


def fresh(group, x):
    return Group(group.layers, group.dtype, x.device)


@pytest.mark.parametrize("seed", range(9))
def test_random_groups(device, seed):
    draw, make = random.Random(seed), Maker(device, KERNEL_DTYPES[seed % 3], seed)
    width, rank = draw.choice([24, 64, 135, 520]), draw.choice([1, 3, 8, 16, 20, 64])
    heights = [draw.choice([7, 64, 72, 130]) for _ in range(draw.choice([1, 2, 3, 3]))]
    options = {"dropout": draw.choice([0.0, 0.3]), "has_bias": draw.random() < 0.4}
    group = group_of(make, width, heights, rank, without=[1] * (draw.random() < 0.3), **options)
    check_group(make, group, make.padded(2, draw.choice([5, 37]), width, after=draw.choice([0, 3])))


@pytest.mark.parametrize("seed", range(9))
def test_random_mlps(device, seed):
    draw, make = random.Random(seed), Maker(device, KERNEL_DTYPES[seed % 3], seed)
    x, inner = make(draw.choice([9, 70]), draw.choice([24, 64])), draw.choice([64, 75, 136])
    options = {"dropout": draw.choice([0.0, 0.3]), "has_bias": draw.random() < 0.4}
    check_mlp(
        make, x, inner, draw.choice([1, 8, 16, 20, 64]), [*SPLIT][seed // 3], draw.choice([0, 32]), **options
    )


def test_sums_in_several_parts(device):
    make = Maker(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    check_mlp(make, make(270, 8), 24, 2)
    check_mlp(make, make(3, 8), 530, 2)
    check_group(make, group_of(make, 8, (530, 9, 70), 64), make(3, 8))


@pytest.mark.parametrize("chip", ["gfx942", "Ascend910B4"])
def test_a_grid_of_two(device, chip):
    if backends.forced != "triton" or device.type != "cpu":
        pytest.skip("needs Triton's interpreter")
    with planned_for(replace(target(chip), max_grid=2), "cpu"):
        check_mlp(make := Maker(device, torch.float32), make(70, 8), 136, 2)
        check_group(make, group_of(make, 8, (70, 9, 8), 2, dropout=0.3), make(5, 8))


@pytest.mark.parametrize(("rank", "dropout"), [(16, 0.0), (8, 0.1), (32, 0.0), (64, 0.0)])
def test_a_real_models_sizes(gpu, rank, dropout):
    make = Maker(gpu, torch.bfloat16)
    check_group(make, group_of(make, 2048, (2048, 512, 512), rank, dropout), make(2, 1500, 2048))
    check_mlp(make, make(2, 1500, 2048), 8192, rank, dropout=dropout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_zero_adapters_give_eagers_silu_of_every_number(gpu, dtype):
    make, values = Maker(gpu, dtype), torch.arange(-(2**15), 2**15, device=gpu).short().view(dtype)
    x = torch.ones(len(values := values[values.isfinite()]), 64, dtype=dtype, device=gpu)
    x[:, 0] = values
    first, last = group_of(make, 64, (64, 64), 16), group_of(make, 64, (64,), 16)
    for layer, column in zip((*first.layers, *last.layers), (0, 1, 0), strict=True):
        layer.weight.zero_()[0, column] = 1
        for factor in layer.adapters[0][:2]:
            factor.detach().zero_()
    y = run_mlp(Mlp(fresh(first, x), SPLIT["silu"], fresh(last, x), is_fused=True), x)
    assert y[:, 0].equal(torch.nn.functional.silu(values))


def test_more_than_two_to_the_31_elements(gpu):
    make = Maker(gpu, torch.bfloat16)
    first, last, x = (
        group_of(make, 64, (8192, 8192), 16),
        group_of(make, 8192, (64,), 16),
        make(2**18 + 64, 64),
    )
    results = []
    for rows in (x, x[-64:]):
        mlp, grad = Mlp(fresh(first, x), SPLIT["silu"], fresh(last, x), is_fused=True), torch.zeros_like(rows)
        grad[-64:] = 1
        y = run_mlp(mlp, rows := rows.clone().requires_grad_())
        d_x, *others = torch.autograd.grad(y, [rows, *first.variables[4:6], *last.variables[2:4]], grad)
        results.append([y[-64:], d_x[-64:], *others])
    assert all((ours - short).norm() < 0.01 * short.norm() for ours, short in zip(*results, strict=True))


@pytest.mark.parametrize(("rank", "dropout"), [(16, 0.0), (3, 0.1)])
def test_a_new_length_compiles_nothing(rank, dropout):
    launches = pytest.importorskip("polykernel.runtime.triton_launch").recorded_launches
    make, variants = Maker(torch.device("cpu"), torch.bfloat16), []
    make.device = META
    with planned_for(target("sm_90"), "meta"):
        for rows in (1, 37, 512, 70001):
            first, last = (
                group_of(make, 1024, (3072, 3072), rank, dropout),
                group_of(make, 3072, (1024,), rank, dropout),
            )
            launches.clear()
            (x,) = project_group(
                group_of(make, 1024, (1024,), rank, dropout), make(rows, 1024).requires_grad_()
            )
            run_mlp(Mlp(first, SPLIT["silu"], last, is_fused=True), x).backward(make(rows, 1024))
            variants.append([each.variant for each in launches])
    assert variants[0] and variants == [variants[0]] * 4


def test_an_unused_output_gives_its_adapter_no_gradient(device):
    make = Maker(device, torch.float32)
    group, x = group_of(make, 16, (8, 8), 2), make(3, 16).requires_grad_()
    leaves = [x, *group.variables[4:6], *group.variables[7:9]]
    outputs = project_group(group, x)[1], group.reference(x, [None, None], group.variables)[1]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves, allow_unused=True) for y in outputs))


@pytest.mark.parametrize("part", ["down", "up"])
def test_an_adapter_of_another_width_raises(device, part):
    make = Maker(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    (layer,) = group_of(make, 16, (8,), 2).layers
    wrong = layer.adapters[0]._replace(
        **{part: make(*((2, 12) if part == "down" else (6, 2)), dtype=torch.float32)}
    )
    with pytest.raises(RuntimeError, match=r"do not fit|shape|size|dimension"):
        project_group(Group([layer._replace(adapters=(wrong,))], make.dtype, make(1).device), make(3, 16))
