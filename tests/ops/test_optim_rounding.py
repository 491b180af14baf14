"""AdamW's stochastic rounding of bf16."""

import io
import math

import pytest
import torch

import polykernel
from polykernel.measure.dry_run import dry_run, find_target
from polykernel.ops.adamw import CHUNK
from polykernel.optim import AdamW

SIZE, ULP = CHUNK + 13, 2**-7  # Between 1 and 2.


def filled(device, value=1.5, sizes=(SIZE,), dtype=torch.bfloat16):
    params = [torch.full((size,), value, device=device, dtype=dtype) for size in sizes]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def stepped(params, steps=1, **options):
    """With a constant gradient, each step moves a weight by the learning rate."""
    optimizer = AdamW(params, **{"lr": ULP / 4, "weight_decay": 0.0, "stochastic_rounding": True, **options})
    for _ in range(steps):
        optimizer.step()
    return optimizer


@pytest.mark.parametrize(("value", "share"), [(1.5, 0.02), (-1.5, 0.7)])
def test_each_neighbour_comes_with_its_odds(device, value, share):
    stepped(params := filled(device, value), lr=share * ULP)
    moves = (value - params[0].float()) / ULP
    assert moves.unique().tolist() == [0, 1]
    assert abs(moves.mean() - share) < 4 * math.sqrt(share * (1 - share) / SIZE)


def test_small_updates_add_up_in_the_weights_and_the_moments(native_device):
    def means(dtype, stochastic):
        (param,) = filled(native_device, dtype=dtype)
        optimizer = stepped([param], 600, lr=ULP / 16, amsgrad=True, stochastic_rounding=stochastic)
        moments = (x for name, x in optimizer.state[param].items() if name != "step")
        return torch.stack([x.float().mean() for x in (1.5 - param.float(), *moments)])

    exact = means(torch.float32, False)
    torch.testing.assert_close(means(torch.bfloat16, True), exact, rtol=0.01, atol=0)
    assert not torch.isclose(means(torch.bfloat16, False), exact, rtol=0.01).any()


def test_steps_tensors_groups_and_neighbours_round_independently(native_device):
    params = filled(native_device, sizes=[SIZE] * 3)
    optimizer = stepped([{"params": params[:2]}, {"params": params[2:]}])
    first = [param.float() for param in params]
    optimizer.step()
    series = [*first, params[0].float() - first[0], first[0].roll(1), first[0].roll(2)]
    correlations = torch.stack(series).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 4.5 / math.sqrt(SIZE)


@pytest.mark.parametrize("offset", [0, 1])
def test_the_kernels_draw_the_references_numbers(device, offset):
    def results():
        params = [x[offset:] for x in filled(device, sizes=(5, SIZE, 70))]
        for param in params:
            param.grad = torch.full_like(param, 3.0)
        state = stepped(params, amsgrad=True).state
        return torch.cat([x for p in params for x in (p, *state[p].values()) if x.dim()])

    ours = results()
    with polykernel.use_backend("reference"):
        assert (ours != results()).float().mean() < 1e-3  # fp32's last place can tip one.


def test_the_seed_decides_and_torchs_generator_is_left_alone(native_device):
    def weights(seed):
        state = torch.manual_seed(seed).get_state()
        stepped(params := filled(native_device), 2)
        assert torch.get_rng_state().equal(state)
        return params[0]

    assert weights(1).equal(weights(1)) and not weights(1).equal(weights(2))


def test_a_resumed_run_has_the_same_bits_under_another_seed(native_device):
    stepped(unbroken := filled(native_device), 4)
    torch.save(stepped(params := filled(native_device), 2).state_dict(), file := io.BytesIO())
    torch.manual_seed(1)
    torchs, resumed = torch.optim.AdamW(params), stepped(params, 0)
    torchs.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    resumed.load_state_dict(torchs.state_dict())
    resumed.step(), resumed.step()
    assert params[0].equal(unbroken[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_bf16_holds_exactly_stays(device):
    values = [0.0, 1.0, -3.0, 1e-39, torch.finfo(torch.bfloat16).max, math.inf, -math.inf, math.nan] * 9
    param = torch.tensor(values, device=device, dtype=torch.bfloat16)
    param.grad, before = torch.ones_like(param), param.clone()
    stepped([param], lr=0.0)
    torch.testing.assert_close(param, before, rtol=0, atol=0, equal_nan=True)
    param.grad[0] = math.nan
    stepped([param], max_grad_norm=1.0)
    assert param.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_dtypes_round_to_nearest(native_device, dtype):
    ours, nearest = filled(native_device, sizes=(99, 99), dtype=dtype)
    stepped([ours], lr=0.01), stepped([nearest], lr=0.01, stochastic_rounding=False)
    assert ours.equal(nearest)


def test_a_tensor_with_gaps_is_rounded_too(native_device):
    param = filled(native_device, sizes=(2 * SIZE,))[0][::2]
    param.grad = torch.ones_like(param)
    stepped([param])
    assert abs((1.5 - param.float()).mean() / ULP - 0.25) < 0.02


def test_what_only_torch_can_update_is_refused_before_any_update():
    params = filled("cpu", sizes=(99, 99))
    with pytest.raises(ValueError, match="stochastic_rounding does not work with capturable=True"):
        stepped([{"params": params[:1]}, {"params": params[1:], "capturable": True}], lr=1.0)
    assert (params[0] == 1.5).all()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_distributed_checkpoint_loads_in_one_process(tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    state_of = pytest.importorskip("torch.distributed.checkpoint.state_dict").get_optimizer_state_dict
    model = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    checkpoint.save(state_of(model, torch.optim.AdamW(model.parameters(), lr=0.5)), checkpoint_id=tmp_path)
    state = state_of(model, AdamW(model.parameters(), stochastic_rounding=True))
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert state["param_groups"][0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("chip", "dtype", "is_quick"),
    [("sm_90", "bf16", True), ("sm_90", "fp32", False), ("sm_80", "bf16", False)],
)
def test_only_half_precision_on_hopper_takes_the_quick_root(chip, dtype, is_quick):
    pytest.importorskip("triton", "3.6")
    launches = [each.launch for each in dry_run(find_target(chip), ["adamw"], [dtype])]
    assert {each.constants["QUICK"] for each in launches if each.kernel.__name__ == "adamw"} == {is_quick}
