"""A model on the CPU: `generate` beside the limit that memory sets, and training steps in fp32 and bf16.

    python benchmarks/cpu.py decoding
    python benchmarks/cpu.py training
    ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 POLYKERNEL_CPU_ISA=avx2 \\
        python benchmarks/cpu.py training --without-eager       # imitates a processor without bf16

Contenders take turns, and each figure is the median of the rounds, with the best in brackets. Decoding is
greedy, for one row, and leaves out the time of a call that makes only the first token. Its limit is the best
rate at which any of torch's reductions, or our own product, reads 1 GiB, over the bytes of the weights.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import polykernel
from polykernel.measure.compare.models import copy_sharing_weights, weight_bytes
from polykernel.ops.matvec import Arguments, matvec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
PROMPT, NEW_TOKENS, TRAINED_TOKENS = 32, 128, 256


def contenders(options: argparse.Namespace) -> dict[tuple[str, str], Any]:
    models = {}
    for name, dtype in DTYPES.items():
        eager = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        models[name, "polykernel"] = polykernel.kernelize(copy_sharing_weights(eager))
        if not options.without_eager:
            models[name, "eager"] = eager
    return models


def timed(calls: dict[Any, Callable[[], object]], rounds: int) -> dict[Any, list[float]]:
    """After one more round, which warms up."""
    seconds = defaultdict(list)
    for _ in range(rounds + 1):
        for key, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[key].append(time.perf_counter() - start)
    return {key: each[1:] for key, each in seconds.items()}


def read_rate() -> float:
    data, row = torch.ones(2**16, 2**12), torch.ones(1, 2**12)
    ours = partial(matvec, *Arguments(row, [data], data.dtype, data.dtype))
    times = timed({"sum": data.sum, "max": data.max, "mv": partial(data.mv, row[0]), "matvec": ours}, 10)
    rates = {name: data.nbytes / min(each) for name, each in times.items()}
    print("GB/s:", ", ".join(f"{name} {rate / 1e9:.1f}" for name, rate in rates.items()))
    return max(rates.values())


def decoding(options: argparse.Namespace) -> None:
    rate, models, tokens = read_rate(), contenders(options), torch.arange(100, 100 + PROMPT)[None]
    given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "eos_token_id": None}
    calls = {
        (key, count): partial(model.generate, **given, do_sample=False, max_new_tokens=count)
        for key, model in models.items()
        for count in (1, NEW_TOKENS)
    }
    times = timed(calls, options.rounds)
    rate = max(rate, read_rate())  # On a shared host it varies, and a low one would flatter us.
    for key, model in models.items():
        usual, best = (
            (NEW_TOKENS - 1) / (pick(times[key, NEW_TOKENS]) - pick(times[key, 1]))
            for pick in (statistics.median, min)
        )
        limit = rate / weight_bytes(model)
        print(
            *key,
            f"{usual:.1f} ({best:.1f}) tokens/s, {usual / limit:.0%} ({best / limit:.0%}) of {limit:.0f}",
        )


def training(options: argparse.Namespace) -> None:
    tokens = torch.arange(100, 100 + TRAINED_TOKENS)[None]

    def step(model: Any) -> object:
        return torch.autograd.grad(model(input_ids=tokens, labels=tokens).loss, [*model.parameters()])

    calls: Any = {key: partial(step, model.train()) for key, model in contenders(options).items()}
    for key, seconds in timed(calls, options.rounds).items():
        print(*key, f"{statistics.median(seconds) * 1e3:.0f} ({min(seconds) * 1e3:.0f}) ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=("decoding", "training"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--without-eager", action="store_true")
    options = parser.parse_args()
    (decoding if options.job == "decoding" else training)(options)


if __name__ == "__main__":
    main()
