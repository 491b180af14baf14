"""`kernelize(fp8=True)`. On the CPU, the GEMMs' reference stands in for a GPU's."""

import copy
import pickle

import pytest
import torch
from layers.adapters import adapted, checkpointed, tokens
from layers.batches import counts
from layers.models import causal_lm
from torch import nn

import polykernel
from polykernel.layers.linear import fp8_planning
from polykernel.measure.compare.lora import quantized
from polykernel.ops import fp8
from polykernel.ops.projection import fp8 as groups

HOPPER = polykernel.Device("cuda", polykernel.CUDAProperties(90, 90))


@pytest.fixture
def place(native_device, monkeypatch):
    """Layers of 32 by 32 are large enough, and 16 tokens are many."""
    if native_device.type == "cpu":
        monkeypatch.setattr(fp8, "has_fp8", lambda _: True)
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
    assert found and all(each.fallbacks and not each.calls for each in found)


def test_a_pickle_keeps_it_and_restore_ends_it(place):
    eager = causal_lm("llama").to(place, torch.bfloat16)
    model = pickle.loads(pickle.dumps(in_fp8(eager)))
    step(model, place)
    assert names_that_ran(model) == LARGE
    assert step(polykernel.restore(model), place)[0] == step(eager, place)[0]


@pytest.mark.parametrize("where", [None, polykernel.Device("cuda", polykernel.CUDAProperties(80, 80))])
def test_a_chip_without_fp8_is_refused(where):
    model = causal_lm("llama")
    with pytest.raises(ValueError, match=r"capability 8\.9 or more.*on (cpu|cuda with capability 80)"):
        polykernel.kernelize(model, fp8=True, device=where)
    assert not polykernel.report(model).replaced
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        polykernel.kernelize(model, fp8="yes")
