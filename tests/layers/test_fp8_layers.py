"""`kernelize(fp8=True)`. On the CPU, the GEMMs' reference stands in for a GPU's."""

import copy
import pickle

import pytest
import torch
from layers.adapters import adapted, checkpointed, tokens
from layers.batches import counts
from layers.models import causal_lm
from torch import nn
from torch.utils.checkpoint import checkpoint

import polykernel
from polykernel.layers.buckets import REPEATS
from polykernel.layers.linear import fp8_planning, tiles
from polykernel.layers.stack import capture, replays
from polykernel.measure.compare.lora import quantized
from polykernel.ops import fp8
from polykernel.ops.activation.gating import SPLIT
from polykernel.ops.lora import Adapter
from polykernel.ops.projection import fp8 as groups
from polykernel.ops.projection.core import Group, Linear
from polykernel.ops.projection.grouped import project_group
from polykernel.ops.projection.grouped_mlp import Mlp, run_mlp

HOPPER = polykernel.Device("cuda", polykernel.CUDAProperties(90, 90))


@pytest.fixture
def place(native_device, monkeypatch):
    """Layers of 32 by 32 are large enough, and 16 tokens are many."""
    if native_device.type == "cpu":
        monkeypatch.setattr(fp8, "has_fp8", bool)  # A function from here would keep layers from graphs.
    elif not fp8.has_fp8(native_device):
        pytest.skip("needs a GPU with FP8")
    monkeypatch.setattr(fp8_planning, "LEAST_RATIO", 16)
    monkeypatch.setattr(groups, "LEAST_ROWS", 16)
    return native_device


def in_fp8(model, **options):
    return polykernel.kernelize(copy.deepcopy(model), fp8=True, device=HOPPER, **options)


def entries(model):
    report = polykernel.report(model)
    return {each.path: each for each in (*report.replaced, *report.skipped) if each.kind == "fp8"}


def names_that_ran(model):
    assert not any(each.fallbacks for each in entries(model).values())
    return {
        path.removesuffix(".base_layer").split(".")[-1] for path, each in entries(model).items() if each.calls
    }


def step(model, device, autocasts=False, length=19):
    with torch.autocast(device.type, torch.bfloat16, enabled=autocasts):
        loss = model.train()(**tokens(device, length=length)).loss
    trained = [each for each in model.parameters() if each.requires_grad]
    loss.backward()
    return loss.item(), [each.grad for each in trained]


def assert_close(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], rel=5e-3)
    errors = [(x.float() - y).norm() / y.float().norm() for x, y in zip(ours[1], theirs[1], strict=True)]
    assert 0.03 < max(errors) < 0.2
    assert [each.dtype for each in ours[1]] == [each.dtype for each in theirs[1]]


LARGE = {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def test_numbers_that_fp8_holds_give_exact_results(place):
    eager = nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 8)).to(place, torch.bfloat16)
    for each in eager.parameters():
        each.data = torch.randint_like(each, -2, 3)
    x, grad = (torch.randint(-2, 3, (3, 7, width)).to(place, torch.bfloat16) for width in (32, 48))
    found = []
    for layer in ((model := in_fp8(eager))[0], eager[0]):
        output = layer(x.requires_grad_())
        found.append((output, torch.autograd.grad(output, [x, *layer.parameters()], grad)))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert names_that_ran(model) == {"0"}


def two_layers(device):
    return nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)).to(device, torch.bfloat16)


def fused_step(weight):
    weight.grad = torch.randn_like(weight)
    torch.optim.AdamW([weight], lr=10, fused=True).step()


@pytest.mark.parametrize(
    ("change", "is_checkpointed"),
    [
        (lambda weight: weight.detach().mul_(100), True),
        # Autograd does not see the rest.
        (lambda weight: weight.data.mul_(100), False),
        (lambda weight: weight.data.mul_(1e-7), False),
        (fused_step, False),
    ],
    ids=["in_place", "grown", "shrunk", "fused_step"],
)
def test_backward_takes_a_changed_weight_as_it_is_now(place, change, is_checkpointed):
    layer, (x, grad) = in_fp8(two_layers(place))[0], torch.randn(2, 20, 32).to(place, torch.bfloat16)
    x.requires_grad_()
    output = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
    change(layer.weight)
    output.backward(grad)
    exact = grad.float() @ layer.weight.float()
    assert 0.01 < (x.grad - exact).norm() / exact.norm() < 0.06  # bf16 would err less.


def test_a_layer_may_be_frozen_between_forward_and_backward(place):
    eager, x = two_layers(place), torch.randn(20, 32).to(place, torch.bfloat16).requires_grad_()
    found = []
    for model in (in_fp8(eager), eager):
        x.grad, loss = None, model(x).sum()
        model.requires_grad_(False)
        loss.backward()
        found.append(x.grad)
    assert (found[0] - found[1]).norm() < 0.1 * found[1].norm()


def test_a_bias_alone_does_not_keep_the_input(place):
    layer = in_fp8(two_layers(place))[0]
    layer.weight.requires_grad_(False)
    assert layer(torch.ones(20, 32).to(layer.weight)).grad_fn.saved_tensors == (None,)


@pytest.mark.parametrize("trained", ["gate_proj", "up_proj", "down_proj", "proj.bias"])
def test_a_subset_trains(place, trained):
    eager = causal_lm("llama", mlp_bias=True).to(place, torch.bfloat16)
    for name, each in eager.named_parameters():
        each.requires_grad_(trained in name)
    assert_close(step(in_fp8(eager), place), step(eager, place))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("ranks", [(4, 4), (4, 2), (0, 4)])
def test_adapters_add_to_exact_products(device, ranks, dropout, monkeypatch):
    if device.type != "cpu" and not fp8.has_fp8(device):
        pytest.skip("needs a GPU with FP8")
    monkeypatch.setattr(groups, "LEAST_ROWS", 16)

    def numbers(*shape):
        return (torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.4)).to(device, torch.bfloat16)

    def layer(rank):
        adapter = Adapter(numbers(rank, 32).requires_grad_(), numbers(16, rank), numbers(16), 2.0, dropout)
        return Linear(numbers(16, 32), numbers(16), (adapter,) if rank else ())

    layers, x, grads = [*map(layer, ranks)], numbers(17, 32).requires_grad_(), [*numbers(2, 17, 16)]
    found = []
    for group in (groups.Fp8Group(layers, device, [True, False]), Group(layers, torch.bfloat16, device)):
        torch.manual_seed(1)
        outputs = project_group(group, x)
        found.append((outputs, torch.autograd.grad(outputs, [x, layers[1].adapters[0].down], grads)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("tile", [0, 16])
def test_an_mlp_gives_the_numbers_of_its_parts(device, tile, monkeypatch):
    if device.type != "cpu" and not fp8.has_fp8(device):
        pytest.skip("needs a GPU with FP8")
    monkeypatch.setattr(groups, "LEAST_ROWS", 16)
    x, *tensors = (torch.randn(shape).to(device, torch.bfloat16) for shape in ((32, 16), *[(16, 16), 16] * 3))
    layers = [*map(Linear, tensors[::2], tensors[1::2])]
    first, last = (groups.Fp8Group(each, device, [True] * len(each)) for each in (layers[:2], layers[2:]))
    expected = project_group(last, SPLIT["silu"](*project_group(first, x)))[0]
    monkeypatch.setattr(last, "write", None)
    assert run_mlp(Mlp(first, SPLIT["silu"], last, tile), x).equal(expected)


@pytest.mark.parametrize("way", ["bf16", "autocast", "checkpoints", "reentrant", "tiles"])
def test_full_training(place, way):
    eager = causal_lm("llama", attention_bias=True).to(
        place, torch.float32 if way == "autocast" else torch.bfloat16
    )
    for each in eager.model.layers:  # The gradient of a key's bias is nearly zero.
        each.self_attn.k_proj.bias = None
    model = in_fp8(eager, offload=way == "tiles" or None)
    if way in ("checkpoints", "reentrant"):
        checkpointed(model, way == "reentrant")
    assert_close(*(step(each, place, way == "autocast") for each in (model, eager)))
    assert names_that_ran(model) == LARGE
    assert "head" in entries(model)["lm_head"].reason
    assert "too small" in entries(model)["model.layers.0.self_attn.k_proj"].reason


@pytest.mark.parametrize("first", ["peft", "kernelize"])
@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "up_proj"]])
def test_frozen_bases_of_adapters(place, first, targets):
    base, options = (
        causal_lm("llama").to(place, torch.bfloat16),
        {"target_modules": targets, "lora_alpha": 0.1},
    )
    eager = adapted(copy.deepcopy(base), **options)
    model = in_fp8(eager) if first == "peft" else adapted(in_fp8(base), **options)
    assert_close(step(model, place), step(eager, place))
    assert names_that_ran(model) == LARGE


def test_the_bases_keep_it_under_dora_and_after_a_merge(place):
    model = in_fp8(adapted(causal_lm("llama").to(place, torch.bfloat16), use_dora=True))
    step(model, place)
    assert names_that_ran(model) == LARGE
    before = entries(model := model.merge_and_unload())["model.layers.0.mlp.up_proj"].calls
    model(**tokens(place, length=19))
    assert entries(model)["model.layers.0.mlp.up_proj"].calls == before + 1


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_that_is_not_the_last_layer(place, is_tied):
    sizes = {"head": 64, "inner": 64 if is_tied else 32, "last": 32}
    parts = nn.ModuleDict({name: nn.Linear(32, size) for name, size in sizes.items()})
    parts.embedding = nn.Embedding(64, 32)
    if is_tied:
        parts.head.weight = parts.embedding.weight
    assert [path for path, each in entries(in_fp8(parts)).items() if each.backend] == ["inner"]


@pytest.mark.slow
def test_a_base_of_four_bits(place):
    pytest.importorskip("bitsandbytes")
    base = causal_lm("llama", hidden_size=64, intermediate_size=128).to(place, torch.bfloat16)
    model = in_fp8(eager := adapted(quantized(base), lora_alpha=0.1))
    assert_close(step(model, place), step(eager, place))
    assert names_that_ran(model) == LARGE


def test_a_padded_batch_and_generate(place):
    model = in_fp8(eager := causal_lm("llama").to(place, torch.bfloat16))
    batch = tokens(place, length=19)
    mask = torch.arange(19, device=place) < torch.tensor([[19], [9]], device=place)
    batch |= {"attention_mask": mask.long(), "labels": batch["labels"].masked_fill(~mask, -100)}
    assert model(**batch).loss.item() == pytest.approx(eager(**batch).loss.item(), rel=5e-3)
    assert names_that_ran(model) == LARGE and counts(model, "padding") == (1, 0)
    prompt = batch["input_ids"][:1, :5]
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    found = (each.eval().generate(prompt, **options).logits[0] for each in (model, eager))
    torch.testing.assert_close(*found, rtol=0, atol=4e-3)


@pytest.mark.parametrize(("dtype", "length"), [(torch.bfloat16, 7), (torch.float32, 19)])
def test_other_calls_stay_as_they_were(place, dtype, length):
    plain = polykernel.kernelize(causal_lm("llama").to(place, dtype))
    model = in_fp8(plain)
    ours, theirs = (step(each, place, length=length) for each in (model, plain))
    assert all((x - y).norm() < 0.02 * y.norm() for x, y in zip(ours[1], theirs[1], strict=True))
    found = [each for each in entries(model).values() if each.backend]
    reason = "it had too few tokens to gain" if length == 7 else "it does not compute in bf16"
    assert found and all(each.fallbacks == {reason: 1} and not each.calls for each in found)


def test_an_mlp_in_another_dtype_saves_no_product(place):
    mlp = in_fp8(causal_lm("llama").to(place)).model.layers[0].mlp
    output = mlp(torch.randn(19, 32, device=place))
    assert sorted(each.shape[-1] for each in output.grad_fn.saved_tensors) == [32, 48, 48]


def test_the_report_tells_of_small_tiles_and_of_compiled_calls(place, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 48 * 128)
    monkeypatch.setattr(groups, "LEAST_ROWS", 200)
    mlp = in_fp8(causal_lm("llama").to(place, torch.bfloat16), offload=True).model.layers[0].mlp
    mlp(torch.ones(256, 32).to(place, torch.bfloat16))
    assert all(each.fallbacks and not each.calls for each in entries(mlp).values())
    model = in_fp8(two_layers(place))
    torch.compile(model, backend="eager", fullgraph=True)(torch.ones(256, 32).to(model[0].weight))
    assert "compiled code does not use FP8" in entries(model)["0"].reason


def test_layers_too_large_for_graphs_in_bf16_get_them(place, graph_device, monkeypatch):
    monkeypatch.setattr(replays, "_MOST_WORK", 2**16)
    eager = checkpointed(adapted(causal_lm("llama").to(place, torch.bfloat16), lora_alpha=0.1))
    found = []
    for each in (model := in_fp8(eager), plain := polykernel.kernelize(eager)):
        for _ in range(REPEATS + 1):
            each.zero_grad()
            found.append(step(each, place))
    assert counts(model, "cuda_graph") == (1, 0)
    assert all(each.kind != "cuda_graph" for each in polykernel.report(plain).replaced)
    if place.type != "cpu":  # The CPU's tape is a dispatch mode, and so records bf16.
        torch.testing.assert_close(found[REPEATS], found[0], rtol=1e-2, atol=1e-6)
        assert names_that_ran(model) == LARGE


def test_gradients_too_large_for_graphs_cost_no_rehearsal(place, graph_device, monkeypatch):
    monkeypatch.setattr(capture, "free_bytes", lambda _: 0)
    monkeypatch.setattr(capture, "_rehearse", None)
    model = in_fp8(causal_lm("llama").to(place, torch.bfloat16))
    for _ in range(REPEATS + 1):
        step(model, place)
    assert "too much of the free memory" in str(polykernel.report(model))


def test_a_pickle_keeps_it_and_restore_ends_it(place):
    eager = causal_lm("llama").to(place, torch.bfloat16)
    model = pickle.loads(pickle.dumps(in_fp8(eager)))
    step(model, place)
    assert names_that_ran(model) == LARGE
    assert entries(pickle.loads(pickle.dumps(model.model.layers[0])))["mlp.down_proj"].backend
    assert step(polykernel.restore(model), place)[0] == step(eager, place)[0]


@pytest.mark.parametrize(
    ("where", "end"),
    [
        (None, "on cpu. If the model moves to one later, pass device='cuda'"),
        (polykernel.Device("cuda", polykernel.CUDAProperties(80, 80)), "on cuda with capability 80"),
        ("cuda", "torch finds no GPU"),
    ],
)
def test_a_chip_without_fp8_is_refused(where, end, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = causal_lm("llama")
    with pytest.raises(ValueError, match=rf"capability 8\.9 or more.*{end}$"):
        polykernel.kernelize(model, fp8=True, device=where)
    assert not polykernel.report(model).replaced
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        polykernel.kernelize(model, fp8="yes")


def test_each_mlps_activation_is_cast_with_it(place, monkeypatch):
    calls, for_gated = [], fp8.for_gated
    monkeypatch.setattr(fp8, "for_gated", lambda *args: calls.append(args[0]) or for_gated(*args))
    eager = causal_lm("llama").to(place, torch.bfloat16)
    assert_close(step(in_fp8(eager), place), step(eager, place))
    assert calls == [SPLIT["silu"]] * 2
