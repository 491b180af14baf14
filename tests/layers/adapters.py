"""Models with LoRA adapters."""

import copy
import warnings

import pytest
import torch

import polykernel


def tokens(device, rows=2, length=9):
    ids = torch.randint(3, 64, (rows, length), generator=torch.Generator().manual_seed(2)).to(device)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of GPT-2's transposed weights, and of biases.
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).train()


def lora_twins(base, device, *, first="peft", offload=None, **options):
    """Kernelized, and untouched."""
    eager = adapted(copy.deepcopy(base.to(device)), **options)
    if first == "peft":
        return polykernel.kernelize(copy.deepcopy(eager), offload=offload), eager
    return adapted(polykernel.kernelize(base, offload=offload), **options), eager


def checkpointed(model, reentrant=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model


def linear_entries(model):
    found = polykernel.report(model)
    return [each for each in (*found.replaced, *found.skipped) if each.kind == "linear"]


def assert_all_fused(model):
    entries = linear_entries(model)
    assert entries and all(each.calls and not each.fallbacks for each in entries), polykernel.report(model)
