"""Short runs of transformers' Trainer, TRL's SFTTrainer and the example."""

import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from setups.training import VOCABULARY, batch, changes, pair, weights

transformers, tokenizers, _ = map(pytest.importorskip, ("transformers", "tokenizers", "accelerate"))

ROOT = Path(__file__).parents[2]
STEPS, ACCUMULATED, EVALUATED = 4, 2, 3
# With this epsilon, the update shows the size of the clipped gradient.
ADAMW = {"optim": "adamw_torch_fused", "max_grad_norm": 0.1, "adam_epsilon": 1e-2, "weight_decay": 0.1}
ADAMW |= {"bf16": False, "eval_strategy": "no", "save_strategy": "no"}


def tokenizer(**special):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="1", eos_token="2", **special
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
    data = {"train_dataset": examples(16, 0), "eval_dataset": examples(2 * EVALUATED, 1)}
    return transformers.Trainer(model, arguments, compute_metrics=compute_metrics, **data)


def sft_trainer(model, folder, device, adapt=lambda cls: cls, **options):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    arguments = trl.SFTConfig(**settings(folder, device, **options))
    arguments._n_gpu = min(arguments.n_gpu, 1)
    train, test = (datasets.Dataset.from_list(examples(*size)) for size in ((16, 0), (2 * EVALUATED, 1)))
    return adapt(trl.SFTTrainer)(
        model, arguments, None, train, test, processing_class=tokenizer(pad_token="0")
    )


def inner_optimizer(trainer):
    return getattr(trainer.optimizer, "optimizer", trainer.optimizer)


def trained(trainer, logged=("loss", "eval_loss"), **options):
    """The weights' changes, and the logged curves."""
    before = weights(trainer.model)
    trainer.train(**options)
    history = trainer.state.log_history
    curves = {name: torch.tensor([entry[name] for entry in history if name in entry]) for name in logged}
    assert all(len(curve) >= 2 for curve in curves.values())
    return changes(trainer.model, before) | curves


def finetune(folder, device):
    """Runs the example on a tiny model and a text as Windows saves it. Returns the folder of the result."""
    start, text, tuned = folder / "tiny model", folder / "my text.txt", folder / "tuned"
    has_ranks = torch.distributed.is_initialized()
    if not has_ranks or torch.distributed.get_rank() == 0:
        pair("cpu")[1].save_pretrained(start)
        tokenizer().save_pretrained(start)  # Like SmolLM2's, it cannot pad.
        text.write_bytes(("3 4 5 6 7\r\n" * 50).encode("utf-8-sig"))
    if has_ranks:
        torch.distributed.barrier()
    paths = ["--model", str(start), "--text", str(text), "--output", str(tuned)]
    options = "--steps 10 --batch 2 --length 8 --learning-rate 0.02" + " --cpu" * (device.type == "cpu")
    with patch("sys.argv", ["finetune.py", *paths, *options.split()]):
        runpy.run_path(str(ROOT / "examples" / "finetune.py"))["main"]()
    return tuned


def assert_learnt_the_text(folder):
    tokens = torch.tensor([[3, 4, 5, 6, 7, 3, 4]])
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    assert logits[0, :-1].argmax(-1).tolist() == tokens[0, 1:].tolist()
