"""Layers as CUDA graphs."""

import copy
import gc
import pickle
import warnings
import weakref
from contextlib import ExitStack

import pytest
import torch
from layers.adapters import adapted, checkpointed, tokens
from layers.batches import assert_close, assert_same_step, counts, entry, padded, stepped
from layers.models import causal_lm
from torch import nn
from torch.utils import _pytree

import polykernel
from polykernel.layers.buckets import REPEATS
from polykernel.layers.stack import capture, cuda

transformers = pytest.importorskip("transformers")
llama = transformers.models.llama.modeling_llama


def captured(device, *, lora=False, checkpoints=False, model_type="llama", **options):
    """A model whose next call is replayed, and its untouched twin."""
    eager = causal_lm(model_type, layers=3).to(device).train()
    eager = adapted(eager, **options) if lora else eager
    models = polykernel.kernelize(copy.deepcopy(eager)), eager
    for model in models if checkpoints else ():
        checkpointed(model)
    for _ in range(REPEATS):
        stepped(models[0], tokens(device))
    return models


def graphs_of(model, device):
    """A weak reference, after one more step."""
    stepped(model, tokens(device))
    return weakref.ref(model.model._polykernel.resources["cuda_graph"].graphs[0])


def other_tokens(device, seed):
    ids = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def layer(model):
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList))[1]


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(("model_type", "lora"), [("llama", True), ("qwen3", False), ("gemma2", False)])
def test_training_agrees(graph_device, model_type, lora, checkpoints):
    models = captured(graph_device, lora=lora, checkpoints=checkpoints, model_type=model_type)
    before = counts(models[0], "rms_norm")[0]
    for seed in range(3):
        assert_same_step(models, other_tokens(graph_device, seed))
        for model in models:
            torch.optim.SGD(model.parameters(), 0.1).step()
    assert counts(models[0], "cuda_graph") == (3, 0), entry(models[0], "cuda_graph")
    assert counts(models[0], "rms_norm")[0] >= before + 3


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_replay_gives_the_same_numbers_with_dropout_and_autocast(graph_device, checkpoints, monkeypatch):
    model, _ = captured(graph_device, lora=True, checkpoints=checkpoints, lora_dropout=0.3)

    def step():
        with torch.autocast(graph_device.type, torch.bfloat16):
            torch.manual_seed(5)
            loss = model(**tokens(graph_device)).loss + model(**tokens(graph_device)).loss * 2
        model.zero_grad()
        loss.backward()
        return loss, gradients(model), torch.rand(3, device=graph_device)

    expected = step()
    for _ in range(2 * REPEATS + 1):
        found = step()
    assert counts(model, "cuda_graph")[0] >= 2
    tolerance = 0.02 if graph_device.type == "cpu" else 1e-6  # The tape has the reference's rounding.
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_several_forwards_and_backwards_in_any_order(graph_device, checkpoints):
    results = []
    for model in (models := captured(graph_device, checkpoints=checkpoints)):
        model.zero_grad()
        first, second, third = (model(**other_tokens(graph_device, seed)).loss for seed in range(3))
        first.backward(retain_graph=True)
        (second + 2 * first).backward()
        model(**other_tokens(graph_device, 7))
        third.backward()
        results.append(gradients(model))
    assert_close(*results)
    assert counts(models[0], "cuda_graph") == (4, 0)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_other_positions_in_each_call(graph_device, checkpoints):
    """The graphs load the rotary tables only when they are not those of the last replay."""
    results = []
    for model in (models := captured(graph_device, checkpoints=checkpoints)):
        rotary = model.model.rotary_emb
        model.zero_grad()
        first = model(**tokens(graph_device)).loss
        rotary.inv_freq = rotary.inv_freq * 3
        second = model(**tokens(graph_device)).loss
        rotary.register_forward_hook(lambda _, __, tables: tuple(x.roll(1, 1).flip(1) for x in tables))
        (first + 2 * second + 3 * model(**tokens(graph_device)).loss).backward()
        results.append(gradients(model))
    assert_close(*results)
    assert counts(models[0], "cuda_graph") == (3, 0)


def test_outputs_and_gradients_outlast_later_steps(graph_device):
    model, eager = captured(graph_device)
    found = model.model(
        input_ids=(ids := tokens(graph_device)["input_ids"]), use_cache=False
    ).last_hidden_state
    kept = stepped(model, tokens(graph_device))
    stepped(model, other_tokens(graph_device, 1))
    assert_close(
        (found, kept), (eager.model(input_ids=ids).last_hidden_state, stepped(eager, tokens(graph_device)))
    )


def test_second_derivatives(graph_device):
    eager = causal_lm("llama", attn_implementation="eager").to(graph_device).train()
    ours, results = polykernel.kernelize(copy.deepcopy(eager)), []
    for model in (ours, eager):
        for _ in range(REPEATS + 1):
            loss = model(**tokens(graph_device)).loss
        first = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in first), [*model.parameters()]))
    assert_close(*results)
    assert counts(ours, "cuda_graph") == (1, 0)


def test_other_lengths_and_padding_run_as_ever(graph_device):
    models = captured(graph_device)
    for inputs in (
        tokens(graph_device, length=7),
        {**padded(("11111", "11100"), graph_device), "use_cache": False},
        tokens(graph_device),
    ):
        assert_same_step(models, inputs)
    assert counts(models[0], "cuda_graph") == (1, 2)


def test_a_larger_batch_gets_their_memory(graph_device):
    models = captured(graph_device)
    graphs = graphs_of(models[0], graph_device)
    (loss := models[0](**tokens(graph_device)).loss).backward()
    assert_same_step(models, tokens(graph_device, length=20))
    assert graphs() is None and loss.grad_fn is not None


@pytest.mark.parametrize("target", ["cpu", "meta"])
def test_they_go_when_the_weights_leave(graph_device, target):
    if graph_device.type == "cpu":
        pytest.skip("the tape holds the weights")
    model, _ = captured(graph_device)
    graphs = graphs_of(model, graph_device)
    model.to(target)
    assert graphs() is None


def test_only_a_larger_evaluation_gets_their_memory(graph_device):
    model, _ = captured(graph_device)
    graphs = graphs_of(model, graph_device)
    with torch.no_grad():
        model.eval()(**tokens(graph_device))
        assert graphs() is not None
        model(**tokens(graph_device, length=20))
    assert graphs() is None


def test_they_outlast_other_graphs_and_the_workspaces_of_cublas(graph_device):
    if graph_device.type == "cpu":
        pytest.skip("needs CUDA")
    first, second = captured(graph_device), captured(graph_device, lora=True)
    stepped(first[0], tokens(graph_device))
    stepped(second[0], tokens(graph_device))
    del first
    torch._C._cuda_clearCublasWorkspaces()  # As torch.compile's own graphs do.
    torch.cuda.empty_cache()
    pools = {
        tuple(each["segment_pool_id"]) for each in torch.cuda.memory_snapshot() if each["total_size"] >= 2**23
    }
    assert tuple(cuda._workspace_recorder(graph_device)._pool) in pools
    assert_same_step(second, tokens(graph_device))
    assert counts(second[0], "cuda_graph") == (2, 0)


def test_a_trained_tensor_that_is_no_parameter(graph_device):
    eager = causal_lm("granite").to(graph_device).train()
    models, factors = (polykernel.kernelize(copy.deepcopy(eager)), eager), []
    for model in models:
        factors.append(torch.tensor(0.5, device=graph_device, requires_grad=True))
        layer(model).residual_multiplier = factors[-1]
        for _ in range(REPEATS + 2):
            stepped(model, tokens(graph_device))
    assert_close(factors[0].grad, factors[1].grad)


def test_positions_may_be_advanced_before_backward(graph_device):
    results = []
    for model in (models := captured(graph_device)):
        model.zero_grad()
        loss = model(
            **tokens(graph_device), position_ids=(positions := torch.arange(9, device=graph_device)[None])
        ).loss
        positions += 9
        loss.backward()
        results.append(gradients(model))
    assert_close(*results)
    assert counts(models[0], "cuda_graph") == (1, 0)


def test_changing_lengths_capture_nothing(graph_device):
    model = polykernel.kernelize(causal_lm("llama").to(graph_device).train())
    for length in (5, 6, 6, 7, 5, 5, 6, 7):
        stepped(model, tokens(graph_device, length=length))
    assert "cuda_graph" not in str(polykernel.report(model))


def doubled(function):
    return lambda *args, **kwargs: _pytree.tree_map_only(
        torch.Tensor, lambda x: 2 * x, function(*args, **kwargs)
    )


CHANGES = {
    "a setting": lambda model, _: setattr(layer(model).self_attn, "scaling", 3.0),
    "a scale": lambda model, _: layer(model).mlp.up_proj.scale_layer(5.0),
    "a hook": lambda model, _: layer(model).mlp.register_forward_hook(lambda _, __, output: output * 2),
    "a forward": lambda model, _: setattr(layer(model).mlp, "forward", doubled(layer(model).mlp.forward)),
    "a module": lambda model, _: setattr(layer(model).mlp, "act_fn", nn.Tanh()),
    "a class": lambda model, _: setattr(layer(model).mlp.act_fn, "__class__", nn.Tanh),
    "new memory": lambda model, _: setattr(
        (weight := layer(model).mlp.up_proj.base_layer.weight), "data", weight.data * 3
    ),
    "a parameter": lambda model, _: setattr(
        (norm := layer(model).input_layernorm), "weight", nn.Parameter(norm.weight * 3)
    ),
    "a frozen weight": lambda model, _: layer(model).mlp.up_proj.lora_A.default.weight.requires_grad_(False),
    "a thawed weight": lambda model, _: layer(model).input_layernorm.weight.requires_grad_(),
    "merging": lambda model, _: model.merge_adapter(["default"]) or model.enable_input_require_grads(),
}
PATCHES = {
    "a function": (llama, "apply_rotary_pos_emb"),
    "a class's forward": (llama.LlamaMLP, "forward"),
    "torch's attention": (torch.nn.functional, "scaled_dot_product_attention"),
    "a method of tensors": (torch.Tensor, "transpose"),
}


before_and_after_the_capture = pytest.mark.parametrize(
    "replays", [pytest.param(0, marks=pytest.mark.slow), 1]
)


@before_and_after_the_capture
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(graph_device, change, replays, monkeypatch):
    models = captured(graph_device, lora=True)
    for _ in range(replays):
        assert_same_step(models, tokens(graph_device))
    for model in models:
        CHANGES[change](model, monkeypatch)
    assert_same_step(models, tokens(graph_device))
    assert counts(models[0], "cuda_graph") == (replays, 1)


@before_and_after_the_capture
@pytest.mark.parametrize("patch", [*PATCHES, "the registry"])
def test_a_patch_is_followed(graph_device, patch, replays, monkeypatch):
    models = captured(graph_device)
    for _ in range(replays):
        stepped(models[0], tokens(graph_device))
    if patch in PATCHES:
        monkeypatch.setattr(*PATCHES[patch], doubled(getattr(*PATCHES[patch])))
    else:
        table = type(llama.ALL_ATTENTION_FUNCTIONS)._global_mapping
        monkeypatch.setitem(table, "sdpa", doubled(table["sdpa"]))
    assert_same_step(models, tokens(graph_device))
    assert counts(models[0], "cuda_graph") == (replays, 1)


def test_the_capture_waits_until_the_traced_call_has_freed_its_activations(graph_device):
    model, _ = captured(graph_device)
    assert not model.model._polykernel.resources["cuda_graph"].graphs
    assert graphs_of(model, graph_device)() and counts(model, "cuda_graph") == (1, 0)


def test_a_trace_outlasts_one_odd_call(graph_device):
    models = captured(graph_device)
    for scaling in (3.0, layer(models[1]).self_attn.scaling):
        for model in models:
            layer(model).self_attn.scaling = scaling
        assert_same_step(models, tokens(graph_device))
    assert counts(models[0], "cuda_graph") == (1, 1)


def test_a_refused_capture_is_reported_even_if_its_call_fails(graph_device, monkeypatch):
    model, _ = captured(graph_device)
    monkeypatch.setattr(capture, "free_bytes", lambda _: 0)
    with pytest.raises(ValueError, match="input_ids"):
        model()
    assert "too much of the free memory" in entry(model, "cuda_graph").reason


def test_a_pickle_does_not_warn_that_it_lost_the_graphs(graph_device):
    saved = pickle.dumps(captured(graph_device)[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pickle.loads(saved)
    assert not [each for each in caught if "without its kernels" in str(each.message)]


@pytest.mark.parametrize("way", ["hook", "global hook", "patch", "mode"])
def test_code_that_comes_after_the_trace_is_not_rehearsed(graph_device, way, monkeypatch):
    (model, _), calls, rotate = captured(graph_device), [], llama.apply_rotary_pos_emb
    mlp, hook = layer(model).mlp, lambda module, *_: calls.append(1) if module is mlp else None

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.extend([1] * (func is nn.functional.scaled_dot_product_attention))
            return func(*args, **kwargs or {})

    with ExitStack() as stack:
        if way == "patch":
            monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda *args: calls.append(1) or rotate(*args))
        elif way == "mode":
            stack.enter_context(Counting())
        else:
            add = (
                mlp.register_forward_hook if way == "hook" else nn.modules.module.register_module_forward_hook
            )
            stack.enter_context(add(hook))
        stepped(model, tokens(graph_device))
    assert len(calls) == (1 if "hook" in way else 3)


def test_is_causal_in_the_config_gets_graphs(graph_device):
    eager = causal_lm("llama", is_causal=False).to(graph_device).train()
    models = polykernel.kernelize(copy.deepcopy(eager)), eager
    for _ in range(REPEATS + 1):
        assert_same_step(models, tokens(graph_device))
    assert counts(models[0], "cuda_graph") == (1, 0)


@before_and_after_the_capture
def test_a_reference_pass_with_the_adapters_off_keeps_the_graphs(graph_device, replays):
    models = captured(graph_device, lora=True, checkpoints=True)
    for _ in range(replays):
        stepped(models[0], tokens(graph_device))
    with torch.no_grad(), models[0].disable_adapter():
        models[0](**tokens(graph_device))
    assert_same_step(models, tokens(graph_device))
    assert counts(models[0], "cuda_graph") == (replays + 1, 0)


@before_and_after_the_capture
def test_a_lasting_change_is_captured_again(graph_device, replays):
    models = captured(graph_device)
    for _ in range(replays):
        stepped(models[0], tokens(graph_device))
    for model in models:
        layer(model).self_attn.scaling = 3.0
    for _ in range(4 * REPEATS + 3):
        stepped(models[0], tokens(graph_device))
    assert_same_step(models, tokens(graph_device))
    assert counts(models[0], "cuda_graph")[0] >= replays + 1


def test_a_users_function_is_never_captured(graph_device, monkeypatch):
    factors, rotate = iter(range(1, 1000)), llama.apply_rotary_pos_emb
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, *rest: rotate(q * next(factors), *rest))
    model, _ = captured(graph_device)
    stepped(model, tokens(graph_device))
    assert next(factors) == 3 * (REPEATS + 1) + 1
    assert "it runs code of" in entry(model, "cuda_graph").reason


def test_a_layer_that_waits_for_the_device_is_refused(graph_device):
    eager = causal_lm("jetmoe", kv_channels=8, num_local_experts=4).to(graph_device).train()
    models = polykernel.kernelize(copy.deepcopy(eager)), eager
    for _ in range(REPEATS + 1):
        assert_same_step(models, tokens(graph_device))
    assert "tolist waits" in entry(models[0], "cuda_graph").reason


def test_weights_that_move_before_backward(graph_device):
    results = []
    for model in captured(graph_device, checkpoints=True):
        model.zero_grad()
        loss, weight = model(**tokens(graph_device)).loss, layer(model).mlp.up_proj.weight
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)
        loss.backward()
        results.append(gradients(model))
    assert_close(*results)


def test_a_weight_that_changes_before_backward_raises(graph_device):
    model, _ = captured(graph_device)
    loss = model(**tokens(graph_device)).loss
    with torch.no_grad():
        layer(model).mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_graphs_go_with_the_model_and_are_not_copied(graph_device):
    models = captured(graph_device)
    graphs = graphs_of(models[0], graph_device)
    assert_same_step((copy.deepcopy(models[0]), models[1]), tokens(graph_device))
    gc.disable()
    try:
        del models
        assert graphs() is None
    finally:
        gc.enable()


def test_they_can_be_turned_off(graph_device, monkeypatch):
    monkeypatch.setenv("POLYKERNEL_CUDA_GRAPHS", "0")
    assert "cuda_graph" not in str(polykernel.report(captured(graph_device)[0]))
