"""TRL's trainers on a tiny model, with whichever release is installed."""

import importlib
import warnings

import pytest
import torch
from layers.models import causal_lm
from setups.trainers import settings, tokenizer
from setups.training import VOCABULARY, changes, weights

trl, datasets, peft, transformers = map(pytest.importorskip, ("trl", "datasets", "peft", "transformers"))

STEPS = 2
HAS_CHUNKED_HEAD = hasattr(importlib.import_module("trl.trainer.utils"), "add_fused_lm_head")
TRAINERS = "SFT", "DPO", "KTO", "GRPO", "RLOO", "GKD", "Distillation"
_TIMES = "runtime", "per_second", "time", "flos", "mfu"


def classes_of(name):
    with warnings.catch_warnings(action="ignore"):
        home = (
            trl
            if hasattr(trl, f"{name}Trainer")
            else importlib.import_module(f"trl.experimental.{name.lower()}")
        )
        return getattr(home, f"{name}Trainer"), getattr(home, f"{name}Config")


def _tokenizer():
    made = tokenizer(pad_token="0")
    made.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    return made


def saved(folder, seed=0, dtype=torch.float32, family="qwen3", **options):
    """TRL loads a reference model by its policy's path."""
    if not (path := folder / f"{family}{seed}").exists():
        model = causal_lm(family, pad_token_id=0, bos_token_id=1, eos_token_id=2, **options)
        torch.manual_seed(seed)
        for each in model.parameters() if seed else ():
            each.data += 0.1 * torch.randn_like(each)
        model.save_pretrained(path)
        _tokenizer().save_pretrained(path)
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)


def _rows(name):
    generator = torch.Generator().manual_seed(0)

    def text(most):
        count = int(torch.randint(2, most, (), generator=generator))
        return "".join(f" {n}" for n in torch.randint(3, VOCABULARY, (count,), generator=generator).tolist())

    for index in range(16):
        prompt, first, second = text(6), text(9), text(9)
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": first}]
        yield {
            "SFT": {"prompt": prompt, "completion": first},
            "DPO": {"prompt": prompt, "chosen": first, "rejected": second},
            "KTO": {"prompt": prompt, "completion": first, "label": index % 2 == 0},
            "GKD": {"messages": chat},
            "Distillation": {"prompt": chat[:1]} if HAS_CHUNKED_HEAD else {"messages": chat},
        }.get(name, {"prompt": prompt})


def reward(completion_ids, **_):
    return [float(sum(each) % 5) for each in completion_ids]


_SAMPLING = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.8, "beta": 0.1}
_OPTIONS = {
    "GRPO": _SAMPLING,
    "RLOO": _SAMPLING,
    "GKD": {"max_new_tokens": 5, "lmbda": 0.5, "beta": 0.3},
    "Distillation": {"max_completion_length": 5, "beta": 0.3, "temperature": 1.2},
}


def trainer_of(name, folder, device, *, lora=False, model=None, adapt=lambda cls: cls, **options):
    cls, config = classes_of(name)
    usual = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "bf16": False,
    }
    options = {**usual, "save_strategy": "no", **_OPTIONS.get(name, {}), **options}
    dtype = torch.bfloat16 if options["bf16"] else torch.float32
    arguments = config(**settings(folder, device, **options))
    arguments._n_gpu = min(arguments.n_gpu, 1)
    data = datasets.Dataset.from_list([*_rows(name)])
    given = {"args": arguments, "train_dataset": data, "eval_dataset": data.select(range(4))}
    given |= {"reward_funcs": reward} if name in ("GRPO", "RLOO") else {}
    given |= {"teacher_model": saved(folder, 1, dtype)} if name in ("GKD", "Distillation") else {}
    given |= {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear")} if lora else {}
    if name == "DPO" and not (lora or HAS_CHUNKED_HEAD):  # It would load its own in fp32.
        given["ref_model"] = saved(folder, 0, dtype)
    model = saved(folder, 0, dtype) if model is None else model
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return adapt(cls)(model=model, processing_class=_tokenizer(), **given)


def run(trainer):
    """The weights' changes, and every logged number but the times."""
    before = weights(trainer.model)
    transformers.set_seed(0)
    with warnings.catch_warnings(action="ignore"):
        trainer.train()
    history = trainer.state.log_history
    names = {name for entry in history for name in entry if not any(part in name for part in _TIMES)}
    logged = {name: [entry[name] for entry in history if entry.get(name) is not None] for name in names}
    return changes(trainer.model, before), {
        name: torch.tensor(each, dtype=torch.float64) for name, each in logged.items()
    }
