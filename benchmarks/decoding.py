"""`generate` on an NVIDIA GPU, beside the untouched model, torch.compile and the limit that memory sets.

    python benchmarks/decoding.py results.json      # needs peft, bitsandbytes and trl
    python benchmarks/decoding.py results.json --jobs 1b 8b --contenders polykernel

The models have published shapes and random weights, in bf16. A call makes 128 greedy tokens, and its rate is
steps a second over the whole call. `decoding` leaves out the time of a call that makes only the first token.
The limit is the copy rate over the bytes of weights that a step reads. "compile" has a static cache and
transformers' default `compile_config`, and "both" is that on a kernelized model. "static" is a kernelized
model with just the static cache, for which an untouched one would compile too.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import steps
import torch
import with_unsloth
from models import EXPERT_FIELDS, FIELDS, MODELS
from steps import DEVICE, LLAMA_1B, LLAMA_8B, QWEN, TINY_SHAPE, Result, attempt
from transformers import AutoConfig, CompileConfig

import polykernel
from polykernel.measure.compare.lora import quantized, with_lora
from polykernel.measure.compare.models import copy_sharing_weights, random_model, weight_bytes
from polykernel.measure.devices import release_memory
from polykernel.measure.system import describe_system
from polykernel.measure.timing import COMPILE, EAGER, OURS, wall_seconds

BOTH, STATIC, GRPO = "both", "static", "grpo"
CONTENDERS = OURS, EAGER, COMPILE, BOTH, STATIC
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 0.9}
EXPERTS = "Qwen3 30B-A3B"
REPEATS = 11  # The first three still trace and capture a short prompt's pass.
NEW_TOKENS, GRPO_ROWS, GRPO_TOKENS = 128, 8, 256


@dataclass(frozen=True)
class Job:
    model: str
    rows: int = 1
    prompt: int = 32
    samples: bool = False
    has_adapter: bool = False
    contenders: tuple[str, ...] = (OURS,)


JOBS = {
    "1b": Job(LLAMA_1B, contenders=CONTENDERS),
    "1b-sampling": Job(LLAMA_1B, samples=True),
    "1b-lora": Job(LLAMA_1B, has_adapter=True),
    "1b-batch": Job(LLAMA_1B, rows=8),
    "1b-long": Job(LLAMA_1B, prompt=4096),
    "8b": Job(LLAMA_8B),
    "8b-batch": Job(LLAMA_8B, rows=8),
    "8b-long": Job(LLAMA_8B, prompt=4096),
    "qlora": Job(LLAMA_8B, has_adapter=True, contenders=(OURS, EAGER)),
    "experts": Job(EXPERTS, contenders=(OURS, EAGER)),
    GRPO: Job(QWEN, contenders=(OURS, EAGER)),
}


def build(name: str, tiny: bool) -> Any:
    if name != EXPERTS:
        return steps.build(name, tiny)
    values = dict(zip(FIELDS + EXPERT_FIELDS, MODELS[f"{EXPERTS}, 4 layers"][1], strict=True))
    values |= dict(zip(FIELDS[1:], TINY_SHAPE, strict=False)) if tiny else {"num_hidden_layers": 48}
    return random_model(AutoConfig.for_model(**values), DEVICE, torch.bfloat16)


def seconds_of(call: Callable[[], object], repeats: int = 1) -> float:
    return statistics.median(wall_seconds(call, 1, DEVICE) for _ in range(repeats))


def copy_rate() -> float:
    source = torch.empty(2**30 if DEVICE.type == "cuda" else 2**20, dtype=torch.uint8, device=DEVICE)
    target = source.clone()
    return 40 * source.nbytes / seconds_of(lambda: [target.copy_(source) for _ in range(20)], 3)


def measure(model: Any, job: Job, contender: str, rate: float) -> Result:
    model = (polykernel.kernelize(model) if contender in (OURS, BOTH, STATIC) else model).eval()
    torch.compiler.reset()
    tokens = torch.randint(model.config.vocab_size, (job.rows, job.prompt), device=DEVICE)
    options = SAMPLING if job.samples else {"do_sample": False}
    options = options | ({"cache_implementation": "static"} if contender in (COMPILE, BOTH, STATIC) else {})
    options |= {"compile_config": CompileConfig()} if contender in (COMPILE, BOTH) else {}
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    generate = partial(model.generate, **inputs, eos_token_id=None, **options)
    whole = partial(generate, max_new_tokens=NEW_TOKENS)
    first, seconds = seconds_of(whole), seconds_of(whole, 1 if contender == EAGER else REPEATS)
    prefill = seconds_of(partial(generate, max_new_tokens=1), 3)
    embedding = model.get_input_embeddings().weight
    unread = 0 if embedding is model.get_output_embeddings().weight else embedding.nbytes
    if share := getattr(model.config, "num_experts_per_tok", 0):
        experts = sum(each.nbytes for name, each in model.named_parameters() if ".experts." in name)
        unread += experts * (1 - share / model.config.num_experts)
    limit = rate / (weight_bytes(model) - unread)
    return {
        "rate": NEW_TOKENS / seconds,
        "decoding": (NEW_TOKENS - 1) / (seconds - prefill),
        "limit": limit,
        "first_seconds": first,
        "seconds": seconds,
        **outcome_of(model),
    }


def outcome_of(model: Any) -> Result:
    return {
        "replayed": sum(each.calls for each in polykernel.report(model).replaced if each.kind == "decoding")
    }


def grpo_step(model: Any, contender: str, tiny: bool) -> Result:
    """The median step after the first. No completion ends early."""
    import finetuning
    import trl

    tokenizer, rows = with_unsloth.byte_tokenizer(), finetuning.Dataset.from_dict({"prompt": ["x" * 32] * 16})
    with tempfile.TemporaryDirectory() as folder:
        length = 20 if tiny else GRPO_TOKENS
        config = trl.GRPOConfig(
            folder,
            max_steps=4 if contender == OURS else 2,
            per_device_train_batch_size=GRPO_ROWS,
            num_generations=GRPO_ROWS,
            max_completion_length=length,
            generation_kwargs={"min_new_tokens": length},
            **finetuning.QUIET,
        )
        trainer = trl.GRPOTrainer(model.requires_grad_(), _reward, config, rows, processing_class=tokenizer)
        trainer.remove_callback(finetuning.PrinterCallback)
        trainer.add_callback(clock := finetuning.Clock())
        (polykernel.kernelize(trainer) if contender == OURS else trainer).train()
    return {
        "seconds": statistics.median(end - begin for begin, end in pairwise(clock.marks)),
        **outcome_of(model),
    }


def _reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(sum(each) % 5) for each in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("output", type=Path, help="the JSON file to write")
    add("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--tiny", action="store_true", help="try the script on tiny models, with or without a GPU")
    options, rate = parser.parse_args(), copy_rate()
    found: dict[str, Any] = {"system": asdict(describe_system(DEVICE)), "copy_rate": rate}
    built = base = None
    for name in options.jobs:
        if (wanted := ((job := JOBS[name]).model, name == "qlora")) != built:
            base = None
            release_memory(DEVICE)
            built, base = wanted, build(job.model, options.tiny)
            base = quantized(base) if name == "qlora" else base
        for contender in (each for each in job.contenders if each in options.contenders):
            model = copy_sharing_weights(base)
            model = with_lora(model) if job.has_adapter else model
            run = (
                partial(grpo_step, model, contender, options.tiny)
                if name == GRPO
                else partial(measure, model, job, contender, rate)
            )
            result = found.setdefault(name, {})[contender] = attempt(run)
            shown = (f"{key} {x:.4g}" if type(x) is float else f"{key} {x}" for key, x in result.items())
            print(f"{name:<10}{contender:<12}{', '.join(shown)}", flush=True)
            options.output.write_text(json.dumps(found, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
