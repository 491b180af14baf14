"""PEFT's LoRA layers, against untouched PEFT."""

import copy
import gc
import io
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from layers.adapters import adapted, assert_all_fused, checkpointed, linear_entries, lora_twins, tokens
from layers.batches import assert_close, assert_same_step, counts, padded, reasons, stepped
from layers.models import causal_lm
from layers.test_projections import nodes
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import polykernel
from polykernel.layers.linear import tiles
from polykernel.measure.compare.lora import quantized
from polykernel.ops.lora import FusedProducts
from polykernel.ops.projection.core import Group
from polykernel.runtime import backends

peft = pytest.importorskip("peft")

OPTIONS = {
    "plain": {},
    "two of them": {"target_modules": ["q_proj", "v_proj"]},
    "the gate": {"target_modules": ["gate_proj"]},
    "down": {"target_modules": ["down_proj"]},
    "ranks so small that their products are kept": {"r": 1, "lora_alpha": 2},
    "rsLoRA": {"use_rslora": True},
    "ranks": {"rank_pattern": {"k_proj": 3, "up_proj": 5}, "alpha_pattern": {"v_proj": 7}},
    "biases": {"bias": "all", "lora_bias": True},
}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 48 * 5)
    monkeypatch.setattr(tiles, "_FEWEST_ROWS", 1)


@pytest.mark.parametrize("first", ["peft", "kernelize"])
@pytest.mark.parametrize("option", OPTIONS)
def test_a_step_agrees(native_device, option, first):
    base = causal_lm("llama", attention_bias=option == "biases", mlp_bias=option == "biases")
    models = lora_twins(base, native_device, first=first, **OPTIONS[option])
    assert_same_step(models, tokens(native_device))
    assert_all_fused(models[0])


def test_a_step_agrees_on_every_backend(device):
    models = lora_twins(causal_lm("qwen3", layers=1), device)
    assert_same_step(models, tokens(device))
    assert_all_fused(models[0])


@pytest.mark.parametrize("offload", [False, True])
def test_the_kernels_serve_a_checkpointed_step(device, small_tiles, offload, monkeypatch):
    """In bf16 on a GPU, where fp32 goes to torch's GEMMs."""
    dtype, calls, backward = (
        torch.float32 if device.type == "cpu" else torch.bfloat16,
        [],
        FusedProducts.gate_backward,
    )
    monkeypatch.setattr(FusedProducts, "gate_backward", lambda *args: calls.append(1) or backward(*args))
    base = causal_lm("llama", layers=1, attention_bias=True, mlp_bias=True).to(dtype)
    models = lora_twins(base, device, offload=offload, r=1, lora_alpha=2)
    ours, eager = (stepped(checkpointed(model), tokens(device)) for model in models)
    limit = 1e-4 if dtype is torch.float32 else 0.1
    assert all((ours[name] - each).norm() <= limit * each.norm() for name, each in eager.items())
    assert len(calls) == (backends.forced == "triton") * (4 if offload else 1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "phi3", "gpt_neox", "gpt2"])
def test_checkpointing(native_device, model_type, reentrant):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    models = lora_twins(causal_lm(model_type, **no_dropout), native_device)
    assert_same_step([checkpointed(model, reentrant) for model in models], padded("right", native_device))
    assert_all_fused(models[0])


@pytest.mark.parametrize(("offload", "gemms"), [(False, 7 + 6), (True, 4 + 3 * 4 + 4 + 2 * 4)])
def test_recomputation_stops_early(native_device, small_tiles, offload, gemms, monkeypatch):
    """Forward makes all seven products. The last is never made again, and a tile's factors only once more."""
    model, _ = lora_twins(causal_lm("llama", layers=1), native_device, offload=offload)
    made, write = [], Group.write
    monkeypatch.setattr(Group, "write", lambda group, *args: made.extend(group.layers) or write(group, *args))
    stepped(checkpointed(model), tokens(native_device))
    assert len(made) == gemms


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_tiles(native_device, small_tiles, has_adapters, checkpoints):
    eager = causal_lm("llama", mlp_bias=True).to(native_device).train()
    eager = adapted(eager, bias="all") if has_adapters else eager
    models = polykernel.kernelize(copy.deepcopy(eager), offload=True), eager
    assert_same_step([*map(checkpointed, models)] if checkpoints else models, tokens(native_device))
    with torch.no_grad():
        assert_close(*(model(**tokens(native_device)).logits for model in models))


@pytest.mark.parametrize("offload", [False, True])
def test_small_products_outlast_a_checkpoint(native_device, small_tiles, offload):
    results = []
    for model in lora_twins(
        causal_lm("llama", hidden_size=96), native_device, offload=offload, r=1, lora_alpha=1
    ):
        first, second = (checkpointed(model)(**tokens(native_device, length=n)).loss for n in (9, 6))
        first.backward(retain_graph=True)
        (first + second).backward()
        results.append([each.grad for each in model.parameters() if each.requires_grad])
    assert_close(*results)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_tiles_save_nothing_of_the_inner_width(native_device, small_tiles, is_quantized):
    if is_quantized:
        pytest.importorskip("bitsandbytes")

    def widths(offload):
        base = causal_lm("llama").to(native_device)
        model, eager = lora_twins(quantized(base) if is_quantized else base, native_device, offload=offload)
        assert_same_step((model, eager), tokens(native_device))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.add(x.shape[-1:]) or x, lambda x: x):
            seen = set()
            model(**tokens(native_device))
        return seen

    assert widths(False) - widths(True) == {(48,)}


@pytest.mark.parametrize(
    "setting", ["bf16", "bf16 with autocast", "fp32 with autocast", "fp16 with autocast"]
)
def test_half_precision_is_as_close_to_float64_as_eager(native_device, setting):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[setting[:4]]
    ours, eager = lora_twins(causal_lm("llama").to(dtype), native_device)
    exact = stepped(copy.deepcopy(eager).double(), inputs := tokens(native_device))
    half = torch.bfloat16 if dtype is torch.float32 else dtype
    errors = []
    for model in (ours, eager):
        model.zero_grad()
        with torch.autocast(native_device.type, half) if "autocast" in setting else nullcontext():
            loss = model(**inputs).loss
        loss.backward()
        grads = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
        assert {grad.dtype for grad in grads.values()} == {torch.float32}
        errors.append(sum((grad - exact[name]).norm() / exact[name].norm() for name, grad in grads.items()))
    assert 0 < errors[0] < 2 * errors[1]
    assert_all_fused(ours)


def test_fp16_without_autocast_keeps_its_adapters_range(native_device):
    ours, _ = lora_twins(causal_lm("llama").half(), native_device)
    stepped(ours, tokens(native_device))
    assert "its dtypes differ" in reasons(ours, "linear")


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("offload", [False, True])
def test_dropout_agrees_given_the_same_masks(native_device, small_tiles, offload, checkpoints):
    ours, eager = lora_twins(
        causal_lm("llama"), native_device, offload=offload, lora_dropout=0.3, lora_bias=True
    )
    for dropout in (each for each in eager.modules() if isinstance(each, nn.Dropout)):
        dropout.forward = lambda x: x * torch.empty_like(x, dtype=torch.bool).bernoulli_(0.7) / 0.7
    ours = ours if checkpoints is None else checkpointed(ours, checkpoints == "reentrant")
    assert_same_step((ours, eager), inputs := tokens(native_device))
    assert_all_fused(ours)
    assert stepped(ours, inputs)["loss"] == stepped(ours, inputs)["loss"] != ours(**inputs).loss
    assert ours.eval()(**inputs).loss == ours(**inputs).loss


def test_dropout_is_alike_if_only_forward_is_watched(native_device):
    model = checkpointed(lora_twins(causal_lm("llama"), native_device, lora_dropout=0.3)[0], True)
    expected = stepped(model, inputs := tokens(native_device))

    def counted(**inputs):
        with FlopCounterMode(display=False):
            return type(model).forward(model, **inputs)

    model.forward = counted
    assert_close(stepped(model, inputs), expected)


def test_switching_disabling_and_merging(native_device):
    models, inputs = lora_twins(causal_lm("llama"), native_device), tokens(native_device)
    losses = []

    def change(action):
        for model in models:
            torch.manual_seed(3)
            action(model)
        assert_same_step(models, inputs)
        losses.append(models[0](**inputs).loss.item())

    other = partial(peft.LoraConfig, r=2, target_modules=["k_proj", "down_proj"], init_lora_weights=False)
    change(lambda model: model.add_adapter("other", other()))
    change(lambda model: model.set_adapter("other"))
    change(lambda model: model.base_model.set_adapter(["default", "other"]))
    change(lambda model: model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").scale_layer(9.0))
    assert len({*losses}) == 4
    for action in ("disable", "merge", "disable"):  # The last has to unmerge.
        results = []
        for model in models:
            with model.disable_adapter() if action == "disable" else model.merge_adapter() or nullcontext():
                results.append(model(**inputs).logits)
        assert_close(*results)
    assert_close(*(model.merge_and_unload()(**inputs).logits for model in models))


def test_an_update_through_data_is_seen(native_device):
    models, inputs = lora_twins(causal_lm("llama").bfloat16(), native_device), tokens(native_device)
    before = stepped(models[0], inputs)["loss"]
    for each in (each for model in models for each in model.parameters() if each.requires_grad):
        each.data.mul_(4)
    ours, eager = (stepped(model, inputs)["loss"] for model in models)
    assert abs(ours - eager) < abs(before - eager) / 4


def test_adapters_switched_off_before_a_checkpoints_backward(native_device):
    ours, eager = lora_twins(causal_lm("llama"), native_device)
    expected = stepped(eager, inputs := tokens(native_device))
    loss = checkpointed(ours)(**inputs).loss
    with ours.disable_adapter():
        ours(**inputs)
    loss.backward()
    assert_close({name: ours.get_parameter(name).grad for name in [*expected][1:]} | {"loss": loss}, expected)


def test_a_mixed_batch_of_adapters(native_device):
    models = [model.eval() for model in lora_twins(causal_lm("llama"), native_device)]
    inputs = {**tokens(native_device), "adapter_names": ["default", "__base__"]}
    assert_close(*(model(**inputs).logits for model in models))


def test_dora_runs_its_own_code(native_device):
    models = lora_twins(causal_lm("llama"), native_device, use_dora=True)
    assert_same_step(models, tokens(native_device))
    assert counts(models[0], "linear") == (0, 1)
    assert "DoRA" in reasons(models[0], "linear")


@pytest.mark.parametrize(
    "part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"]
)
@pytest.mark.parametrize("layer", ["self_attn.k_proj", "mlp.up_proj", "mlp.down_proj"])
def test_hooks_run(native_device, layer, part):
    models = lora_twins(causal_lm("llama", layers=1), native_device)
    for model in models:
        found = model.get_submodule(f"base_model.model.model.layers.0.{layer}{part}")
        found.register_forward_hook(lambda _, __, output: output * 3)
    assert_same_step(models, tokens(native_device))


def test_a_patch_of_pefts_forward_runs(native_device, monkeypatch):
    models, forward = lora_twins(causal_lm("llama"), native_device), peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: forward(self, x) * 2)
    assert_same_step(models, tokens(native_device))


@pytest.mark.parametrize("offload", [False, True])
def test_second_derivatives_and_a_second_backward(native_device, small_tiles, offload):
    results = []
    for model in lora_twins(causal_lm("llama", attn_implementation="eager"), native_device, offload=offload):
        parameters = [each for each in model.parameters() if each.requires_grad]
        loss = model(**tokens(native_device)).loss
        first = torch.autograd.grad(loss, parameters, retain_graph=True)
        again = torch.autograd.grad(loss, parameters, create_graph=True)
        results.append((first, again, torch.autograd.grad(sum(g.square().sum() for g in again), parameters)))
    assert_close(*results)


class Overwrites(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        x += self.second(x)
        return x.float().square().sum()


def test_an_input_may_be_overwritten(native_device):
    """PEFT saves only its fp32 copy."""
    config = peft.LoraConfig(target_modules=["first", "second"], init_lora_weights=False)
    eager = peft.get_peft_model(Overwrites().to(native_device, torch.bfloat16), config)
    ours, x = polykernel.kernelize(copy.deepcopy(eager)), torch.randn(5, 8, device=native_device).bfloat16()
    results = [stepped(model, {"x": x}, lambda loss: loss) for model in (ours, eager)]
    assert all((results[0][name] - each).norm() < 0.03 * each.norm() for name, each in results[1].items())
    assert_all_fused(ours)


def test_a_weight_that_changes_before_backward_raises(native_device):
    for model in lora_twins(causal_lm("llama"), native_device):
        loss = model(**tokens(native_device)).loss
        with torch.no_grad():
            model.base_model.model.model.layers[1].mlp.up_proj.lora_B.default.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_kept_loss_keeps_no_copy_of_the_adapters(native_device, monkeypatch):
    model = checkpointed(lora_twins(causal_lm("llama").bfloat16(), native_device)[0])
    copies, write = [], Group.write

    def writing(group, *args):
        write(group, *args)
        copies.append(weakref.ref(tree_leaves(group.products.copies)[0]))

    monkeypatch.setattr(Group, "write", writing)
    gc.disable()
    try:
        loss = model(**tokens(native_device)).loss
        assert len({id(each()) for each in copies}) == 8
        loss.backward()
        assert not any(each() is not None for each in copies)
    finally:
        gc.enable()


def test_adapters_that_need_no_cast_are_not_kept_as_copies(device, monkeypatch):
    model, groups, write = lora_twins(causal_lm("llama", layers=1), device)[0].bfloat16(), [], Group.write
    monkeypatch.setattr(Group, "write", lambda group, *args: groups.append(group) or write(group, *args))
    loss = checkpointed(model)(**tokens(device)).loss
    assert [group.products.copies for group in groups] == [None] * 4
    loss.backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


def test_the_saved_adapter_loads_in_plain_peft(native_device, tmp_path):
    base = causal_lm("llama")
    ours, _ = lora_twins(copy.deepcopy(base), native_device, first="kernelize")
    optimizer = torch.optim.AdamW([each for each in ours.parameters() if each.requires_grad], 0.05)
    stepped(ours, inputs := tokens(native_device))
    optimizer.step()
    ours.save_pretrained(tmp_path)
    plain = peft.PeftModel.from_pretrained(base.to(native_device), tmp_path)
    assert_close(ours(**inputs).logits, plain(**inputs).logits)


def test_copies_pickles_and_restore(native_device):
    ours, eager = lora_twins(causal_lm("llama"), native_device, first="kernelize")
    stepped(ours, inputs := tokens(native_device))
    torch.save(ours, file := io.BytesIO())
    for each in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_step((each, eager), inputs)
        assert_all_fused(each)
    assert_same_step((polykernel.restore(ours), eager), inputs)
    assert not linear_entries(ours)


def test_layers_are_adopted_where_only_the_decoder_is_called(native_device):
    ours, eager = lora_twins(causal_lm("llama"), native_device, first="kernelize")
    ids = tokens(native_device)["input_ids"]
    assert_close(*(model.model.model(ids).last_hidden_state for model in (ours, eager)))
    assert_all_fused(ours)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_kept_loss_keeps_no_frozen_weight(native_device, checkpoints):
    model, _ = lora_twins(causal_lm("llama"), native_device)
    (loss := (checkpointed(model) if checkpoints else model)(**tokens(native_device)).loss).backward()
    frozen = [weakref.ref(each) for name, each in model.named_parameters() if "base_layer" in name]
    del model
    gc.collect()
    assert len(frozen) == 14 and all(each() is None for each in frozen)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_the_first_qlora_step_drops_alike_in_both_passes(native_device, monkeypatch):
    """bitsandbytes casts a bias in its first call. On a GPU, torch's dropout is unlike ours."""
    pytest.importorskip("bitsandbytes")
    base = peft.prepare_model_for_kbit_training(
        quantized(causal_lm("qwen2").to(native_device, torch.bfloat16))
    )
    model = checkpointed(polykernel.kernelize(adapted(base, lora_dropout=0.3)), True)
    monkeypatch.setattr(torch.nn.functional, "_VF", SimpleNamespace(dropout=lambda x, p, trains: x))
    first, second = (stepped(model, tokens(native_device)) for _ in range(2))
    assert "set its 4-bit layer up" in reasons(model, "linear")
    assert all((first[name] - each).norm() < 0.1 * each.norm() for name, each in second.items())


def test_a_restored_layer_stays_so(native_device):
    ours, _ = lora_twins(causal_lm("llama"), native_device)
    polykernel.restore(ours.model.model.layers[0].mlp.up_proj)
    stepped(ours, tokens(native_device))
    assert len(linear_entries(ours)) == 13


def test_projections_share_their_nodes(native_device):
    model, _ = lora_twins(causal_lm("llama", layers=1), native_device)
    model.enable_input_require_grads()
    names = [type(node).__name__ for node in nodes(model(**tokens(native_device)).loss)]
    assert (names.count("GroupedProjectionBackward"), names.count("GroupedMlpBackward")) == (2, 1)


@pytest.mark.parametrize(("rank", "products"), [(1, 4), (4, 4 + 3 + 1)])
def test_only_large_products_are_made_again(native_device, rank, products, monkeypatch):
    model, _ = lora_twins(causal_lm("llama", layers=1, hidden_size=96), native_device, r=rank)
    made, narrow = [], Group.narrow
    monkeypatch.setattr(Group, "narrow", lambda *args, **kw: made.append(narrow(*args, **kw)) or made[-1])
    stepped(checkpointed(model), tokens(native_device))
    assert len({id(each) for each in made}) == products


def test_generate(native_device):
    models = [model.eval() for model in lora_twins(causal_lm("llama"), native_device)]
    prompt = tokens(native_device)["input_ids"]
    assert_close(*(model.generate(input_ids=prompt, max_new_tokens=5, do_sample=False) for model in models))
    assert_all_fused(models[0])
