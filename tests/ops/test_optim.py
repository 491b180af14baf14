"""`polykernel.optim.AdamW` beside torch's."""

import copy
import inspect
import io
import math
import random
from functools import partial

import pytest
import torch

import polykernel
from polykernel.ops import _plans
from polykernel.ops.adamw import CHUNK, adamw_step, squared_norm
from polykernel.optim import AdamW

SHAPES = [(7, 9), (1,), (), (64, 16), (3,), (CHUNK + 9,), (2, 3, 4, 5)]


class ClippedFirst(torch.optim.AdamW):
    def __init__(self, params, max_grad_norm=None, **options):
        super().__init__(params, **options)
        self.max_grad_norm = max_grad_norm

    def step(self):
        params = [param for group in self.param_groups for param in group["params"]]
        if self.max_grad_norm:
            self.grad_norm = torch.nn.utils.clip_grad_norm_(params, self.max_grad_norm)
        super().step()


def twins(device, dtype=torch.float32, shapes=SHAPES):
    ours = [torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    return ours, copy.deepcopy(ours)


def train(optimizers, steps=3, skips=lambda step, index: False):
    """With the same gradients for each."""
    lists = [[p for group in optimizer.param_groups for p in group["params"]] for optimizer in optimizers]
    for step in range(steps):
        for index, params in enumerate(zip(*lists, strict=True)):
            grad = torch.randn_like(params[0]) * 0.5**step
            for param in params:
                param.grad = None if skips(step, index) else grad.to(param.dtype, copy=True)
        for optimizer in optimizers:
            optimizer.step()


def assert_same(ours, torchs):
    (state, groups), (expected_state, expected_groups) = (o.state_dict().values() for o in (ours, torchs))
    assert groups == expected_groups
    close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6, equal_nan=True)
    close(state, expected_state, check_device=False)  # We count a fused group's steps on the host.
    params = ([group["params"] for group in optimizer.param_groups] for optimizer in (ours, torchs))
    close(*params)


@pytest.fixture
def planned(monkeypatch):
    """The plans that are made. No reference may run."""
    plans, build = [], _plans.build_program
    _plans.forget_plans()
    monkeypatch.setattr(
        _plans, "build_program", lambda plan, results: plans.append(plan) or build(plan, results)
    )
    monkeypatch.setattr(adamw_step, "reference", None)
    monkeypatch.setattr(squared_norm, "reference", None)
    monkeypatch.setattr(polykernel.optim, "adam", None)
    return plans


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "betas": (0.0, 0.5)},
        {"maximize": True, "weight_decay": 0.3, "eps": 1e-2, "lr": 1},
    ],
    ids=str,
)
def test_one_plan_and_one_launch_serve_a_schedule(device, planned, options):
    optimizers = [
        cls(p, **{"lr": 0.1, **options})
        for cls, p in zip((AdamW, torch.optim.AdamW), twins(device), strict=True)
    ]
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 9, cycle_momentum=not options) for o in optimizers
    ]
    for _ in range(3):
        train(optimizers, 1)
        for schedule in schedules:
            schedule.step()
    assert_same(*optimizers)
    assert [len(plan.steps) for plan in planned] == [2]  # The table of addresses, and the kernel.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_accurate_as_torchs(device, dtype):
    ours, torchs = twins(device, dtype, [(40, 100), (13,)])
    exact = [torch.nn.Parameter(param.detach().double()) for param in ours]
    train(
        [
            cls(p, lr=0.05, eps=1e-3)
            for cls, p in ((AdamW, ours), (torch.optim.AdamW, torchs), (torch.optim.AdamW, exact))
        ]
    )
    ours, torchs, exact = (
        torch.cat([param.detach().flatten() for param in each]) for each in (ours, torchs, exact)
    )
    assert 0 < (ours - exact).norm() <= (torchs - exact).norm()


@pytest.mark.parametrize("limit", [None, 2.0])
@pytest.mark.parametrize("seed", range(6))
def test_random_groups_layouts_and_missing_gradients(native_device, seed, limit):
    rng = random.Random(seed)

    def parameter():
        shape = [rng.choice([0, 1, 2, 3, 5, 8, 33, 64, 200]) for _ in range(2)]
        x = torch.randn(
            shape, device=native_device, dtype=rng.choice([torch.float32] * 3 + [torch.float64, torch.cfloat])
        )
        layout = rng.choice([lambda x: x, lambda x: x.T, lambda x: x[:, ::2], lambda x: x.flatten()[1:]])
        return [torch.nn.Parameter(layout(x.clone())) for _ in range(2)]

    groups = [([parameter() for _ in range(rng.randint(1, 12))], rng.random()) for _ in range(3)]
    optimizers = [
        cls(
            [
                {"params": [pair[side] for pair in pairs], "weight_decay": n, "amsgrad": n < 0.3}
                for pairs, n in groups
            ],
            lr=0.1,
            max_grad_norm=limit,
        )
        for side, cls in enumerate((AdamW, ClippedFirst))
    ]
    missing = {(step, index) for step in range(4) for index in range(36) if rng.random() < 0.2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(polykernel.runtime.backends, "forced", None)  # A forced backend refuses float64.
        train(optimizers, 4, lambda *place: place in missing)
    assert_same(*optimizers)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(
    "classes", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)], ids=["out", "in"]
)
def test_a_checkpoint_loads_in_both_directions(native_device, classes, fused):
    params, others = twins(native_device)
    first, unbroken = (
        classes[0](params, lr=0.02, fused=fused),
        torch.optim.AdamW(others, lr=0.02, fused=fused),
    )
    train([first, unbroken])
    torch.save(first.state_dict(), file := io.BytesIO())
    (second := classes[1](params)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train([second, unbroken])
    assert_same(second, unbroken)


@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_skips_the_step_that_overflows(native_device, fused):
    optimizers = [
        cls(p, lr=0.1, fused=fused)
        for cls, p in zip((AdamW, torch.optim.AdamW), twins(native_device), strict=True)
    ]
    for optimizer in optimizers:
        scaler = torch.amp.GradScaler(native_device.type)
        for factor in (1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.sin().sum() for p in optimizer.param_groups[0]["params"]) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same(*optimizers)


@pytest.mark.parametrize(("dtype", "scales"), [(torch.float64, False), (torch.float32, True)])
def test_fused_follows_the_strides_where_torchs_code_updates(dtype, scales):
    weight, grad = torch.randn(5, 7, dtype=dtype).t(), torch.randn(7, 5, dtype=dtype)
    found = []
    for cls, fused in ((AdamW, True), (torch.optim.AdamW, None)):
        scaler = torch.amp.GradScaler("cpu", enabled=scales)
        found.append(param := torch.nn.Parameter(weight.clone()))
        param.grad = scaler.scale(grad.clone())
        scaler.step(cls([param], lr=0.1, fused=fused))
    torch.testing.assert_close(*found)


def test_hooks_and_the_closure_run_once_and_autograd_sees_the_update(native_device):
    (weight,), others = twins(native_device, shapes=[(8,)])
    torch.optim.AdamW(others)  # This wraps the base class's step in the hooks too.
    optimizer, calls, stale = AdamW([weight]), [], weight.square().sum()
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    assert optimizer.step(lambda: weight.sum().backward() or calls.append("closure") or 7) == 7
    assert calls == ["closure", "hook"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_updated_twice(native_device):
    ours, torchs = twins(native_device, shapes=[(8,)])
    optimizers = [AdamW(ours * 2, foreach=False), torch.optim.AdamW(torchs * 2, foreach=False)]
    train(optimizers)
    assert_same(*optimizers)


def test_a_group_may_couple_its_decay_and_count_in_integers(native_device):
    optimizers = [
        cls([{"params": p[:2], "decoupled_weight_decay": False}, {"params": p[2:]}], lr=0.1, weight_decay=0.5)
        for cls, p in zip((AdamW, torch.optim.AdamW), twins(native_device), strict=True)
    ]
    train(optimizers, 1)
    for state in [*optimizers[0].state.values()][2:]:
        state["step"] = state["step"].long()
    train(optimizers)
    for state in optimizers[0].state.values():
        state["step"] = state["step"].float()
    assert_same(*optimizers)


def test_a_sparse_gradient_is_refused_before_any_update():
    dense, sparse = params = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)]
    dense.grad, sparse.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        AdamW(params).step()
    assert dense.tolist() == [1.0] * 3


@pytest.mark.parametrize("limit", [None, 2.0])
def test_only_a_capturable_step_can_be_captured(gpu, limit):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA graphs")
    ours, torchs = twins(gpu)
    optimizers = [
        cls(p, capturable=True, max_grad_norm=limit) for cls, p in ((AdamW, ours), (ClippedFirst, torchs))
    ]
    train(optimizers, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizers[0].step()
        with pytest.raises(RuntimeError, match="capturable=True"):
            AdamW(torchs).step()
    graph.replay()
    optimizers[1].step()
    assert_same(*optimizers)


def clipping(device, limit=1.0, shapes=SHAPES, **options):
    """Ours and torch's, with two groups. The large `eps` keeps Adam from hiding the gradients' scale."""
    return [
        cls(
            [{"params": p[:1], "lr": 0.3}, {"params": p[1:]}], lr=0.1, eps=0.1, max_grad_norm=limit, **options
        )
        for cls, p in zip((AdamW, ClippedFirst), twins(device, shapes=shapes), strict=True)
    ]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


@pytest.mark.parametrize(("limit", "fused"), [(50.0, None), (1, True), (math.inf, None)])
def test_clipping_takes_one_launch_more_and_leaves_the_gradients(device, planned, limit, fused):
    ours, torchs = optimizers = clipping(device, limit, fused=fused)
    train(optimizers)  # The norms are near 130, 65 and 33.
    assert_same(*optimizers)
    torch.testing.assert_close(ours.grad_norm, torchs.grad_norm, rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.cat([p.grad.flatten() for p in params_of(ours)]).norm(), ours.grad_norm)
    assert [len(plan.steps) for plan in planned] == [2] * 3


@pytest.mark.parametrize("offset", [0, 1])
def test_the_norm_of_several_dtypes_is_exact_and_repeats(device, offset):
    dtypes = torch.bfloat16, torch.float16, torch.float32
    params = [torch.zeros(n, device=device, dtype=dtype) for dtype in dtypes for n in (3, CHUNK + 21)]
    for param in params:  # The norm is beyond fp16's range.
        param.grad = (1000 * torch.randn(len(param) + offset, device=device)).to(param.dtype)[offset:]
    optimizer, norms = AdamW(params, max_grad_norm=1.0), []
    for _ in range(2):
        optimizer.step()
        norms.append(optimizer.grad_norm)
    exact = torch.cat([param.grad.double() for param in params]).norm()
    torch.testing.assert_close(norms[0], exact.float(), rtol=3e-7, atol=0)
    assert norms[0].equal(norms[1]) and norms[0] is not norms[1]


def test_the_norm_spans_devices(gpu):
    ours, torchs = zip(twins(gpu), twins("cpu"), strict=True)
    optimizers = [
        cls([*p[0], *p[1]], eps=0.1, max_grad_norm=1.0) for cls, p in ((AdamW, ours), (ClippedFirst, torchs))
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(polykernel.runtime.backends, "forced", None)  # Each device has its own.
        train(optimizers)
    assert_same(*optimizers)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_norm_that_is_not_finite_spreads_as_in_torch(device, bad):
    optimizers = clipping(device, shapes=[(5,), (40,)])
    for optimizer in optimizers:
        for param in params_of(optimizer):
            param.grad = torch.ones_like(param)
        param.grad[7] = bad
        optimizer.step()
    assert_same(*optimizers)
    torch.testing.assert_close(*(optimizer.grad_norm for optimizer in optimizers), equal_nan=True)


def test_more_than_two_to_the_31_elements(gpu):
    param = torch.ones(2**31 + 2**15 + 3, device=gpu, dtype=torch.bfloat16)
    param.grad = torch.zeros_like(param)
    param.grad[-4:] = 2.0
    optimizer = AdamW([param], lr=0.5, weight_decay=0.0, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == 4 and param[-5:].tolist() == [1.0] + [0.5] * 4


def test_without_gradients_the_norm_is_zero():
    (optimizer := AdamW(twins("cpu")[0], max_grad_norm=1.0)).step()
    assert optimizer.grad_norm == 0 and not optimizer.state


@pytest.mark.parametrize(
    "options", [{}, {"fused": True}, {"fused": True, "stochastic_rounding": True}], ids=str
)
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scalers_gradients_are_clipped_once_unscaled(native_device, options, unscales):
    params, others = twins(native_device)
    ours = AdamW(params, lr=0.1, eps=0.1, max_grad_norm=1.0, **options)
    torchs = ClippedFirst(others, lr=0.1, eps=0.1, max_grad_norm=1.0, fused=options.get("fused"))
    for optimizer in (ours, torchs):
        scaler = torch.amp.GradScaler(native_device.type)
        for factor in (1.0, math.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.sin().sum() for p in params_of(optimizer)) * factor).backward()
            if unscales or optimizer is torchs:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert_same(ours, torchs)
    torch.testing.assert_close(ours.grad_norm, torchs.grad_norm, rtol=1e-5, atol=0)


def test_torchs_checkpoint_keeps_our_options_and_kernel(native_device, planned):
    ours, torchs = optimizers = clipping(native_device, fused=True)
    train(optimizers, 1)
    ours.load_state_dict(copy.deepcopy(torchs.state_dict()))
    train([ours := copy.deepcopy(ours), torchs])
    assert_same(ours, torchs)


@pytest.mark.parametrize("fused", [None, True])
def test_a_step_does_not_wait_for_the_device(gpu, fused):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA's debug mode")
    optimizer = AdamW(twins(gpu, torch.bfloat16)[0], fused=fused, max_grad_norm=1.0, stochastic_rounding=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train([optimizer])
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, True])
def test_a_plain_step_compiles_as_torchs_does(native_device, fused):
    ours, torchs = optimizers = clipping(native_device, None, SHAPES[:3], fused=fused)
    train(optimizers, 1)
    ours.step = torch.compile(ours.step, backend="aot_eager", fullgraph=not fused)
    train(optimizers, 2)
    torch.testing.assert_close(params_of(ours), params_of(torchs))


@pytest.mark.slow
@pytest.mark.parametrize("stochastic", [False, True])
def test_a_compiled_step_clips_and_rounds_alike(native_device, stochastic):
    optimizers = [
        AdamW(p, lr=0.1, eps=0.1, max_grad_norm=1.0, stochastic_rounding=stochastic)
        for p in twins(native_device, torch.bfloat16 if stochastic else torch.float32, SHAPES[:3])
    ]
    optimizers[0].step = torch.compile(optimizers[0].step, backend="aot_eager")
    train(optimizers)
    torch.testing.assert_close(*map(params_of, optimizers), **({"rtol": 0, "atol": 0} if stochastic else {}))
    torch.testing.assert_close(*(optimizer.grad_norm for optimizer in optimizers))


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        *(("max_grad_norm", value, ValueError) for value in (0, -1.0, math.nan)),
        *(("max_grad_norm", value, TypeError) for value in ("1", True)),
        ("stochastic_rounding", 1, TypeError),
    ],
)
def test_bad_options_are_named(option, value, error):
    with pytest.raises(error, match=option):
        AdamW(twins("cpu")[0], **{option: value})


def test_an_option_of_one_group_is_not_ignored_silently():
    with pytest.warns(UserWarning, match="max_grad_norm is ignored"):
        AdamW([{"params": twins("cpu")[0], "max_grad_norm": 1.0}])


@pytest.mark.parametrize("start", [0, 3])
def test_parameters_that_share_memory_are_updated_in_turn(native_device, start, monkeypatch):
    """`load_state_dict(assign=True)` leaves tied weights so."""
    sizes, whole = [], torch.randn(9, device=native_device)
    monkeypatch.setattr(polykernel.optim, "adamw_step", lambda *x: sizes.append(len(x[0])) or adamw_step(*x))
    lists = [[*map(torch.nn.Parameter, (x[:6], x[start:6], x[6:]))] for x in (whole, whole.clone())]
    both = [cls(x, lr=0.1, foreach=False) for cls, x in zip((AdamW, torch.optim.AdamW), lists, strict=True)]
    train(both, 1)
    assert_same(*both)
    assert sizes == [2, 1]


def test_a_limit_that_is_assigned_later_is_checked_too():
    optimizer = AdamW([torch.ones(1)], max_grad_norm=1.0)
    optimizer.max_grad_norm = 0
    with pytest.raises(ValueError, match="max_grad_norm must be positive"):
        optimizer.step()


@pytest.mark.filterwarnings("error")
def test_a_group_may_repeat_an_option():
    """As `ZeroRedundancyOptimizer` makes it do."""
    AdamW([{"params": [torch.ones(1)], "stochastic_rounding": True}], stochastic_rounding=True)


def test_the_signature_begins_with_torchs():
    ours, torchs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(cls).parameters.values()]
        for cls in (AdamW, torch.optim.AdamW)
    )
    assert ours[:-2] == torchs
