"""`kernelize(fp8=True)` on an NVIDIA GPU: Llama 3 8B's speed, and the loss of a smaller model on real text.

    python benchmarks/fp8.py results.json       # "full" needs torchao, and "lora" peft

"full" is forward and backward on 2 x 2,048 tokens, beside torchao's row-wise recipe with torch.compile.
"lora" is the whole step of jobs.py. "loss" trains a byte-level Llama of width 2,048 in bf16 for 500 steps on
Python's language reference, which it sees four times, and gives the mean loss of the last 50 for each of
three seeds. "loss-once" does so on the standard library's source, of which it sees less than half.
"""

import argparse
import copy
import json
import statistics
import sysconfig
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import jobs
import loss_curve
import torch
from steps import DEVICE, GIB, Result, attempt, batch_of, build, measure
from transformers import AutoConfig

import polykernel
from polykernel.measure.compare.contenders import Contender, with_compile
from polykernel.measure.compare.lora import with_lora
from polykernel.measure.compare.models import copy_sharing_weights, random_model
from polykernel.measure.memory import peak_bytes
from polykernel.measure.system import describe_system
from polykernel.measure.timing import wall_seconds

OURS = {"bf16": polykernel.kernelize, "fp8": partial(polykernel.kernelize, fp8=True)}
JOB = jobs.JOBS["lora"]
SMALL = {"vocab_size": 256, "hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
ROUNDS, STEPS, LAST_STEPS, SEEDS = 7, 500, 50, 3


def with_torchao(model: torch.nn.Module) -> Contender:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model.model, config=Float8LinearConfig.from_recipe_name("rowwise"))
    return with_compile(model)


def full() -> Result:
    base = build(JOB.model)
    tokens, copies = (
        batch_of(base, JOB).tokens,
        lambda: copy_sharing_weights(base).requires_grad_().train(),
    )
    contenders = {name: Contender(change(copies())) for name, change in OURS.items()}
    contenders["torchao"] = with_torchao(copies())

    def both_ways(contender: Contender) -> float:
        with contender.active():
            (loss := contender.model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
        contender.model.zero_grad()
        return loss.item()

    calls: dict[str, Callable[[], float]] = {name: partial(both_ways, x) for name, x in contenders.items()}
    found = {name: {"loss": call(), "gib": peak_bytes(call, DEVICE) / GIB} for name, call in calls.items()}
    rounds = [[wall_seconds(call, 1, DEVICE) for call in calls.values()] for _ in range(ROUNDS)]
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        found[name]["ms"] = 1e3 * statistics.median(times)
    return found


def adapted() -> Result:
    base, job = build(JOB.model), replace(JOB, steps=ROUNDS)
    return {name: measure(each(with_lora(copy_sharing_weights(base))), job) for name, each in OURS.items()}


def reference_manual() -> bytes:
    return "\n".join(topics.values()).encode()


def library_source() -> bytes:
    return b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))


def loss(text: Callable[[], bytes]) -> Result:
    windows = torch.tensor([*text()]).unfold(0, 256, 1)
    config, found = AutoConfig.for_model("llama", **SMALL, num_hidden_layers=2), {name: [] for name in OURS}
    for seed in range(SEEDS):
        start = random_model(config, DEVICE, torch.bfloat16).requires_grad_()
        torch.manual_seed(seed)
        start.apply(lambda each: isinstance(each, torch.nn.Linear) and each.weight.data.normal_(0, 0.02))
        batches = windows[torch.randint(len(windows), (STEPS, 16))].to(DEVICE)
        for name, change in OURS.items():
            curve = loss_curve.loss_curve(change(copy.deepcopy(start)), batches, 3e-4, autocast=False)
            found[name].append(curve[-LAST_STEPS:].mean().item())
    return found


JOBS = {
    "full": full,
    "lora": adapted,
    "loss": partial(loss, reference_manual),
    "loss-once": partial(loss, library_source),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    options = parser.parse_args()
    if DEVICE.type != "cuda":
        parser.error("this needs an NVIDIA GPU")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    found = {"system": asdict(describe_system(DEVICE))}
    for name in options.jobs:
        found[name] = attempt(JOBS[name])
        print(name, json.dumps(found[name]), flush=True)
        options.output.write_text(json.dumps(found, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
