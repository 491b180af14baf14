"""The fused loss of a head that PEFT has wrapped, against untouched PEFT."""

import copy
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from layers.batches import assert_close, counts, padded, reasons, stepped
from layers.models import batch, causal_lm
from setups.training import assert_near, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import polykernel
from polykernel.ops.loss import adapted

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

LORA = {"target_modules": ["q_proj", "lm_head"], "r": 4}
# The model's options, and the adapter's.
HEADS = {
    "lora": ({}, LORA),
    "saved": ({}, {"modules_to_save": ["lm_head"]}),
    "tokens": ({}, {"trainable_token_indices": {"lm_head": [9, 5, 43, 15]}}),
    "tied lora": ({"tie_word_embeddings": True}, LORA),
    "tied saved": ({"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied tokens": ({"tie_word_embeddings": True}, {"trainable_token_indices": [9, 5, 43, 15]}),
}
KINDS = "lora", "saved", "tied tokens"
TERMS = "lora", "tokens"


def config(**options):
    return peft.LoraConfig(**{"target_modules": ["q_proj"], **options})


def trained(model):
    """With adapters and copies that differ from where they started."""
    generator = torch.Generator().manual_seed(4)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter), alpha=0.1)
    return model.train()


def pair(device, kind, *, first="peft", family="llama", dtype=torch.float32, second=None, **options):
    """A kernelized model and its untouched twin. `second` has the options of one more adapter."""
    settings, adapter = HEADS[kind]
    models = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        model = causal_lm(family, layers=1, **{"tie_word_embeddings": False, **settings}).to(device, dtype)
        if is_ours and first == "kernelize":
            polykernel.kernelize(model)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config(**{**adapter, **options}))
        if second is not None:
            model.add_adapter("second", config(**second))
        models.append(trained(model))
    if first == "peft":
        polykernel.kernelize(models[0])
    return models


def assert_same(models, inputs, **options):
    assert_near(*(stepped(model, inputs, **options) for model in models))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(adapted, "default_workspace", lambda *_: 1024)


@pytest.mark.parametrize("first", ["kernelize", "peft"])
@pytest.mark.parametrize("kind", HEADS)
def test_a_step_never_computes_the_logits(native_device, computed, kind, first):
    models = pair(native_device, kind, first=first)
    for inputs in (batch(native_device), padded("right", native_device), padded("left", native_device)):
        assert_same(models, inputs)
    assert (counts(models[0], "loss"), computed) == ((3, 0), [])
    assert counts(models[0], "padding")[0] == 2


@pytest.mark.parametrize("kind", TERMS)
@pytest.mark.parametrize("labels", ["real", "all"])
def test_in_several_chunks(native_device, small_chunks, kind, labels):
    assert_same(pair(native_device, kind), padded("right", native_device, labels=labels))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"], "lora_dropout": 0.3},  # Only the head draws, and draws as eager does.
        {"use_rslora": True, "r": 3},
        {"lora_bias": True, "family": "phi"},
        {"bias": "all", "family": "phi"},
        {"family": "gemma2"},
        {"family": "cohere"},
    ],
    ids=str,
)
def test_options_of_lora(native_device, computed, options):
    models = pair(native_device, "lora", **options)
    results = [stepped(model, batch(native_device)) for model in models]
    # The gradient of the keys' bias is all rounding error.
    assert_near(*({name: each[name] for name in each if "k_proj" not in name} for each in results))
    assert (counts(models[0], "loss"), computed) == ((1, 0), [])


def test_trainable_tokens_of_a_head_with_a_bias(native_device):
    models = pair(native_device, "tokens", family="phi")
    for model in models:
        model.requires_grad_(True)
    assert_close(*(stepped(model, batch(native_device)) for model in models))


def test_trainable_tokens_alone(native_device, computed):
    torch.manual_seed(0)
    model = causal_lm("llama", layers=1, tie_word_embeddings=True).to(native_device)
    model = trained(peft.get_peft_model(model, peft.TrainableTokensConfig(token_indices=[9, 5, 43])))
    assert_same((polykernel.kernelize(ours := copy.deepcopy(model)), model), batch(native_device))
    assert (counts(ours, "loss"), computed) == ((1, 0), [])


SECOND = {
    "lora": {**LORA, "r": 8, "lora_alpha": 3},
    "saved": HEADS["saved"][1],
    "tied tokens": {"trainable_token_indices": [7, 57]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_switched_disabled_and_merged_adapters(native_device, computed, kind):
    models, inputs = pair(native_device, kind, second=SECOND[kind]), batch(native_device)

    def losses():
        with torch.no_grad():
            ours, eager = (model(**inputs).loss for model in models)
        assert_close(ours, eager)
        return round(ours.item(), 4)

    first = losses()
    for model in models:
        model.set_adapter("second")
    assert_same(models, inputs)
    second = losses()
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert len({first, second, losses()}) == 3
    for model in models:
        model.merge_adapter()
    losses()
    assert (counts(models[0], "loss"), computed) == ((5, 0), [])
    with models[0].disable_adapter(), models[1].disable_adapter():  # This call unmerges.
        losses()
    assert_same(models, inputs)


def test_several_active_adapters(native_device, computed):
    models = pair(native_device, "lora", second=SECOND["lora"])
    for model in models:
        model.base_model.set_adapter(["default", "second"])
    assert_same(models, batch(native_device))
    assert (counts(models[0], "loss"), computed) == ((1, 0), [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True), (torch.float16, False)],
    ids=str,
)
def test_half_precision_is_as_accurate_as_eager(native_device, small_chunks, computed, kind, dtype, autocast):
    models, inputs = pair(native_device, kind, dtype=dtype), batch(native_device)
    exact, results = stepped(copy.deepcopy(models[1]).double(), inputs), []
    for model in models:
        with torch.autocast(native_device.type, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        loss.backward()
        results.append({name: each.grad for name, each in model.named_parameters() if each.grad is not None})
        assert abs(loss - exact["loss"]) < 0.02
    assert results[0].keys() == results[1].keys()
    for name, eager in results[1].items():
        assert results[0][name].dtype == eager.dtype
        assert (results[0][name] - exact[name]).norm() <= 2 * (eager - exact[name]).norm(), name
    assert (counts(models[0], "loss"), computed) == ((1, 0), [])


def test_a_new_fp32_adapter_keeps_its_gradient_on_an_fp16_head(native_device):
    models = pair(native_device, "lora", dtype=torch.float16, target_modules=["lm_head"])
    for model in models:
        model.get_output_embeddings().lora_B["default"].weight.data *= 1e-7
    assert_near(*(stepped(model, batch(native_device)) for model in models), 1e-2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [7, 40])  # Either the logits are smaller, or the operands.
def test_logits_read_after_the_step_are_eagers(native_device, kind, length):
    results = []
    for model in pair(native_device, kind):
        tokens = torch.arange(3 * length, device=native_device).view(3, -1) % 64
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        model.merge_adapter()
        results.append(output.logits.detach())
    assert_close(*results)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_second_loss_of_the_logits(native_device, kind, is_padded):
    inputs = padded("right", native_device) if is_padded else batch(native_device)
    assert_same(pair(native_device, kind), inputs, loss_of=lambda out: out.loss + out.logits.square().mean())


@pytest.mark.parametrize("kind", TERMS)
def test_an_observed_gradient_of_the_logits(native_device, kind):
    results = []
    for model in pair(native_device, kind):
        output = model(**batch(native_device))
        output.logits.retain_grad()
        output.loss.backward()
        gradients = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
        results.append({"logits": output.logits.grad, **gradients})
    assert_near(*results)


@pytest.mark.parametrize("kind", ["lora", "tokens"])
def test_nothing_has_the_size_of_the_logits_or_the_frozen_weight(monkeypatch, kind):
    monkeypatch.setitem(HEADS, "large", ({"vocab_size": 4096, "hidden_size": 128}, HEADS[kind][1]))
    monkeypatch.setattr(adapted, "default_workspace", lambda *_: 2**18)
    (model, _), tokens = pair("cpu", "large"), torch.arange(128).view(4, -1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        model(input_ids=tokens, labels=tokens).loss.backward()
    largest = max(each.self_cpu_memory_usage for each in run.events())
    assert 2**17 <= largest < 4096 * 128 * 4 / 2


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_in_inference_mode(native_device, computed, kind):
    models = pair(native_device, kind, lora_dropout=0.5)
    with torch.inference_mode():
        ours, eager = (model.eval()(**batch(native_device)) for model in models)
    assert_close(ours.loss, eager.loss)
    assert computed == []
    assert_close(ours.logits, eager.logits)


@pytest.mark.parametrize("kind", ["lora", "saved", "tokens"])
def test_under_fsdp(tmp_path, computed, kind):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    (model, untouched), inputs = pair("cpu", kind), batch()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
        assert_near(step(model, inputs), step(untouched, inputs))
        assert (counts(model, "loss"), computed) == ((1, 0), [])
        assert_close(model(**inputs).logits, untouched(**inputs).logits)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_that_accelerate_has_placed(native_device, computed, kind):
    hooks = pytest.importorskip("accelerate.hooks")
    models = pair(native_device, kind)
    for layer in models[0].get_output_embeddings().modules():
        if isinstance(layer, nn.Linear) and layer.weight.shape == (64, 32):
            hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(native_device))
    assert_same(models, batch(native_device))
    assert (counts(models[0], "loss"), computed) == ((1, 0), [])


class OwnModel(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 8), nn.Linear(8, 64, bias=False)
        self.added = nn.Parameter(torch.zeros(64))
        weight = torch.linspace(1, 2, 64)
        self.criterion = nn.CrossEntropyLoss(weight, label_smoothing=0.1, reduction=reduction)

    def forward(self, input_ids, labels):
        logits = (self.head(self.embed(input_ids)) + self.added) / 2
        return self.criterion(logits[:, :-1].reshape(-1, 64), labels[:, 1:].reshape(-1))


def own_pair(device, kind, reduction="mean"):
    torch.manual_seed(0)
    lora, tokens = config(target_modules=["head"]), {"target_modules": ["head"], "token_indices": [9, 5, 43]}
    adapter = lora if kind == "lora" else peft.TrainableTokensConfig(**tokens)
    model = trained(peft.inject_adapter_in_model(adapter, OwnModel(reduction))).to(device).requires_grad_()
    return polykernel.kernelize(copy.deepcopy(model)), model


def derivatives(model, loss, **options):
    return torch.autograd.grad(loss, [*model.parameters()], **options)


@pytest.mark.parametrize("kind", TERMS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_model_of_your_own_with_every_gradient(device, small_chunks, computed, kind, reduction):
    results = []
    for model in (models := own_pair(device, kind, reduction)):
        loss = model(**batch(device))
        total = (loss * torch.arange(2, loss.numel() + 2, device=device)).sum()
        results.append([loss, *(derivatives(model, total, retain_graph=True) for _ in range(2))])
    assert_close(*results)
    assert (counts(models[0], "loss"), computed) == ((1, 0), [])


@pytest.mark.parametrize("kind", TERMS)
def test_second_derivatives(native_device, kind):
    results = []
    for model in own_pair(native_device, kind):
        first = derivatives(model, model(**batch(native_device)), create_graph=True)
        results.append(derivatives(model, sum(each.square().sum() for each in first)))
    assert_close(*results)


@pytest.mark.parametrize("kind", TERMS)
@pytest.mark.parametrize("case", ["checkpoint", "no kernels", "no labelled token"])
def test_other_ways_through_the_loss(native_device, computed, kind, case):
    inputs, results = batch(native_device), []
    if case == "no labelled token":
        inputs["labels"].fill_(-100)
    for model in own_pair(native_device, kind, "sum"):
        with polykernel.use_backend("reference") if case == "no kernels" else nullcontext():
            loss = (
                checkpoint(model, **inputs, use_reentrant=False) if case == "checkpoint" else model(**inputs)
            )
        results.append([loss, derivatives(model, 3 * loss)])
    assert_close(*results)
    assert computed == []


def doubling(module):
    module.register_forward_hook(lambda _, __, output: 2 * output)


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        *(("lora", part) for part in ("", "base_layer", "lora_A.default", "lora_B.default")),
        ("lora", "lora_dropout.default"),
        *(("saved", part) for part in ("", "modules_to_save.default")),
        *(("tokens", part) for part in ("", "token_adapter", "token_adapter.base_layer")),
    ],
)
def test_a_hook_on_any_part_runs(native_device, kind, part):
    models = pair(native_device, kind)
    for model in models:
        doubling(model.get_output_embeddings().get_submodule(part))
    assert_same(models, batch(native_device))
    assert counts(models[0], "loss") == (0, 1)
    assert "hook" in reasons(models[0], "loss")


@pytest.mark.parametrize("kind", KINDS)
def test_a_patched_wrapper_runs(native_device, kind):
    models = pair(native_device, kind)
    forward = (cls := type(models[0].get_output_embeddings())).forward
    with patch.object(cls, "forward", lambda *args: 2 * forward(*args)):
        assert_same(models, batch(native_device))
    assert counts(models[0], "loss") == (0, 1)


@pytest.mark.parametrize(
    ("kind", "options", "why"),
    [
        ("lora", {"use_dora": True}, "DoRA"),
        ("tokens", {"trainable_token_indices": {"lm_head": [5, 5]}}, "distinct"),
    ],
)
def test_what_is_not_proven_runs_and_says_why(native_device, kind, options, why):
    models = pair(native_device, kind, **options)
    assert_close(*(model(**batch(native_device)).loss for model in models))
    assert counts(models[0], "loss") == (0, 1)
    assert why in reasons(models[0], "loss")


def test_float64_runs_pefts_own_code():
    models = pair("cpu", "lora", dtype=torch.float64, target_modules=["lm_head"], lora_dropout=0.3)
    assert_same(models, batch())
    assert counts(models[0], "loss") == (0, 1)
