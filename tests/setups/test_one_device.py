"""Adapters, checkpointing, mixed precision, generation, and a model's life around training."""

import copy
import pickle

import pytest
import torch
from layers.models import causal_lm
from setups.training import assert_near, batch, changes, pair, step, weights, with_lora

import polykernel

transformers = pytest.importorskip("transformers")


def test_the_watch_tells_a_reference_from_a_kernel(seen):
    step(pair("cpu")[0].double(), batch())
    with pytest.raises(AssertionError):
        seen.assert_kernels_ran()


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
@pytest.mark.parametrize("first", ["kernelize", "lora"])
def test_lora_over_frozen_weights(native_device, seen, first, checkpointing):
    model, untouched = pair(native_device)
    if first == "lora":
        model = polykernel.kernelize(with_lora(polykernel.restore(model)))
    models = model if first == "lora" else with_lora(model), with_lora(untouched)
    for each in models if checkpointing else ():
        each.gradient_checkpointing_enable(checkpointing)
        each.enable_input_require_grads()
    ours, eager = (step(each, batch(native_device)) for each in models)
    assert_near(ours, eager)
    assert all("lora" in name for name in ours.keys() - {"loss"})
    seen.assert_all_fused(1)


def test_an_adapter_can_be_disabled_and_merged(native_device, seen):
    def losses(model):
        with model.disable_adapter():
            disabled = model(**batch(native_device)).loss
        return {"disabled": disabled, "merged": model.merge_and_unload()(**batch(native_device)).loss}

    assert_near(*(losses(with_lora(model)) for model in pair(native_device)), 1e-5)
    seen.assert_all_fused(2)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(native_device, seen, reentrant, family):
    def checkpointed(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.forward = torch.autocast(native_device.type, torch.bfloat16)(model.forward)
        return step(model, batch(native_device))

    assert_near(*map(checkpointed, pair(native_device, family)), 0.05)
    seen.assert_all_fused(1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_covers_the_loss(native_device, seen, reentrant):
    def checkpointed(model):
        inputs = batch(native_device)
        torch.utils.checkpoint.checkpoint(
            lambda embedded: model(inputs_embeds=embedded, labels=inputs["labels"], use_cache=False).loss,
            model.get_input_embeddings()(inputs["input_ids"]),
            use_reentrant=reentrant,
        ).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_near(*map(checkpointed, pair(native_device)))
    seen.assert_all_fused(2)


def test_fp16_with_a_scaler_skips_the_same_steps(native_device, seen):
    def train(model):
        before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 0.05)
        # The first scale overflows, and the next is far from doing so.
        scaler = torch.amp.GradScaler(native_device.type, init_scale=2.0**40, backoff_factor=2.0**-30)
        for seed in range(3):
            with torch.autocast(native_device.type, torch.float16):
                loss = model(**batch(native_device, seed)).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2.0**10
        return changes(model, before)

    assert_near(*map(train, pair(native_device)), 0.01)
    seen.assert_all_fused(3)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_generate(native_device, seen, options):
    prompt = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]], device=native_device)
    options = options | {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "do_sample": False,
        "disable_compile": True,
    }
    ours, eager = (
        model.eval().generate(
            prompt, attention_mask=prompt != 0, return_dict_in_generate=True, output_logits=True, **options
        )
        for model in pair(native_device)
    )
    assert torch.equal(ours.sequences, eager.sequences)
    assert_near(dict(enumerate(ours.logits)), dict(enumerate(eager.logits)))
    seen.assert_kernels_ran()


def test_built_on_the_meta_device(native_device, seen):
    _, untouched = pair(native_device)
    with torch.device("meta"):
        model = polykernel.kernelize(causal_lm("qwen3").train())
    model.to_empty(device=native_device).load_state_dict(untouched.state_dict())
    for name, buffer in untouched.named_buffers():
        model.get_buffer(name).copy_(buffer)
    seen.clear()
    assert_near(step(model, batch(native_device)), step(untouched, batch(native_device)))
    seen.assert_all_fused(1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)], ids=str)
def test_moved_and_cast_afterwards(native_device, seen, dtype, tolerance):
    models = [model.to(native_device, dtype) for model in pair("cpu")]
    assert_near(*(step(model, batch(native_device)) for model in models), tolerance)
    seen.assert_all_fused(1)


def from_disk(model, folder):
    model.save_pretrained(folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).to(model.device).train()
    assert polykernel.report(loaded).replaced == []
    return polykernel.kernelize(loaded)


def with_dill(model):
    """`datasets.map` hashes its function in this way, and sends it to other processes."""
    dill = pytest.importorskip("dill")
    return dill.loads(dill.dumps(model))


HISTORIES = {
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "dill, twice over": lambda model, _: with_dill(with_dill(copy.deepcopy(model))),
    "save_pretrained": from_disk,
    "kernelized twice": lambda model, _: polykernel.kernelize(model),
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_a_model_that_has_trained_goes_on(native_device, seen, tmp_path, history):
    model, untouched = pair(native_device, tie_word_embeddings=True)
    step(model, batch(native_device, seed=1))
    model = history(model, tmp_path)
    seen.clear()
    assert_near(step(model, batch(native_device)), step(untouched, batch(native_device)))
    seen.assert_all_fused(1)


@pytest.mark.parametrize("history", ["deepcopy", "pickle"])
def test_transformers_own_kernels_do_not_reset_ours(tmp_path, history):
    pytest.importorskip("kernels")
    model, untouched = pair("cpu")
    model = HISTORIES[history](from_disk(model, tmp_path), None)
    before = polykernel.report(model)
    for reset in (model.eval, model.train, getattr(model, "reset_kernels", model.train)):
        reset()
        assert polykernel.report(model) == before
    assert before.skipped == []
    assert_near(step(model, batch()), step(untouched, batch()))
    assert "set_use_kernels" not in vars(polykernel.restore(model))


@pytest.mark.parametrize("hooked_first", [False, True])
def test_hooks_on_every_module_see_what_they_saw(native_device, seen, hooked_first):
    def hook_all(model):
        values = {}

        def keep(name, tensors):
            tensor = tensors[0] if isinstance(tensors, tuple) else tensors
            if isinstance(tensor, torch.Tensor):
                values[name] = tensor.detach()

        for path, module in model.named_modules():
            module.register_forward_hook(lambda _, __, output, path=path: keep(path, output))
            if not module._modules and not isinstance(module, torch.nn.Embedding):
                module.register_full_backward_hook(lambda _, grad, __, path=path: keep(f"d {path}", grad))
        return values

    model, untouched = pair(native_device)
    ours, eager = hook_all(polykernel.restore(model) if hooked_first else model), hook_all(untouched)
    if hooked_first:
        polykernel.kernelize(model)
    assert ours == {}
    assert_near(step(model, batch(native_device)), step(untouched, batch(native_device)))
    assert_near(ours, eager)
    assert seen["rms_norm"] == 9 and seen["reference"] == 0


def test_the_random_state_is_left_alone(native_device, seen):
    def states_and_step(model, prepare):
        torch.manual_seed(7)
        results = step(prepare(model), batch(native_device))
        return results | {"next": torch.rand(4), "next on the device": torch.rand(4, device=native_device)}

    model, untouched = pair(native_device, attention_dropout=0.3)
    assert_near(states_and_step(model, polykernel.kernelize), states_and_step(untouched, lambda same: same))
    seen.assert_all_fused(1)


@pytest.mark.parametrize("first", ["kernelize", "dispatch"])
@pytest.mark.parametrize("offloaded", [None, "model.layers.1", "lm_head"])
def test_spread_by_a_device_map(native_device, seen, tmp_path, offloaded, first):
    accelerate = pytest.importorskip("accelerate")
    model, untouched = pair(native_device)
    parts = (
        "model.embed_tokens",
        "model.rotary_emb",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "lm_head",
    )
    here = "cpu" if native_device.type == "cpu" else native_device.index
    places = {part: "disk" if part == offloaded else here for part in parts}
    model = model if first == "kernelize" else polykernel.restore(model)
    accelerate.dispatch_model(model, places, offload_dir=tmp_path, force_hooks=True)
    model = model if first == "kernelize" else polykernel.kernelize(model)
    ours, eager = (step(each, batch(native_device)) for each in (model, untouched))
    # Accelerate keeps no gradients of what it offloads.
    assert_near(ours, {name: grad for name, grad in eager.items() if not name.startswith(offloaded or " ")})
    seen.assert_all_fused(0 if offloaded == "lm_head" else 1)
