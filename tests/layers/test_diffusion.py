"""Small Flux, SD3, Wan and SDXL models and a VAE, against their untouched twins."""

import copy
import pickle
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from layers.diffusion import build, exact_convolutions, flux, sd3, sdxl, vae, wan, wan_by_token  # noqa: F401
from layers.models import twins
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import polykernel
from polykernel.runtime import backends

# The operators that one forward must call.
EXPECTED = {
    flux: {"modulate": 4, "gated_add": 3, "gated_add_modulate": 2},
    sd3: {"modulate": 8, "gated_add": 6, "gated_add_modulate": 1},
    wan: {"modulate": 3, "gated_add": 2},
    wan_by_token: {"modulate": 3, "gated_add": 2},
    sdxl: {"group_norm": 13},
    vae: {"group_norm": 16},
}
OPERATORS = {name for counts in EXPECTED.values() for name in counts}


def families(*quick):
    marked = [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in EXPECTED]
    return pytest.mark.parametrize("family", marked)


def moved(inputs, *where):
    return {name: moved(x, *where) if isinstance(x, dict) else x.to(*where) for name, x in inputs.items()}


def prepared(family, device, dtype=torch.float32):
    model, inputs = build(family, dtype)
    return *(nn.Module.to(each, dtype) for each in twins(model, device)), moved(inputs, device)


def step(model, inputs, context=nullcontext):
    """The output and the gradients."""
    with context():
        output = model(**inputs)[0]
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    found = torch.autograd.grad(output, [*trained.values()], upstream, allow_unused=True)
    return {"output": output, **dict(zip(trained, found, strict=True))}


def assert_agree(model, untouched, inputs):
    actual, expected = step(model, inputs), step(untouched, inputs)
    torch.testing.assert_close([*actual.values()], [*expected.values()], rtol=1e-3, atol=2e-4)
    assert actual["output"].stride() == expected["output"].stride()


def assert_ran(model, calls, family, times=1):
    ran = {name: count for name, count in calls.items() if name in OPERATORS}
    assert ran == {name: count * times for name, count in EXPECTED[family].items()}
    entries = [e for e in polykernel.report(model).replaced if e.kind == "modulation" or "SiLU" in e.reason]
    assert sum(entry.calls for entry in entries) == sum(ran.values())
    assert not any(entry.fallbacks for entry in entries)


@families(flux, sd3, wan, sdxl)
def test_outputs_and_gradients(native_device, calls, family):
    model, untouched, inputs = prepared(family, native_device)
    assert_agree(model, untouched, inputs)
    with torch.inference_mode():
        torch.testing.assert_close(model(**inputs)[0], untouched(**inputs)[0], rtol=1e-3, atol=2e-4)
    assert_ran(model, calls, family, times=2)


@families()
def test_in_tritons_interpreter(device, calls, family):
    if backends.forced != "triton" or device.type != "cpu":
        pytest.skip("needs Triton's interpreter")
    model, untouched, inputs = prepared(family, device)
    assert_agree(model, untouched, inputs)
    assert_ran(model, calls, family)


@pytest.mark.parametrize("autocasts", [False, True], ids=["bf16", "autocast"])
@families(wan)
def test_half_precision_errs_no_more_than_eager(native_device, calls, family, autocasts):
    def errors(found):
        assert [getattr(x, "dtype", x) for x in found.values()] == [
            getattr(x, "dtype", x) for x in eager.values()
        ]
        squares = [(x.float() - exact[name]).square().sum() for name, x in found.items() if x is not None]
        return torch.stack([squares[0], sum(squares[1:])]).sqrt()

    def context():
        return torch.autocast(native_device.type, torch.bfloat16, enabled=autocasts)

    model, untouched, inputs = prepared(family, native_device, torch.float32 if autocasts else torch.bfloat16)
    exact = step(nn.Module.float(copy.deepcopy(untouched)), moved(build(family)[1], native_device))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        eager = step(untouched, inputs, context)  # With cuDNN, torch 2.11 gets Flux's gradients wrong.
    assert (errors(step(model, inputs, context)) <= 1.5 * errors(eager)).all()
    assert_ran(model, calls, family)


@pytest.mark.parametrize("family", [sdxl, pytest.param(vae, marks=pytest.mark.slow)])
def test_channels_last(native_device, calls, family):
    model, untouched, inputs = prepared(family, native_device)
    assert_agree(*(each.to(memory_format=torch.channels_last) for each in (model, untouched)), inputs)
    assert_ran(model, calls, family)


def test_the_norms_of_queries_and_keys_are_found(native_device):
    model, _, inputs = prepared(sd3, native_device)
    step(model, inputs)
    norms = [entry for entry in polykernel.report(model).replaced if entry.kind == "rms_norm"]
    assert Counter(entry.calls for entry in norms) == {1: 10}


@families(flux)
def test_checkpointing(native_device, calls, family):
    model, untouched, inputs = prepared(family, native_device)
    model.enable_gradient_checkpointing()
    assert_agree(model, untouched, inputs)
    assert all(calls[name] > count for name, count in EXPECTED[family].items() if name != "gated_add")


@pytest.mark.slow
@pytest.mark.parametrize("family", [flux, sd3, wan, sdxl])
def test_lora(native_device, calls, family):
    peft = pytest.importorskip("peft")
    model, inputs = build(family)
    config = peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    model, untouched = twins(peft.inject_adapter_in_model(config, model), native_device)
    assert_agree(model, untouched, moved(inputs, native_device))
    assert_ran(model, calls, family)


@pytest.mark.slow
@pytest.mark.parametrize("family", [flux, wan, sdxl])
def test_copies_compile_and_export(native_device, family):
    model, untouched, inputs = prepared(family, native_device)
    assert_agree(pickle.loads(pickle.dumps(model)), untouched, inputs)
    torch.compiler.reset()
    assert_agree(torch.compile(model, fullgraph=True, backend="aot_eager"), untouched, inputs)
    inputs["return_dict"] = False
    exported = torch.export.export(model, (), inputs).module()
    torch.testing.assert_close(exported(**inputs), untouched(**inputs), rtol=1e-3, atol=2e-4)
