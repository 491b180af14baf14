"""Models with causal convolutions, delta rules and Mamba 2 scans, against the untouched ones."""

import copy
import inspect
import json
import pickle
import runpy
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from architectures.cases import CASES
from architectures.sweep import _perturbed
from layers.adapters import adapted, checkpointed
from layers.batches import counts
from layers.generating import cache_of, generated
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

import polykernel
from polykernel import ops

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
    *(pytest.param(each, marks=pytest.mark.slow) for each in ("kimi_linear", "inkling2_text")),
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


@pytest.mark.parametrize("name", [*WHOLE[:6], "lfm2_moe"])
def test_captured_steps_leave_the_cache_as_the_models_own(place, name):
    models, found = [each.eval() for each in twins(name, place)], []
    for model in models:
        first = generated(model)  # It traces.
        stops = [int(first.sequences[0, -9]), int(first.sequences[1, -6])]  # One step is launched in vain.
        output = generated(model, eos_token_id=stops, pad_token_id=0)
        layers = [each for each in cache_of(output).layers if hasattr(each, "conv_states")]
        found.append((first.scores, output.scores, [(x.conv_states, x.recurrent_states) for x in layers]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-4)
    assert counts(models[0], "decoding") == (2, 0)


LENGTHS = 8, 1, 12


def flattened(device, *, has_bounds):
    rows = [{"input_ids": each.tolist()} for each in tokens("cpu")[0].split(LENGTHS)]
    flags = {"return_flash_attn_kwargs": has_bounds, "return_seq_idx": has_bounds}
    batch = transformers.DataCollatorWithFlattening(**flags)(rows)
    del batch["labels"]
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}


def logits_and_gradients(model, *batches):
    model.zero_grad()
    logits = torch.cat([model(**batch, use_cache=False).logits.flatten(0, 1) for batch in batches])
    logits.sin().mean().backward()
    return logits, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_equals_its_documents(model, eager, batch):
    ids, starts = (batch[name].flatten() for name in ("input_ids", "position_ids"))
    documents = ids.tensor_split((starts == 0).nonzero()[1:, 0].tolist())
    expected = logits_and_gradients(eager, *({"input_ids": each[None]} for each in documents))
    torch.testing.assert_close(logits_and_gradients(model, batch), expected, rtol=2e-3, atol=2e-4)


def two_packed_rows(device):
    columns = torch.arange(21, device=device)
    return {"input_ids": tokens(device), "position_ids": torch.stack([columns % 13, columns % 10])}


@pytest.mark.parametrize("has_bounds", [True, False])
@pytest.mark.parametrize("name", ["lfm2_moe", "jamba", "bamba", *WHOLE, *PARTLY])
def test_a_packed_batch_equals_its_documents(native_device, name, has_bounds):
    model, eager = (each.train() for each in twins(name, native_device))
    assert_equals_its_documents(model, eager, flattened(native_device, has_bounds=has_bounds))


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("name", ["qwen3_5_text", "bamba"])
def test_several_packed_rows_take_one_call(native_device, name, reentrant):
    model, eager = (each.train() for each in twins(name, native_device))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_equals_its_documents(model, eager, two_packed_rows(native_device))
    assert {each.calls for each in entries(model)} == {1 if reentrant is None else 2}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_inside_a_layer(native_device, reentrant):
    model, eager = (each.train() for each in twins("zamba2", native_device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_equals_its_documents(model, eager, two_packed_rows(native_device))


@pytest.mark.parametrize("kind", [*CheckpointImpl])
def test_a_checkpoint_round_a_mixer(native_device, kind):
    model, eager = (each.train() for each in twins("qwen3_5_text", native_device))
    for layer in (model.model.layers[0], eager.model.layers[0]):
        layer.linear_attn = checkpoint_wrapper(layer.linear_attn, kind)
    assert_equals_its_documents(model, eager, two_packed_rows(native_device))
    assert_padded_alike((model, eager), use_cache=False)


def test_hooks_see_the_rows_of_a_packed_batch(native_device):
    (model, eager), shapes = twins("qwen3_5_text", native_device), []
    model.model.layers[0].linear_attn.out_proj.register_forward_hook(
        lambda _, x, y: shapes.append(y.shape[:2])
    )
    batch = two_packed_rows(native_device) | {"cu_seq_lens_q": torch.tensor([0, 13, 21, 31, 41, 42])}
    assert_equals_its_documents(model, eager, batch)
    assert shapes == [(2, 21)]


@pytest.mark.parametrize("change", [{"use_cache": True}, {"position_ids": None}])
def test_bounds_that_attention_ignores_are_taken_as_untouched(native_device, change):
    batch = flattened(native_device, has_bounds=True) | {"use_cache": False} | change
    model, eager = twins("qwen3_5_text", native_device)
    try:
        expected = eager(**batch).logits
    except ValueError:
        with pytest.raises(ValueError, match="packed sequences"):
            model(**batch)
    else:
        torch.testing.assert_close(model(**batch).logits, expected, rtol=1e-3, atol=1e-4)


def test_positions_separate_nothing_where_attention_ignores_them(native_device):
    batch, models = two_packed_rows(native_device), twins("qwen3_5_text", native_device)
    for options in ({"use_cache": True}, {"use_cache": False, "attention_mask": batch["input_ids"] > 0}):
        ours, theirs = (each.eval()(**batch, **options).logits for each in models)
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def right_padded(device):
    """With a hole and pads on the left too, which must stay."""
    mask = torch.tensor([[1] * 21, [0] * 3 + [1] * 5 + [0] * 2 + [1] * 2 + [0] * 9, [1] * 4 + [0] * 17])
    ids = tokens(device, 3)
    return {
        "input_ids": ids,
        "attention_mask": mask.to(device),
        "labels": ids.masked_fill(mask.to(device) == 0, -100),
    }


def assert_padded_alike(models, **options):
    found = []
    for model in models:
        (loss := model.train()(**right_padded(model.device), **options).loss).backward()
        found.append((loss, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}))
    torch.testing.assert_close(*found, rtol=2e-3, atol=2e-4)
    report = polykernel.report(models[0])
    return next(each for each in (*report.replaced, *report.skipped) if each.kind == "padding")


@pytest.mark.parametrize("name", [*WHOLE[:4], pytest.param("falcon_h1", marks=pytest.mark.slow)])
def test_the_pads_on_the_right_are_dropped(native_device, name):
    assert assert_padded_alike(twins(name, native_device), use_cache=False).calls == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_pads_are_dropped_with_lora_under_checkpointing(native_device, reentrant):
    for each in (models := twins("qwen3_5_text", native_device, lora=True)):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_padded_alike(models).calls == 1


def test_pads_stay_for_a_scan_that_is_written_out(native_device):
    padding = assert_padded_alike(twins("minimax", native_device), use_cache=False)
    assert not padding.calls and "layers.1 has no attention" in padding.reason


def test_pads_stay_for_a_cache(native_device):
    (reason,) = assert_padded_alike(twins("qwen3_5_text", native_device)).fallbacks
    assert "use_cache=False" in reason


@pytest.mark.parametrize("patched", ["causal_conv1d_fn", "causal_conv1d_forward", "forward"])
def test_documents_stay_apart_after_a_patch(native_device, monkeypatch, patched):
    model, eager = twins("qwen3_5_text", native_device)
    assert assert_padded_alike((model, eager), use_cache=False).calls == 1
    home = sys.modules[type(eager).__module__]
    if patched == "forward":  # In place, as autoreload does.
        forward = inspect.unwrap(home.Qwen3_5GatedDeltaNet.forward)
        monkeypatch.setattr(forward, "__code__", forward.__code__.replace(co_name="reloaded"))
    elif original := getattr(home, patched, None):
        monkeypatch.setattr(home, patched, lambda *args, **kwargs: 2 * original(*args, **kwargs))
        assert_equals_its_documents(model, eager, two_packed_rows(native_device))
    assert_padded_alike((model, eager), use_cache=False)


@pytest.mark.parametrize("name", WHOLE[:2])
def test_backward_convolves_again_and_can_run_twice(native_device, monkeypatch, name):
    made, convolve, found = [], ops.causal_conv1d, []

    def watched(*args, **kwargs):
        made.append(weakref.ref((result := convolve(*args, **kwargs)).untyped_storage()))
        return result

    models, ids = twins(name, native_device), tokens(native_device)
    monkeypatch.setattr(ops, "causal_conv1d", watched)
    for model in models:
        loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
        assert made and not any(each() is not None for each in made)
        for _ in range(2):
            loss.backward(retain_graph=True)
        found.append({name: x.grad for name, x in model.named_parameters()})
    torch.testing.assert_close(*found, rtol=2e-3, atol=2e-4)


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


@pytest.mark.slow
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
    # The compiler has left names such as `__import_polykernel_dot_ops_dot_scan` in the model's module.
    assert assert_padded_alike(twins("qwen3_5_text", native_device), use_cache=False).calls == 1


def test_a_trace(native_device):
    (model, eager), ids = twins("qwen3_5_text", native_device), tokens(native_device)
    model.requires_grad_(False)
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(
            lambda ids: model(input_ids=ids, use_cache=False).logits, ids, check_trace=False
        )
    torch.testing.assert_close(traced(ids), eager(input_ids=ids).logits, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_compiled_code_keeps_documents_apart(native_device, whole):
    model, eager = (each.eval() for each in twins("qwen3_5_text", native_device))
    for each in [model.model] if whole else model.model.layers:
        each.compile(backend="aot_eager", fullgraph=True)
    batch = two_packed_rows(native_device)
    torch._dynamo.maybe_mark_dynamic(
        batch["input_ids"], 1
    )  # As after other lengths; the positions' is fixed.
    with warnings.catch_warnings(action="ignore"):
        assert_equals_its_documents(model, eager, batch)


@pytest.mark.slow
def test_the_benchmark(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr("sys.argv", ["hybrids.py", str(output := tmp_path / "results.json"), "--tiny"])
    runpy.run_path(str(folder / "hybrids.py"))["main"]()
    ours, eager = json.loads(output.read_bytes())["step"].values()
    assert ours["loss"] == pytest.approx(eager["loss"], rel=1e-2)
