"""transformers' Trainer and TRL's SFTTrainer."""

import os
from unittest.mock import patch

import pytest
import torch
from setups.training import VOCABULARY, assert_near, batch, changes, llamas, weights
from setups.watch import FUSED

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

STEPS, ACCUMULATED, EVALUATED = 4, 2, 3
PRECISIONS = pytest.mark.parametrize(
    ("bf16", "tolerance"), [(False, 1e-3), (True, 0.08)], ids=["fp32", "bf16"]
)


def examples(count, seed):
    columns = batch(seed=seed, rows=count)
    return [{name: column[row].tolist() for name, column in columns.items()} for row in range(count)]


def settings(folder, device, **options):
    return {
        "output_dir": str(folder),
        "use_cpu": device.type == "cpu",
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": ACCUMULATED,
        # Adam, or clipping, would hide a gradient of the wrong size.
        "optim": "sgd",
        "max_grad_norm": 0.0,
        "learning_rate": 0.05,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "report_to": [],
        **options,
    }


def plain_trainer(model, folder, device, compute_metrics=None, **options):
    arguments = transformers.TrainingArguments(**settings(folder, device, **options))
    arguments._n_gpu = min(arguments.n_gpu, 1)  # No DataParallel on a machine with several.
    data = {"train_dataset": examples(12, 0), "eval_dataset": examples(2 * EVALUATED, 1)}
    return transformers.Trainer(model, arguments, compute_metrics=compute_metrics, **data)


def sft_trainer(model, folder, device, **options):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    )
    arguments = trl.SFTConfig(**settings(folder, device, **options))
    arguments._n_gpu = min(arguments.n_gpu, 1)
    train, test = (datasets.Dataset.from_list(examples(*size)) for size in ((12, 0), (2 * EVALUATED, 1)))
    return trl.SFTTrainer(model, arguments, None, train, test, processing_class=tokenizer)


def trained(trainer, logged=("loss", "eval_loss"), **options):
    """The weights' changes, and the logged curves."""
    before = weights(trainer.model)
    trainer.train(**options)
    history = trainer.state.log_history
    curves = {name: torch.tensor([entry[name] for entry in history if name in entry]) for name in logged}
    assert all(len(curve) >= 2 for curve in curves.values())
    return changes(trainer.model, before) | curves


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """Accelerate keeps its device and precision for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    with patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@PRECISIONS
def test_trainer_never_computes_the_logits(native_device, seen, tmp_path, bf16, tolerance):
    ours, eager = (
        trained(plain_trainer(model, tmp_path, native_device, bf16=bf16)) for model in llamas(native_device)
    )
    assert_near(ours, eager, tolerance)
    seen.assert_all_fused(STEPS * ACCUMULATED + 2 * EVALUATED)


@pytest.mark.parametrize("make", [plain_trainer, sft_trainer])
def test_resuming_gives_the_same_run(native_device, seen, tmp_path, make):
    first, second = (llamas(native_device)[0] for _ in range(2))
    expected = trained(make(first, tmp_path, native_device, bf16=False))
    seen.clear()
    resumed = make(second, tmp_path, native_device, bf16=False)
    assert_near(trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), expected)
    seen.assert_all_fused(2 * ACCUMULATED + EVALUATED if make is plain_trainer else 0)


def test_a_second_trainer_of_the_same_model_still_fuses(native_device, seen, tmp_path):
    model, _ = llamas(native_device)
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

    for model in llamas(native_device):
        plain_trainer(model, tmp_path, native_device, keep, bf16=bf16).evaluate()
    assert_near(*found, tolerance)
    assert seen[FUSED] == seen["logits"] == EVALUATED


@PRECISIONS
def test_sft_trainer_keeps_its_metrics_without_the_logits(native_device, seen, tmp_path, bf16, tolerance):
    logged, models = ("loss", "eval_loss", "entropy", "eval_entropy"), llamas(native_device)
    trainers = [sft_trainer(model, tmp_path, native_device, bf16=bf16) for model in models]
    head_calls = []
    models[0].lm_head.register_forward_hook(lambda *_: head_calls.append(1))
    logged += () if bf16 else ("mean_token_accuracy",)  # A rounding can change which token wins.
    assert_near(*(trained(trainer, logged) for trainer in trainers), tolerance)
    seen.assert_kernels_ran()
    assert head_calls == []
