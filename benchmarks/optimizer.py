"""Clipping and AdamW on a model's parameters, beside torch's and a copy of as many bytes, on an NVIDIA GPU.

python benchmarks/optimizer.py
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from models import GPU, build

from polykernel.measure.devices import release_memory
from polykernel.measure.timing import RoundRobin, steady_seconds
from polykernel.optim import AdamW

MOVED = 8  # Elements for each parameter: the norm reads 1, and the update reads 4 and writes 3.
LIMIT = 1.0


def with_gradients(name: str, dtype: torch.dtype) -> list[torch.Tensor]:
    parameters: list[torch.Tensor] = list(build(name)[0].to(dtype).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter) * 1e-3
    return parameters


def torchs_step(parameters: list[torch.Tensor]) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(parameters, fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(parameters, LIMIT), optimizer.step())


def host_seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(name: str, dtype: torch.dtype) -> str:
    parameters = with_gradients(name, dtype)
    # Half as long and copied twice, so that fp32 fits an H100.
    source = parameters[0].new_empty(sum(parameter.numel() for parameter in parameters) * MOVED // 4)
    copy = partial(torch.empty_like(source).copy_, source)
    calls = {"floor": lambda: (copy(), copy()), "polykernel": AdamW(parameters, max_grad_norm=LIMIT).step}
    if dtype == torch.bfloat16:
        calls["stochastic"] = AdamW(parameters, max_grad_norm=LIMIT, stochastic_rounding=True).step
    calls["torch"] = torchs_step(parameters)
    timers = {rival: partial(steady_seconds, call, 5, GPU) for rival, call in calls.items()}
    rounds = RoundRobin(*calls).run(timers, min_rounds=5, max_rounds=5, seconds=0)
    times = {rival: median(taken) for rival, taken in rounds.items()}
    lines = [
        f"{rival} {taken * 1e3:.2f} ms, {taken / times['floor']:.2f} times the floor; "
        f"host {median(host_seconds(calls[rival]) for _ in range(9)) * 1e3:.2f} ms"
        for rival, taken in times.items()
    ]
    return "\n  ".join([f"{name}, {len(parameters)} tensors of {dtype}", *lines])


if __name__ == "__main__":
    for model in ("Llama 3.2 1B", "Qwen3 0.6B"):
        for precision in (torch.bfloat16, torch.float32):
            print(measure(model, precision), flush=True)
            release_memory(GPU)
