"""Layers that run on the real tokens alone."""

import copy
import importlib
import io
import math
import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from layers.batches import MASKS, assert_close, assert_same_step, counts, entry, padded, reasons, stepped
from layers.models import causal_lm, encoder, mixture, twins
from setups.training import with_lora
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import polykernel
from polykernel.layers.attention.packing import Packing
from polykernel.layers.padding import decision

transformers = pytest.importorskip("transformers")


@pytest.fixture
def llamas(native_device):
    return twins(causal_lm("llama").train(), native_device)


@pytest.fixture
def right(native_device):
    return padded("right", native_device)


def tokens_in_layers(model, inputs):
    """As the first weight of the last layer's MLP meets them."""
    sizes, weight = [], model.model.layers[-1].mlp.down_proj.weight
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape) or x, lambda x: x):
        model(**inputs)
    return {size[:-1].numel() for size in sizes if size[-1:] == weight.shape[1:] and size != weight.shape} - {
        weight.shape[0]
    }


def test_the_layers_see_only_the_real_tokens(llamas, right):
    assert tokens_in_layers(llamas[0], right) == {15}
    assert tokens_in_layers(llamas[1], right) == {24}
    assert tokens_in_layers(polykernel.kernelize(llamas[0], unpad=False), right) == {24}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_step_agrees(native_device, mask, implementation):
    models = twins(causal_lm("llama", attn_implementation=implementation), native_device)
    assert_same_step(models, padded(mask, native_device))
    if implementation == "sdpa" and native_device.type == "cpu":
        assert counts(models[0], "padding") == (1, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_some_layers_are_checkpointed(native_device, right, reentrant):
    models = twins(causal_lm("llama", layers=4).train(), native_device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for layer in model.model.layers[1:3]:
            layer.gradient_checkpointing = False
    assert_same_step(models, {**right, "use_cache": False})
    assert counts(models[0], "padding") == (1, 0)


@pytest.mark.parametrize(("unpad", "gathers"), [(None, 1), (True, 3)])
def test_a_layer_takes_the_packed_output_where_nobody_could_tell(
    native_device, right, unpad, gathers, monkeypatch
):
    model = polykernel.kernelize(causal_lm("llama", layers=3).to(native_device).train(), unpad=unpad)
    model(**right, use_cache=False)  # The proof packs too.
    widths, pack = [], Packing.pack
    monkeypatch.setattr(
        Packing, "pack", lambda self, x, *axis: widths.append(x.shape[2:]) or pack(self, x, *axis)
    )
    model(**right, use_cache=False)
    assert widths.count((32,)) == gathers


def test_a_step_agrees_on_every_backend(device):
    models = twins(causal_lm("qwen3", layers=1), device)
    assert_same_step(models, padded("right", device))
    assert counts(models[0], "padding") == (1, 0)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", ["right", "left", "holes"])
def test_pads_with_labels_are_kept(native_device, mask, implementation):
    models = twins(causal_lm("llama", attn_implementation=implementation), native_device)
    inputs = padded(mask, native_device)
    inputs["labels"][1, [1, 6]] = 5
    assert_same_step(models, inputs)
    assert_same_step(models, padded(mask, native_device, labels="all"))
    assert "every position was real or had a label" in reasons(models[0], "padding")


def test_labels_that_are_shifted_already(llamas, right):
    shifted = torch.full_like(right["labels"], -100)
    shifted[2, 5] = shifted[0, 2] = 7
    assert_same_step(llamas, right | {"shift_labels": shifted, "num_items_in_batch": 2})
    assert counts(llamas[0], "padding") == (1, 0)


def test_a_batch_of_nothing_but_pads(llamas, native_device):
    inputs = padded(("0000", "0000"), native_device) | {"num_items_in_batch": 1}
    assert_same_step(llamas, inputs)


def test_a_batch_without_pads_counts_nothing(llamas, native_device):
    assert_same_step(llamas, padded(("1111", "1111"), native_device))
    assert counts(llamas[0], "padding") == counts(llamas[0], "attention") == (0, 0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_checkpointing_with_dropout(native_device, right, family, reentrant):
    models = twins(causal_lm(family).train(), native_device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(models, right)
    assert counts(models[0], "padding") == (1, 0)


def test_checkpoints_whose_inputs_are_offloaded(native_device, right):
    models = twins(causal_lm("gpt2").train(), native_device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        assert_same_step(models, right)


def test_a_checkpoint_around_the_whole_model(llamas, right):
    def gradients(model):
        output = checkpoint(model, **right, use_reentrant=False)
        model.model.norm.register_forward_pre_hook(lambda *_: None)
        return torch.autograd.grad(output.loss, [*model.parameters()])

    assert_close(*map(gradients, llamas))


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("is_first", [False, True], ids=["kernelize last", "kernelize first"])
def test_lora(llamas, right, dropout, is_first):
    model, untouched = (with_lora(each, lora_dropout=dropout).train() for each in llamas)
    model = model if is_first else polykernel.kernelize(model)
    for each in (model, untouched):
        each.gradient_checkpointing_enable()
    # The adapters' dropout draws other numbers than eager's, but the same under one seed.
    assert_same_step((model, model if dropout else untouched), right)
    assert counts(model, "padding") == (2 if dropout else 1, 0)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_mixtures_of_experts(native_device, right, family):
    models = twins(mixture(family), native_device)
    assert_same_step(models, right)
    assert_same_step(models, right | {"output_router_logits": True})
    assert counts(models[0], "padding") == (1, 1)


def test_autocast(llamas, right, native_device):
    exact = stepped(llamas[1], right)
    with torch.autocast(native_device.type, torch.bfloat16):
        found = [stepped(model, right) for model in llamas]
    ours, eager = (sum((each[name] - x).square().sum() for name, x in exact.items()).sqrt() for each in found)
    assert ours <= 2 * eager and counts(llamas[0], "padding") == (1, 0)


def test_the_default_cache_can_be_continued(llamas, right):
    def next_logits(model):
        output = model(**right)
        mask = functional.pad(right["attention_mask"], (0, 1), value=1)
        return model(right["input_ids"][:, :1], mask, past_key_values=output.past_key_values).logits

    assert_close(*map(next_logits, llamas))
    assert entry(llamas[0], "padding").calls == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_default_cache_is_right_at_the_pads_too(llamas, right, mode):
    def results(model):
        with mode():
            cache = model(**right).past_key_values
            keys = cache.layers[1].keys + 0
            loss = model(right["input_ids"][:, :1], past_key_values=cache).logits.sin().mean()
        return keys, loss, torch.autograd.grad(loss, [*model.parameters()]) if loss.requires_grad else ()

    assert_close(*map(results, llamas))
    assert entry(llamas[0], "padding").calls == 1
    assert "or the cache" in entry(llamas[0], "padding").reason


def test_an_unused_cache_does_not_keep_the_weights(native_device, right):
    model = twins(causal_lm("llama"), native_device)[0]
    with torch.no_grad():
        cache, weight = model(**right).past_key_values, weakref.ref(model.model.norm.weight)
    assert cache.get_seq_length() == 8 and entry(model, "padding").reason.startswith("in calls with labels")
    del model
    assert weight() is None


def test_positional_arguments_embeddings_and_tuples(llamas, right):
    def results(model):
        embeds = model.get_input_embeddings()(right["input_ids"]).detach().requires_grad_()
        options = {"labels": right["labels"], "return_dict": False, "use_cache": False}
        loss, logits = model(None, right["attention_mask"], inputs_embeds=embeds, **options)
        return loss, torch.autograd.grad(loss, embeds), logits + 0

    assert_close(*map(results, llamas))
    assert entry(llamas[0], "padding").calls == 1


@pytest.mark.parametrize(
    "options",
    [{"output_hidden_states": True}, {"use_cache": True}, {"labels": None}, {"ignore_index": 3}],
    ids=str,
)
def test_a_call_that_could_tell_keeps_its_pads(llamas, right, options):
    inputs = right | options | ({"labels": right["input_ids"]} if "ignore_index" in options else {})
    ours, eager = (model(**inputs) for model in llamas)
    assert_close(ours.hidden_states, eager.hidden_states)
    assert_close(ours.past_key_values.layers[1].values, eager.past_key_values.layers[1].values)
    assert counts(llamas[0], "padding") == (0, 1)


@pytest.mark.parametrize("path", ["model", "model.layers.1", "model.layers.0.mlp", "lm_head"])
def test_a_hook_sees_every_position(llamas, right, path):
    seen = []
    for model in llamas:
        stepped(model, right)
        with model.get_submodule(path).register_forward_hook(lambda *call: seen.append(call[2][0] + 0)):
            model(**right)
    assert_close(*seen)
    stepped(llamas[0], right)
    assert counts(llamas[0], "padding") == (2, 1)


class Convolved(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(32, 32, 3, padding=1, groups=32)
        nn.init.zeros_(self.conv.weight)  # The proof must not go by the weights of the day.

    def forward(self, x):
        return self.conv(x.mT).mT


class Shifted(nn.Module):
    def forward(self, x):
        return x + 0.01 * x.roll(1, 1)


class Scanned(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


class ScaledLate(nn.Module):
    def forward(self, x):
        return x * (1 + (torch.arange(x.shape[1], device=x.device) // 100)[:, None])


class Capped(nn.Module):
    """Each expert takes no more than its share."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)

    def forward(self, x):
        choices = self.router(x).flatten(0, 1).argmax(-1)
        kept = torch.zeros_like(choices)
        for expert in range(4):
            kept[(choices == expert).nonzero()[: len(choices) // 3, 0]] = 1
        return x * kept.view(*x.shape[:2], 1)


class FixedCapacity(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert_capacity = 100

    def forward(self, x):
        return x * (x.shape[:2].numel() <= self.expert_capacity)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(()))

    def forward(self, x):
        self.tokens += x.shape[:2].numel()
        return x


class AuxiliaryGradient(nn.Module):
    def forward(self, x):
        mean = x.mean((0, 1))
        return x + (mean - mean.detach())


class Jittered(nn.Module):
    def forward(self, x):
        return x * torch.empty_like(x).uniform_(0.99, 1.01)


class LogScaled(nn.Module):
    def forward(self, x):
        return x * max(1, math.log(x.shape[1], 64))


class LateTokens(nn.Module):
    def forward(self, x):
        x = x.clone()
        x[:, 64:] *= 2
        return x


class Delayed(nn.Module):
    def forward(self, x):
        return x + functional.pad(x, (0, 0, 64, 0))[:, : x.shape[1]]


class Switched(Shifted):
    def __init__(self):
        super().__init__()
        self.register_buffer("is_on", torch.tensor(1))

    def forward(self, x):
        return super().forward(x) if self.is_on > 0 else x


class DropPath(nn.Module):
    def forward(self, x):
        return x * (torch.rand(len(x), 1, 1, device=x.device) > 1e-4)


MIXERS = [Convolved, Shifted, Scanned, ScaledLate, Capped, FixedCapacity, Counting, AuxiliaryGradient]
MIXERS += [Jittered, DropPath, LogScaled, LateTokens, Delayed, Switched]


@pytest.mark.parametrize("mixer", MIXERS, ids=lambda cls: cls.__name__)
def test_tokens_that_meet_outside_attention_keep_their_pads(llamas, native_device, mixer):
    stepped(llamas[0], padded("left", native_device))
    added = mixer().to(native_device)
    for model in llamas:
        model.model.layers[1].mlp = nn.Sequential(copy.deepcopy(added), model.model.layers[1].mlp)
    assert_same_step(llamas, padded("left", native_device))
    assert counts(llamas[0], "padding") == (1, 1)
    assert entry(llamas[0], "padding") in polykernel.report(llamas[0]).skipped


class ByGroups(Shifted):
    def __init__(self):
        super().__init__()
        self.options, self.steering = {"shifts": False}, torch.ones(1, 1, 32)

    def forward(self, x):
        rows, length, width = x.shape
        if self.options["shifts"] and length > 1:
            return super().forward(x)
        return x.reshape(rows * length, 4, -1).softmax(-1).view(rows, length, width) + self.steering.to(x)


@pytest.mark.parametrize(
    "change",
    [lambda x: x.options.update(shifts=True), lambda x: setattr(x, "steering", torch.ones(3, 1, 32))],
)
def test_a_users_layer_drops_its_pads_until_a_setting_changes(llamas, native_device, change):
    for model in llamas:
        model.model.layers[0].mlp = ByGroups()
    assert_same_step(llamas, padded("left", native_device))
    for model in llamas:
        change(model.model.layers[0].mlp)
    assert_same_step(llamas, padded("left", native_device))
    assert counts(llamas[0], "padding") == (1, 1)


def test_mixing_after_the_layers_keeps_the_pads(llamas, native_device):
    for model in llamas:
        model.model.norm = nn.Sequential(Shifted(), model.model.norm)
    assert_same_step(llamas, padded("holes", native_device))
    assert counts(llamas[0], "padding") == (0, 1)


class WithZLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
        output.loss = output.loss + 1e-7 * output.logits.square().mean()
        return output


class Remembering(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
        self.latest = output.logits
        return output


@pytest.mark.parametrize(
    ("cls", "reason"), [(WithZLoss, "its loss would show"), (Remembering, "keeps something")]
)
def test_a_model_that_uses_every_position_keeps_the_pads(llamas, right, native_device, cls, reason):
    stepped(model := polykernel.kernelize(cls(llamas[0].config).to(native_device)), right)
    assert reason in reasons(model, "padding")


class Logging(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels=labels)
        if hasattr(self, "log"):
            (self.log["loss"] if isinstance(self.log, dict) else self.log.losses).append(output.loss.item())
        return output


@pytest.mark.parametrize("make", [lambda: defaultdict(list, loss=[]), lambda: SimpleNamespace(losses=[])])
def test_the_proof_leaves_a_models_own_objects_alone(llamas, right, native_device, make):
    model = polykernel.kernelize(Logging(llamas[0].config).to(native_device))
    model.log = log = make()
    loss = model(**right).loss.item()
    assert (log["loss"] if isinstance(log, dict) else log.losses) == [loss]


def test_a_forward_with_few_arguments_that_requires_labels(llamas, right, native_device):
    models = twins(Logging(llamas[0].config), native_device)
    assert_close(*(model(**right).logits + 0 for model in models))
    assert entry(models[0], "padding").calls == 1


class Hiding(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        attention_mask[input_ids == 50] = 0
        return super().forward(input_ids, attention_mask, labels=labels, **kwargs)


@pytest.mark.parametrize("mask", ["right", ("1111", "1111")])
def test_a_mask_that_the_model_edits(llamas, native_device, mask):
    def results(model):
        inputs = padded(mask, native_device)
        inputs["input_ids"][0, 1] = 50
        return stepped(model, inputs)

    assert_close(*map(results, twins(Hiding(llamas[0].config), native_device)))


@pytest.mark.parametrize("unpad", [None, True])
def test_a_replica_of_data_parallel(llamas, right, monkeypatch, unpad):
    module = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(module, "_get_device_index", lambda device, *_, **__: device)
    monkeypatch.setattr(
        module,
        "_broadcast_coalesced_reshape",
        lambda xs, devices, *_, **__: [[x * 1 for x in xs] for _ in devices],
    )
    polykernel.kernelize(llamas[0], unpad=unpad)
    assert_close(*(module.replicate(model, [0, 1])[1](**right).loss for model in llamas))


def test_the_report_says_when_a_trainer_goes_round_the_model(llamas, right):
    llamas[0].model(right["input_ids"], right["attention_mask"])
    assert "called the decoder itself; pass unpad=True" in entry(llamas[0], "padding").reason


def test_a_users_loss_function_gets_only_the_real_call(llamas, right):
    seen = []
    for model in llamas:
        model.loss_function = lambda logits, **_: seen.append(logits.detach()) or logits.sum()
        model(**right)
    assert_close(*seen)


def test_the_keywords_of_a_trainer(llamas, right, native_device):
    assert_same_step(llamas, right | {"num_items_in_batch": torch.tensor(9, device=native_device)})
    assert counts(llamas[0], "padding") == (1, 0)


def test_the_report_knows_without_weights_or_a_call():
    with torch.device("meta"):
        plain, hybrid = causal_lm("llama"), causal_lm("minimax")
    assert entry(polykernel.kernelize(plain), "padding") in polykernel.report(plain).replaced
    assert "no plain mask" in entry(polykernel.kernelize(hybrid), "padding").reason


def test_one_proof_serves_all_lengths_and_leaves_no_trace(llamas, native_device, monkeypatch):
    proofs, prove = [], decision.prove
    monkeypatch.setattr(decision, "prove", lambda *args: proofs.append(1) or prove(*args))
    state = torch.get_rng_state()
    for mask in MASKS:
        llamas[0](**padded(mask, native_device))
    assert len(proofs) == 1 and torch.equal(state, torch.get_rng_state())


def test_a_pickle_keeps_the_option(llamas, right):
    torch.save(polykernel.kernelize(llamas[0], unpad=True), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not loaded(right["input_ids"], right["attention_mask"]).logits[2, 2:].any()


def test_unpad_must_be_a_bool(llamas):
    with pytest.raises(TypeError, match="unpad must be True, False or None; got 'yes'"):
        polykernel.kernelize(llamas[0], unpad="yes")


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "make", [lambda: encoder().bert, lambda: causal_lm("qwen3").model], ids=["bert", "qwen3"]
)
def test_unpad_gives_zeros_at_masked_positions(native_device, make, mask):
    model, untouched = twins(make(), native_device)
    inputs = padded(mask, native_device, labels=None) | {"output_hidden_states": True}
    with torch.inference_mode():
        ours, eager = polykernel.kernelize(model, unpad=True)(**inputs), untouched(**inputs)
    real = inputs["attention_mask"][..., None]
    assert_close(ours.last_hidden_state, eager.last_hidden_state * real)
    assert_close(ours.hidden_states, tuple(each * real for each in eager.hidden_states))
    assert counts(model, "padding") == (1, 0)


@pytest.mark.parametrize("obstacle", ["hook", "compiled", "own attention"])
def test_the_zeros_do_not_depend_on_whether_the_pads_could_go(native_device, right, obstacle):
    torch.compiler.reset()
    model, untouched = twins(encoder("mpnet" if obstacle == "own attention" else "bert"), native_device)
    polykernel.kernelize(model, unpad=True)
    if obstacle == "hook":
        model.bert.encoder.layer[0].output.register_forward_hook(lambda *_: None)
    elif obstacle == "compiled":
        model.compile(backend="eager", fullgraph=True)
    inputs = right | {"labels": right["input_ids"], "return_dict": False}
    (loss, logits), eager = model(**inputs), untouched(**inputs)
    assert_close((loss, logits + 0), (eager[0], eager[1] * right["attention_mask"][..., None]))
    assert entry(model, "padding").calls == 0


@pytest.mark.parametrize("mask", ["right", "left"])
@pytest.mark.parametrize("make", [encoder, lambda: causal_lm("llama")], ids=["bert", "llama"])
def test_unpad_for_classification(native_device, make, mask):
    models = twins(transformers.AutoModelForSequenceClassification.from_config(make().config), native_device)
    inputs = padded(mask, native_device) | {"labels": torch.tensor([0, 1, 1], device=native_device)}
    assert_same_step(models, inputs)
    assert counts(models[0], "padding") == (0, 1)
    assert_same_step((polykernel.kernelize(models[0], unpad=True), models[1]), inputs)
    assert counts(models[0], "padding") == (1, 0)


def test_unpad_keeps_the_pad_that_a_classifier_takes(native_device, right):
    config = causal_lm("llama", pad_token_id=1).config
    model, untouched = twins(
        transformers.AutoModelForSequenceClassification.from_config(config), native_device
    )
    assert_close(
        *(
            each(right["input_ids"], right["attention_mask"]).logits
            for each in (polykernel.kernelize(model, unpad=True), untouched)
        )
    )
    assert counts(model, "padding") == (1, 0)


@pytest.mark.parametrize("task", ["SequenceClassification", "QuestionAnswering"])
def test_unpad_zeroes_no_scores(native_device, task):
    config = encoder(num_labels=11 if task == "SequenceClassification" else 2).config
    model, untouched = twins(
        getattr(transformers, f"AutoModelFor{task}").from_config(config).eval(), native_device
    )
    inputs = padded(("11111111111", "11111000000"), native_device, labels=None)
    assert_close(polykernel.kernelize(model, unpad=True)(**inputs)[0], untouched(**inputs)[0])


def test_unpad_in_an_encoder_decoder(native_device, right):
    sizes = {"d_model": 32, "vocab_size": 64, "encoder_layers": 2, "decoder_layers": 1}
    heads = {
        f"{side}coder_{name}": n
        for side in ("en", "de")
        for name, n in (("attention_heads", 4), ("ffn_dim", 8))
    }
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, **heads))
    models = twins(model, native_device)
    assert_close(*(each.eval()(**right).encoder_last_hidden_state for each in models))
    assert_same_step((polykernel.kernelize(model, unpad=True).train(), models[1].train()), right)
    assert counts(model, "padding") == (1, 0)
