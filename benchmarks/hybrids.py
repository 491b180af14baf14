"""Qwen3.5 2B's training step and its gated delta rule on an NVIDIA GPU, and one of its layers on the CPU.

    python benchmarks/hybrids.py results.json       # "delta" needs fla-core
    python benchmarks/hybrids.py results.json --jobs layer

"step" is a whole bf16 step of 4 x 2,048 tokens with random weights, as in jobs.py. transformers uses fla's
kernels for "eager" if they are installed. "delta" is the operator's forward and backward beside fla's.
"layer" is forward and backward of a layer with linear attention, on 1,024 tokens in fp32.
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import steps
import torch
from steps import DEVICE, TINY_LENGTH, Job, Result, attempt, batch_of, make_step
from transformers import AutoConfig

import polykernel
from polykernel.measure.compare.jobs import FULL
from polykernel.measure.compare.models import copy_sharing_weights, random_model
from polykernel.measure.system import describe_system
from polykernel.measure.timing import EAGER, OURS, wall_seconds

FIELDS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
FIELDS += "num_key_value_heads", "head_dim", "linear_num_key_heads", "linear_num_value_heads"
SHAPE, TINY_SHAPE = (248320, 2048, 6144, 24, 8, 2, 256, 16, 16), (512, 64, 128, 4, 2, 1, 32, 1, 2)
DELTA_SHAPES = (1, 8192, 16, 32), (4, 2048, 16, 16)  # Rows, tokens, and heads of 128 for keys and values.
CPU, ROUNDS = torch.device("cpu"), 7


def config_of(tiny: bool, **changes: int) -> AutoConfig:
    values = dict(zip(FIELDS, TINY_SHAPE if tiny else SHAPE, strict=True)) | changes
    return AutoConfig.for_model("qwen3_5_text", **values, tie_word_embeddings=True)


def in_turns(calls: dict[str, Callable[[], object]], repeats: int, device: torch.device) -> Result:
    """Each one's median in ms, after a round that warms up."""
    rounds = [[wall_seconds(call, repeats, device) for call in calls.values()] for _ in range(ROUNDS + 1)]
    times = zip(calls, zip(*rounds[1:], strict=True), strict=True)
    return {name: 1e3 * statistics.median(each) for name, each in times}


def kernels_ms(call: Callable[[], object], repeats: int) -> float:
    """Without the time in which the GPU waits for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_seconds(call, repeats, DEVICE)
    return sum(each.self_device_time_total for each in profile.key_averages()) / repeats / 1e3


def step(tiny: bool) -> Result:
    base = random_model(config_of(tiny), DEVICE, torch.bfloat16)
    job = Job("Qwen3.5 2B", FULL, 4, TINY_LENGTH if tiny else 2048, 1 if tiny else 7)

    def measure(change: Callable[..., torch.nn.Module]) -> Result:
        model = change(copy_sharing_weights(base).requires_grad_())
        first = wall_seconds(partial(make_step(model, job), batch_of(model, job)), 1, DEVICE)
        return steps.measure(model, job) | {"first_seconds": first}

    changes = {OURS: polykernel.kernelize, EAGER: lambda model: model}
    return {name: attempt(partial(measure, change)) for name, change in changes.items()}


def delta(tiny: bool) -> Result:
    rules = {OURS: partial(polykernel.ops.gated_delta_rule, normalize_qk=True)}
    if not tiny:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        rules["fla"] = partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True)

    def both_ways(rule: Callable[..., tuple[torch.Tensor, ...]], *inputs: torch.Tensor) -> None:
        torch.autograd.grad(rule(*inputs)[0], inputs, inputs[2])

    found, shapes, draw = {}, {}, partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
    for rows, length, key_heads, heads in [(1, TINY_LENGTH, 1, 2)] if tiny else DELTA_SHAPES:
        q, k, v = (draw(rows, length, each, 128) for each in (key_heads, key_heads, heads))
        g, beta = -draw(rows, length, heads).float().sigmoid(), draw(rows, length, heads).sigmoid()
        inputs = [each.requires_grad_() for each in (q, k, v, g, beta)]
        calls = {name: partial(both_ways, rule, *inputs) for name, rule in rules.items()}
        name = f"{rows} x {length}, {key_heads} and {heads} heads"
        found[name], shapes[name] = in_turns(calls, 20, DEVICE), calls
    for name, calls in shapes.items() if DEVICE.type == "cuda" else ():  # The profiler slows later calls.
        found[name] |= {f"{rule}'s kernels": kernels_ms(call, 20) for rule, call in calls.items()}
    return found


def layer(tiny: bool) -> Result:
    config = config_of(tiny, vocab_size=512, num_hidden_layers=1)
    eager = random_model(config, CPU, torch.float32).model.layers[0].requires_grad_().train()
    x = torch.randn(1, TINY_LENGTH if tiny else 1024, config.hidden_size, requires_grad=True)

    def both_ways(layer: torch.nn.Module) -> None:
        torch.autograd.grad(layer(x, position_embeddings=None), [x, *layer.parameters()], x)

    layers = {OURS: polykernel.kernelize(copy.deepcopy(eager)), EAGER: eager}
    return in_turns({name: partial(both_ways, each) for name, each in layers.items()}, 1, CPU)


JOBS = {each.__name__: each for each in (step, delta, layer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--tiny", action="store_true", help="try the script on a tiny model, without fla")
    options = parser.parse_args()
    if DEVICE.type != "cuda" and not options.tiny and options.jobs != ["layer"]:
        parser.error("only --jobs layer runs without an NVIDIA GPU")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    found = {"system": asdict(describe_system(DEVICE))}
    for name in options.jobs:
        found[name] = JOBS[name](options.tiny)
        print(name, json.dumps(found[name]), flush=True)
        options.output.write_text(json.dumps(found, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
