"""Flux's two kinds of block at their real size, in bf16: eager, torch.compile and polykernel in one run.

    python benchmarks/diffusion.py

All get the same weights and inputs, and take turns. The error is the largest among the outputs and the
inputs' gradients, relative to the same block in fp32.
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers import transformer_flux as flux
from torch import Tensor, nn

import polykernel
from polykernel.measure.memory import peak_bytes
from polykernel.measure.system import describe_system
from polykernel.measure.timing import COMPILE, EAGER, OURS, RoundRobin, spread, steady_seconds, wall_seconds

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BLOCKS = {"double": flux.FluxTransformerBlock, "single": flux.FluxSingleTransformerBlock}
MODES = ("inference", "training")
CONTENDERS: dict[str, Callable[[nn.Module], Any]] = {
    EAGER: lambda block: block,
    COMPILE: partial(torch.compile, fullgraph=True, dynamic=False),
    OURS: polykernel.kernelize,
}
CALLS = 5  # In each timing.


class Sizes(NamedTuple):
    heads: int
    axes: tuple[int, int, int]  # The elements of a head that each coordinate of a position turns.
    side: int  # Of the image, in tokens.
    text: int


REAL, TINY = Sizes(24, (16, 56, 56), 64, 512), Sizes(2, (4, 6, 6), 4, 8)


class Inputs(NamedTuple):
    image: Tensor
    text: Tensor
    condition: Tensor
    tables: tuple[Tensor, Tensor]
    upstream: tuple[Tensor, Tensor]

    def to(self, dtype: torch.dtype) -> "Inputs":
        """The tables stay in fp32, as in the model."""
        image, text, condition = (x.detach().to(dtype).requires_grad_() for x in self[:3])
        return Inputs(
            image, text, condition, self.tables, (self.upstream[0].to(dtype), self.upstream[1].to(dtype))
        )


def make_inputs(sizes: Sizes) -> Inputs:
    width, rows = sizes.heads * sum(sizes.axes), torch.arange(sizes.side)
    positions = torch.cat([torch.zeros(sizes.text, 3), torch.cartesian_prod(rows[:1], rows, rows)])
    tables = flux.FluxPosEmbed(10000, [*sizes.axes])(positions.to(DEVICE))
    image, text = (torch.randn(1, tokens, width, device=DEVICE) for tokens in (sizes.side**2, sizes.text))
    upstream = torch.randn_like(text), torch.randn_like(image)
    return Inputs(image, text, torch.randn(1, width, device=DEVICE), tables, upstream).to(torch.bfloat16)


def step(block: nn.Module, inputs: Inputs, trains: bool) -> list[Tensor]:
    """The outputs, and in training the inputs' gradients. Those of the weights are computed too."""
    with torch.set_grad_enabled(trains):
        outputs = block(*inputs[:4])
    if not trains:
        return [*outputs]
    torch.autograd.backward(outputs, inputs.upstream)
    gradients = [x.grad for x in inputs[:3]]
    for each in (*inputs[:3], *parameters_of(block)):
        each.grad = None
    return [*(each.detach() for each in outputs), *gradients]


@cache
def parameters_of(block: nn.Module) -> list[nn.Parameter]:
    return [*block.parameters()]


def measure(
    block: nn.Module, inputs: Inputs, trains: bool, names: list[str], seconds: float
) -> dict[str, Any]:
    exact = step(copy.deepcopy(block).float(), inputs.to(torch.float32), trains)
    blocks = {name: CONTENDERS[name](copy.deepcopy(block).train(trains)) for name in names}
    calls = {name: partial(step, each, inputs, trains) for name, each in blocks.items()}
    first = {name: wall_seconds(call, 1, DEVICE) for name, call in calls.items()}
    timers = {name: partial(steady_seconds, call, CALLS, DEVICE) for name, call in calls.items()}
    times = RoundRobin(*timers).run(timers, min_rounds=5, max_rounds=100, seconds=seconds)
    found: dict[str, Any] = {}
    for name, call in calls.items():
        errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(call(), exact, strict=True)]
        found[name] = {"seconds": statistics.median(times[name]), "spread": spread(times[name])}
        found[name] |= {"first": first[name], "bytes": peak_bytes(call, DEVICE), "error": float(max(errors))}
    if OURS in found:
        found[OURS]["kinds"] = sorted(
            {each.kind for each in polykernel.report(blocks[OURS]).replaced if each.calls}
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--blocks", nargs="+", choices=BLOCKS, default=[*BLOCKS])
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--contenders", nargs="+", choices=CONTENDERS, default=[*CONTENDERS])
    add("--output", type=Path, help="also write the results there, as JSON")
    add("--tiny", action="store_true", help="try the script on tiny blocks, with or without a GPU")
    options = parser.parse_args()
    if DEVICE.type == "cpu" and not options.tiny:
        raise SystemExit("this needs a GPU, or --tiny")
    sizes, seconds = (TINY, 0.0) if options.tiny else (REAL, 3.0)
    torch.manual_seed(0)
    inputs, results = make_inputs(sizes), {"system": asdict(describe_system(DEVICE))}
    print("Block | Mode | Contender | ms | Spread | MiB | First call, s | Error")
    for kind in options.blocks:
        with DEVICE:
            block = BLOCKS[kind](inputs.image.shape[-1], sizes.heads, sum(sizes.axes)).bfloat16()
        for mode in options.modes:
            found = results[f"{kind}, {mode}"] = measure(
                block, inputs, mode == "training", options.contenders, seconds
            )
            for name, row in found.items():
                times = f"{row['seconds'] * 1e3:.3f} | {row['spread']:.1%}"
                rest = f"{row['bytes'] / 2**20:.0f} | {row['first']:.1f} | {row['error']:.2e}"
                print(f"{kind} | {mode} | {name} | {times} | {rest}", flush=True)
    if options.output:
        options.output.write_text(json.dumps(results, indent=2), "utf-8")


if __name__ == "__main__":
    main()
