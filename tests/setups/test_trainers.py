"""transformers' Trainer and TRL's SFTTrainer."""

from functools import partial, wraps

import pytest
import torch
from layers.batches import entry
from setups.trainers import (
    ACCUMULATED,
    EVALUATED,
    STEPS,
    assert_learnt_the_text,
    finetune,
    plain_trainer,
    sft_trainer,
    trained,
    transformers,
)
from setups.training import assert_near, batch, pair, step
from setups.watch import FUSED

import polykernel

accelerate = pytest.importorskip("accelerate")
Accelerator, AcceleratorState = accelerate.Accelerator, accelerate.state.AcceleratorState
pytestmark = pytest.mark.usefixtures("fresh_accelerator")
PRECISIONS = pytest.mark.parametrize(
    ("bf16", "tolerance"), [(False, 1e-3), (True, 0.08)], ids=["fp32", "bf16"]
)


@PRECISIONS
def test_trainer_never_computes_the_logits(native_device, seen, tmp_path, bf16, tolerance):
    ours, eager = (
        trained(plain_trainer(model, tmp_path, native_device, bf16=bf16)) for model in pair(native_device)
    )
    assert_near(ours, eager, tolerance)
    seen.assert_all_fused(STEPS * ACCUMULATED + 2 * EVALUATED)


@pytest.mark.parametrize("make", [plain_trainer, sft_trainer])
def test_resuming_gives_the_same_run(native_device, seen, tmp_path, make):
    first, second = (pair(native_device)[0] for _ in range(2))
    expected = trained(make(first, tmp_path, native_device, bf16=False))
    seen.clear()
    resumed = make(second, tmp_path, native_device, bf16=False)
    assert_near(trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), expected)
    seen.assert_all_fused(2 * ACCUMULATED + EVALUATED if make is plain_trainer else 0)


def test_a_second_trainer_of_the_same_model_still_fuses(native_device, seen, tmp_path):
    model, _ = pair(native_device)
    for _ in range(2):
        trainer = plain_trainer(model, tmp_path, native_device, bf16=True, max_steps=1, eval_strategy="no")
        trainer.evaluate()
        trainer.train()
        trainer.save_model()
    seen.assert_all_fused(2 * (EVALUATED + ACCUMULATED))


@PRECISIONS
def test_metrics_get_the_logits(native_device, seen, tmp_path, bf16, tolerance):
    found = []

    def keep(prediction):
        found.append({"logits": torch.from_numpy(prediction.predictions)})
        return {}

    for model in pair(native_device):
        plain_trainer(model, tmp_path, native_device, keep, bf16=bf16).evaluate()
    assert_near(*found, tolerance)
    assert seen[FUSED] == seen["logits"] == EVALUATED


@PRECISIONS
def test_sft_trainer_keeps_its_metrics_without_the_logits(native_device, seen, tmp_path, bf16, tolerance):
    logged, models = ("loss", "eval_loss", "entropy", "eval_entropy"), pair(native_device)
    trainers = [sft_trainer(model, tmp_path, native_device, bf16=bf16) for model in models]
    head_calls = []
    models[0].lm_head.register_forward_hook(lambda *_: head_calls.append(1))
    logged += () if bf16 else ("mean_token_accuracy",)  # A rounding can change which token wins.
    assert_near(*(trained(trainer, logged) for trainer in trainers), tolerance)
    seen.assert_kernels_ran()
    assert head_calls == []


def test_an_sft_trainer_that_takes_the_models_own_loss(native_device, seen, tmp_path):
    def with_trainers_loss(cls):
        names = "compute_loss", "prediction_step"
        return type("Fused", (cls,), {name: getattr(transformers.Trainer, name) for name in names})

    model, untouched = pair(native_device)
    ours = trained(sft_trainer(model, tmp_path, native_device, with_trainers_loss, bf16=False))
    assert_near(ours, trained(sft_trainer(untouched, tmp_path, native_device, bf16=False)), 1e-3)
    seen.assert_all_fused(STEPS * ACCUMULATED + 2 * EVALUATED)


def test_the_fine_tuning_example(native_device, seen, tmp_path, capsys):
    assert_learnt_the_text(finetune(tmp_path, native_device))
    assert "rms_norm (" in capsys.readouterr().out
    seen.assert_all_fused(10 + 2 * 4)


@PRECISIONS
@pytest.mark.parametrize("has_metrics", [False, True])
def test_trainer_on_padded_batches(native_device, tmp_path, bf16, tolerance, has_metrics):
    def mean_logit(prediction):
        return {"logit": float(abs(prediction.predictions.clip(-9)).mean())}

    def run(model):
        trainer = plain_trainer(
            model, tmp_path, native_device, mean_logit if has_metrics else None, bf16=bf16
        )
        for index, example in enumerate((*trainer.train_dataset, *trainer.eval_dataset)):
            real = 8 if index == 0 else 3 + index % 4
            example["attention_mask"] = [1] * real + [0] * (8 - real)
            example["labels"][real:] = [-100] * (8 - real)
        return trained(trainer, ("loss", "eval_loss", *["eval_logit"] * has_metrics))

    assert_near(*map(run, models := pair(native_device)), tolerance)
    assert entry(models[0], "padding").calls == STEPS * ACCUMULATED + (1 if has_metrics else 2 * EVALUATED)


def twin_trainers(folder, device, **options):
    return (plain_trainer(pair(device)[1], folder, device, **options) for _ in range(2))


@PRECISIONS
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_kernelized_trainer_keeps_the_fused_loss(native_device, seen, tmp_path, bf16, tolerance, smoothing):
    ours, eager = twin_trainers(tmp_path, native_device, bf16=bf16, label_smoothing_factor=smoothing)
    for example in (*ours.train_dataset[1:], *eager.train_dataset[1:]):
        example["labels"][5:] = [-100] * 3
    for trainer in (ours, eager):
        for index, example in enumerate(trainer.train_dataset):
            example["attention_mask"] = [1] * 5 + [index == 0] * 3
    assert_near(trained(polykernel.kernelize(ours)), trained(eager), tolerance)
    seen.assert_all_fused(STEPS * ACCUMULATED + 2 * EVALUATED)
    assert entry(ours, "padding").calls == STEPS * ACCUMULATED


def with_penalty(output):
    output["loss"] = output.loss + 10 * output.logits.square().mean()
    return output


class Penalised(torch.nn.Module):
    def forward(self, input_ids, labels, attention_mask=None):
        return with_penalty(self.inner(input_ids, attention_mask, labels=labels))


class PenalisedModel(transformers.PreTrainedModel):
    _supports_sdpa = True

    def forward(self, input_ids, labels, attention_mask=None):
        return Penalised.forward(self, input_ids, labels, attention_mask)


def reading_the_pads(model, way):
    if way in ("module", "PreTrainedModel"):
        outer = Penalised() if way == "module" else PenalisedModel(model.config)
        outer.inner = model
        return outer
    if "PEFT" in way:
        peft = pytest.importorskip("peft")
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    if "hook" in way:
        model.register_forward_hook(lambda _, __, output: with_penalty(output))
    elif "forward" in way:
        forward = model.forward
        model.forward = wraps(forward)(lambda **given: with_penalty(forward(**given)))
    return model


@pytest.mark.parametrize(
    "way", ["module", "PreTrainedModel", "hook", "forward", "PEFT's hook", "PEFT's forward", "PEFT alone"]
)
def test_code_round_a_trainers_model_sees_the_pads(native_device, tmp_path, way):
    models = [reading_the_pads(each, way) for each in pair(native_device)]
    ours, eager = (plain_trainer(each, tmp_path, native_device, save_strategy="no") for each in models)
    for example in (*ours.train_dataset[1:], *eager.train_dataset[1:]):
        example["labels"][5:], example["attention_mask"] = [-100] * 3, [1] * 5 + [0] * 3
    for trainer in (ours, eager):
        trainer.train_dataset[0]["attention_mask"] = [1] * 8
    assert_near(trained(polykernel.kernelize(ours)), trained(eager), 1e-3)
    assert way != "PEFT alone" or entry(ours, "padding").calls == STEPS * ACCUMULATED


@pytest.mark.slow
def test_a_compiling_trainer_compiles_below_the_head(native_device, seen, tmp_path):
    eager, _ = twin_trainers(tmp_path, native_device)
    expected, counts = trained(eager), torch._dynamo.utils.counters["stats"]
    graphs = counts["unique_graphs"]
    torch._dynamo.reset()
    AcceleratorState._reset_state(reset_partial_state=True)
    ours, _ = twin_trainers(tmp_path, native_device, torch_compile=True, torch_compile_backend="aot_eager")
    torch.backends.cuda.matmul.allow_tf32 = False  # Trainer and Accelerate turn it on when they compile.
    assert_near(trained(polykernel.kernelize(ours)), expected, 1e-3)
    assert counts["unique_graphs"] > graphs
    assert (seen[FUSED], seen["logits"]) == (STEPS * ACCUMULATED + 2 * EVALUATED, 0)
    assert ours.accelerator.state.dynamo_plugin.backend.value == "AOT_EAGER"
    assert polykernel.restore(ours).model.model._compiled_call_impl is None


def test_a_trainer_that_makes_its_models_is_refused(native_device, tmp_path):
    trainer, _ = twin_trainers(tmp_path, native_device)
    trainer.model_init = lambda: trainer.model
    with pytest.raises(ValueError, match="inside its model_init"):
        polykernel.kernelize(trainer)


ORDERS = {
    "after prepare": ("prepare", "kernelize"),
    "prepared twice": ("prepare", "prepare_again", "kernelize"),
    "twice": ("kernelize", "prepare", "kernelize"),
    "after unwrap_model": ("kernelize", "prepare", "unwrap", "kernelize"),
    "unwrapped": ("kernelize", "prepare", "unwrap", "train"),
    "unwrapped after all": ("prepare", "kernelize", "unwrap", "train"),
    "restored between": ("prepare", "kernelize", "restore", "kernelize"),
}


@pytest.mark.parametrize("order", ORDERS)
def test_accelerate_in_any_order(native_device, seen, order):
    accelerator = Accelerator(mixed_precision="bf16", cpu=native_device.type == "cpu")
    actions = {
        "prepare": accelerator.prepare,
        "prepare_again": accelerator.prepare_model,
        "unwrap": partial(accelerator.unwrap_model, keep_fp32_wrapper=False),
        "train": lambda model: model.train(),
    }
    results = []
    for own in ({"kernelize": polykernel.kernelize, "restore": polykernel.restore}, {}):
        model = pair(native_device)[1]
        for name in ORDERS[order]:
            model = (actions | own).get(name, lambda model: model)(model)
        results.append(step(model, batch(native_device)))
    assert_near(*results, 1e-3 if "unwrap" in ORDERS[order] else 0.05)
    seen.assert_all_fused(1)


def test_restore_keeps_accelerates_autocast(native_device):
    accelerator = Accelerator(mixed_precision="bf16", cpu=native_device.type == "cpu")
    ours, eager = (accelerator.prepare(model) for model in pair(native_device))
    torch.testing.assert_close(
        *(m(**batch(native_device)).logits for m in (polykernel.restore(ours), eager)), rtol=0, atol=0
    )


@pytest.mark.parametrize("hooks", ["save_on_cpu", "pinned", "copies"])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "granite"])
def test_hooks_that_offload_saved_tensors(native_device, seen, hooks, family):
    graph, results = torch.autograd.graph, []
    for model in pair(native_device, family, tie_word_embeddings=True):
        copies = graph.saved_tensors_hooks(
            lambda x: x.detach().to("cpu", copy=True), lambda x: x.to(native_device)
        )
        with copies if hooks == "copies" else graph.save_on_cpu(pin_memory=hooks == "pinned"):
            results.append(step(model, batch(native_device)))
    assert_near(*results)
    seen.assert_all_fused(1)
