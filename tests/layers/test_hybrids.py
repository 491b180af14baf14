"""Models with causal convolutions, delta rules and Mamba 2 scans, against the untouched ones."""

import copy
import pickle
import sys
import warnings

import pytest
import torch
from architectures.cases import CASES
from architectures.sweep import _perturbed
from layers.adapters import adapted, checkpointed

import polykernel

transformers = pytest.importorskip("transformers")
BOTH = {"causal_conv", "linear_attention"}
SLOW = (
    "qwen3_next",
    "olmo_hybrid",
    "nemotron_h",
    "falcon_h1",
    "granitemoehybrid",
    "zamba2",
    "qwen4_text",
    "lara_mini",
)
WHOLE = ["qwen3_5_text", "mamba2", *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)]
# With a scan or a convolution that is not ours.
PARTLY = [
    "zamba",
    *(pytest.param(each, marks=pytest.mark.slow) for each in ("kimi_linear", "inkling2_text", "mamba")),
]


def twins(name, device, lora=False):
    if name not in CASES:
        pytest.skip("this release of transformers lacks it")
    eager = _perturbed(CASES[name]).to(device)
    eager = adapted(eager) if lora else eager
    return polykernel.kernelize(copy.deepcopy(eager)), eager


def tokens(device, rows=2, length=21):
    return torch.randint(5, 60, (rows, length), generator=torch.Generator().manual_seed(0)).to(device)


def entries(model):
    return [each for each in polykernel.report(model).replaced if each.kind in BOTH]


def assert_ran(model, kinds=BOTH):
    assert {each.kind for each in entries(model) if each.calls and not each.fallbacks} == kinds, entries(
        model
    )


def assert_trains_alike(models, **inputs):
    ids, found = tokens(models[0].device), []
    for model in models:
        (loss := model.train()(input_ids=ids, labels=ids, use_cache=False, **inputs).loss).backward()
        found.append((loss, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}))
    torch.testing.assert_close(*found, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", WHOLE)
def test_training_with_padding(device, name):
    mask = (torch.arange(21) >= torch.tensor([[0], [6]])).long().to(device)
    assert_trains_alike(models := twins(name, device), attention_mask=mask)
    assert_ran(models[0])


def test_lora_under_checkpointing(native_device):
    assert_trains_alike(models := [*map(checkpointed, twins("qwen3_5_text", native_device, lora=True))])
    assert_ran(models[0])


@pytest.mark.parametrize("name", WHOLE)
def test_decoding(device, name):
    options = {
        "max_new_tokens": 4,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    models = twins(name, device)
    ours, theirs = (each.eval().generate(tokens(device, length=6), **options) for each in models)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-4)
    assert_ran(models[0])


def packed(model, lengths=(8, 1, 12)):
    rows = [{"input_ids": each.tolist()} for each in tokens("cpu")[0].split(lengths)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    batch = {
        name: x.to(model.device) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"
    }
    return model.eval()(**batch, use_cache=False).logits


@pytest.mark.parametrize("name", [WHOLE[0], "lfm2_moe", *WHOLE[2:]])
def test_a_packed_batch_equals_its_documents(native_device, name):
    model, eager = twins(name, native_device)
    alone = [
        eager.eval()(input_ids=each, use_cache=False).logits
        for each in tokens(native_device, 1).split((8, 1, 12), 1)
    ]
    torch.testing.assert_close(packed(model), torch.cat(alone, 1), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", PARTLY)
def test_a_model_with_other_recurrences_takes_a_packed_batch_as_untouched(native_device, name):
    model, eager = twins(name, native_device)
    try:
        expected = packed(eager)
    except ValueError:
        with pytest.raises(ValueError, match="packed sequences"):
            packed(model)
    else:
        torch.testing.assert_close(packed(model), expected, rtol=1e-3, atol=1e-4)
    assert_trains_alike((model, eager))


def test_a_state_beyond_fp16s_range(native_device):
    from polykernel.layers.recurrent import stand_ins

    x, one = (
        torch.full((1, 200, 1, 1), 1000.0, device=native_device).half(),
        torch.ones(1, device=native_device),
    )
    ones = torch.ones_like(x)
    assert stand_ins.scan(x, ones[..., 0], 0 * one, ones, ones, 64).flatten()[-1].item() == 200_000


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_patched_function_runs(native_device, monkeypatch, when):
    model, eager = twins("qwen3_5_text", native_device)
    home = sys.modules[type(eager).__module__]

    def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, **kwargs):
        return hidden_states.tanh() * weight[:, :1]

    monkeypatch.setattr(home, "causal_conv1d_fn", causal_conv1d_fn)
    model = polykernel.kernelize(copy.deepcopy(eager)) if when == "before" else model
    assert_trains_alike((model, eager))
    assert_ran(model, {"linear_attention"})


def test_pickles_and_compiles(native_device):
    model, eager = twins("qwen3_5_text", native_device)
    assert_trains_alike((loaded := pickle.loads(pickle.dumps(model)), eager))
    assert_ran(loaded)
    graphs, ids = [], tokens(native_device)
    compiled = torch.compile(
        model.model, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True
    )
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = (each(input_ids=ids, use_cache=False)[0] for each in (compiled, eager.model))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert "linear_attention" in graphs[0] and "causal_conv1d" in graphs[0]
