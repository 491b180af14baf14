"""transformers' Trainer and TRL's SFTTrainer."""

import re

import pytest
import torch
from layers.batches import entry
from setups.trainers import (
    ACCUMULATED,
    EVALUATED,
    ROOT,
    STEPS,
    assert_learnt_the_text,
    finetune,
    plain_trainer,
    sft_trainer,
    trained,
)
from setups.training import assert_near, pair
from setups.watch import FUSED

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


def test_the_manuals_sft_trainer_takes_the_models_own_loss(native_device, seen, tmp_path):
    def from_the_manual(_):
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.DOTALL)
        exec(next(block for block in blocks if "class FusedSFTTrainer" in block), scope := {})
        return scope["FusedSFTTrainer"]

    model, untouched = pair(native_device)
    ours = trained(sft_trainer(model, tmp_path, native_device, from_the_manual, bf16=False))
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
