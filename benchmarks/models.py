"""Whole models on an NVIDIA GPU, beside eager PyTorch, torch.compile and Liger-Kernel.

    python benchmarks/models.py results.json      # measures; needs liger-kernel, and 60 GiB for the largest

The models have published shapes, random weights and SDPA attention, in bf16. Timing is that of
`polykernel compare`, whose check in fp32 is left out: for the largest it needs more than an H100 has.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

import polykernel
from polykernel.measure.compare.batches import causal_batch
from polykernel.measure.compare.contenders import Contender, with_compile, with_liger
from polykernel.measure.compare.models import copy_sharing_weights, random_model, trainable
from polykernel.measure.compare.phases import Timer
from polykernel.measure.devices import release_memory
from polykernel.measure.system import describe_system
from polykernel.measure.timing import COMPILE, EAGER, LIGER, OURS

GPU = torch.device("cuda", 0)
LENGTH = 2048
SMALL_BATCHES = [(1, 128), (1, 512), (1, 2048)]
FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
EXPERT_FIELDS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob")
# The batch size, and the values of FIELDS and of any EXPERT_FIELDS.
MODELS = {
    "Llama 3.2 1B": (4, ("llama", 128256, 2048, 8192, 16, 32, 8, 64, True)),
    "Qwen3 0.6B": (4, ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True)),
    "Llama 3 8B": (2, ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False)),
    "Qwen3 30B-A3B, 4 layers": (
        4,
        ("qwen3_moe", 151936, 2048, 6144, 4, 32, 4, 128, False, 128, 8, 768, True),
    ),
}
# Liger tunes its experts for minutes before their first step, so the mixture runs only on request.
DENSE = [name for name, (_, values) in MODELS.items() if len(values) == len(FIELDS)]


def build(name: str) -> tuple[torch.nn.Module, Tensor]:
    batch, values = MODELS[name]
    config = AutoConfig.for_model(**dict(zip(FIELDS + EXPERT_FIELDS, values, strict=False)))
    model = random_model(config, GPU, torch.bfloat16)
    return model, torch.randint(config.vocab_size, (batch, LENGTH), device=GPU)


def first_step(name: str) -> dict[str, float]:
    """The seconds of `kernelize` and of the step after it, in a new process with an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "-", "--first-step", "--models", name]
        output = subprocess.check_output(command, env={**os.environ, "TRITON_CACHE_DIR": cache}, text=True)
    return json.loads(output.splitlines()[-1])


def print_first_step(name: str) -> None:
    model, tokens = build(name)
    torch.cuda.synchronize()
    start = time.perf_counter()
    polykernel.kernelize(model)
    ready = time.perf_counter()
    causal_batch(tokens).loss(model).backward()
    torch.cuda.synchronize()
    print(json.dumps({"kernelize": ready - start, "step": time.perf_counter() - ready}))


def distances(contenders: dict[str, Contender], tokens: Tensor) -> dict[str, float]:
    """How far each contender's gradients lie from eager's: the mean of the parameters' relative distances."""
    parameters = trainable(contenders[EAGER].model)

    def gradients(contender: Contender) -> tuple[Tensor, ...]:
        with contender.active():
            return torch.autograd.grad(causal_batch(tokens).loss(contender.model), parameters)

    def distance(found: tuple[Tensor, ...]) -> float:
        each = [(a.float() - b).norm() / b.float().norm() for a, b in zip(found, eager, strict=True)]
        return torch.stack(each).mean().item()

    eager = gradients(contenders[EAGER])
    return {name: distance(gradients(contender)) for name, contender in contenders.items() if name != EAGER}


def measure(name: str, seconds: float) -> dict[str, Any]:
    model, tokens = build(name)
    pair = {EAGER: Contender(model), OURS: Contender(polykernel.kernelize(copy_sharing_weights(model)))}
    everyone = {
        **pair,
        COMPILE: with_compile(copy_sharing_weights(model)),
        LIGER: with_liger(copy_sharing_weights(model)),
    }
    found: dict[str, Any] = {"train": asdict(Timer(everyone, {}, seconds).training(causal_batch(tokens)))}
    release_memory(GPU)
    found["distances"] = distances(everyone, tokens)
    small = (causal_batch(tokens[:batch, :length].contiguous()) for batch, length in SMALL_BATCHES)
    found["small"] = [asdict(Timer(pair, {}, seconds / 16).training(batch)) for batch in small]
    found["decode"] = asdict(Timer(pair, {}, seconds).decoding(tokens[:1, :32], 16))
    return found


def summary(found: dict[str, Any]) -> str:
    steps = (
        f"{name} {result['seconds'] * 1e3:.1f} ms, {result['peak_bytes'] / 2**30:.1f} GiB"
        for name, result in found["train"]["results"].items()
    )
    small = (f"{phase['batch']} x {phase['length']} {phase['speedup']:.2f}" for phase in found["small"])
    lines = [
        f"step: {'; '.join([*steps, *found['train']['failures'].values()])}",
        f"gradients from eager's: {', '.join(f'{n} {d:.4f}' for n, d in found['distances'].items())}",
        f"over eager: {', '.join(small)}, decoding {found['decode']['speedup']:.2f}",
        f"cold: {', '.join(f'{part} {taken:.1f} s' for part, taken in found['cold'].items())}",
    ]
    return "".join(f"\n  {line}" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=DENSE)
    parser.add_argument("--seconds", type=float, default=12.0, help="for each model's training steps")
    parser.add_argument("--first-step", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU; polykernel compare runs anywhere")
    if options.first_step:
        print_first_step(options.models[0])
        return
    results: dict[str, Any] = {"system": asdict(describe_system(GPU)), "models": {}}
    for name in options.models:
        cold = first_step(name)
        results["models"][name] = found = {**measure(name, options.seconds), "cold": cold}
        release_memory(GPU)
        options.output.write_text(json.dumps(results, indent=1), encoding="utf-8")
        print(name, summary(found), flush=True)


if __name__ == "__main__":
    main()
