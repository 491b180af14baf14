"""For the tests of `generate`: a kernelized model and an untouched twin, and how they are compared."""

import copy

import pytest
import torch
from layers.adapters import adapted
from layers.models import causal_lm

import polykernel

transformers = pytest.importorskip("transformers")
NEW = 18


def twins(device, model_type="llama", lora=False, **options):
    torch.manual_seed(0)
    eager = causal_lm(model_type, initializer_range=0.2, **options).to(device)
    eager = (adapted(eager) if lora else eager).eval()
    return polykernel.kernelize(copy.deepcopy(eager)), eager


def prompt(device, rows=2, length=7):
    ids = torch.randint(3, 64, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) >= 2 * torch.arange(rows)[:, None] % length
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generated(model, rows=2, length=7, **options):
    torch.manual_seed(3)
    usual = {
        "max_new_tokens": NEW,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    return model.generate(**prompt(model.device, rows, length) | usual | options)


def cache_of(output):
    return next(each for each in output.values() if isinstance(each, transformers.Cache))


def assert_same(ours, theirs):
    assert (
        ours.sequences.equal(theirs.sequences)
        and cache_of(ours).get_seq_length() == cache_of(theirs).get_seq_length()
    )
    # A pad on the left sees no key, and what it then stores is never read.
    states = ([(x.keys[:1], x.values[:1]) for x in cache_of(each).layers] for each in (ours, theirs))
    torch.testing.assert_close(
        (ours.scores, next(states)), (theirs.scores, next(states)), rtol=1e-3, atol=2e-4
    )


def assert_agree(models, **options):
    assert_same(*(generated(model, **options) for model in models))


def programs(model):
    versions = getattr(model, "get_base_model", lambda: model)()._polykernel.resources["decoding"].versions
    steps = (known.traced for version in versions for known in version.forms.values())
    return [program for step in steps for program in getattr(step, "programs", {}).values()]
