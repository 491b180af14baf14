"""Kernelize a model, check it against the untouched one, and time training and decoding.

It takes causal and masked language models, text-to-text models, PEFT adapters of those, and bare encoders,
whose job is a forward pass. It needs transformers and never runs code that comes with a model. An MXFP4
checkpoint is compared with its experts dequantised. A job takes 6 to 60 rounds, and decoding at least 16 if
--tokens allows.
"""

import argparse

from rich.console import Console

from ..measure.compare import RIVALS, Comparison, Job, Phase, compare
from ..measure.compare.jobs import ACCELERATOR_BATCHES, CPU_BATCHES, FULL, JOBS, LAYOUTS, PACKED
from ..measure.devices import DTYPES
from ..measure.timing import EAGER, OURS
from ._options import DEFAULT_DTYPE, DEVICE_HELP, keywords, positive_integer, positive_number
from ._output import describe, emit, figure, heading, mebibytes, new_table, working


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model = "a Hub name, or a model's or LoRA adapter's folder (default: a small Llama with 49,152 tokens)"
    add("name", nargs="?", metavar="MODEL", help=model)
    add("--random-weights", action="store_true", help="read only the config; perturb norm weights and biases")
    jobs = (
        "full rows (default), rows padded on the right, documents packed by position_ids, or full rows with "
        "rank-16 LoRA and checkpointing, for qlora on NF4 weights"
    )
    add("--job", choices=JOBS, default=FULL, help=jobs)
    add(
        "--embeddings", action="store_true", help="run a forward pass without the head, as for a bare encoder"
    )
    add("--unpad", action="store_true", help="kernelize with unpad=True, and check only unmasked positions")
    add("--optimizer", action="store_true", help="end a training step with clipping and torch's fused AdamW")
    baselines = "baselines to time besides eager"
    add("--against", dest="rivals", nargs="+", choices=RIVALS, default=(), help=baselines)
    add("--device", help=DEVICE_HELP)
    add("--dtype", choices=DTYPES, help=DEFAULT_DTYPE)
    add("--batch", type=positive_integer, help=f"rows in the batch ({_defaults(0)})")
    add("--length", type=positive_integer, help=f"positions in each row ({_defaults(1)})")
    spread = "spread the sequences' lengths evenly (default: many short and a few long, as in chat data)"
    add("--lengths", type=_span, metavar="MIN:MAX", help=spread)
    add("--tokens", type=positive_integer, help="most tokens to decode (default: 128)")
    add("--seconds", type=positive_number, help="time limit for each phase (default: 8; on the CPU, 30)")


def _defaults(axis: int) -> str:
    gpu, cpu = (
        ", ".join(str(sizes[job][axis]) for job in LAYOUTS) for sizes in (ACCELERATOR_BATCHES, CPU_BATCHES)
    )
    return f"default for full or LoRA, padded and packed: {gpu}; on the CPU, {cpu}"


def _span(text: str) -> tuple[int, int]:
    low, _, high = text.partition(":")
    if not (low.isdecimal() and high.isdecimal() and int(low) <= int(high)):
        raise argparse.ArgumentTypeError(f"must be MIN:MAX, such as 128:1024; got {text!r}")
    return int(low), int(high)


def run(options: argparse.Namespace) -> int:
    with working() as progress:
        comparison = compare(**keywords(options), progress=progress)
    emit(comparison, options, _show)
    return 0 if comparison.agrees else 1


def _show(console: Console, comparison: Comparison) -> None:
    job, speedups = comparison.job, []
    size, origin = figure(comparison.parameters / 1e6), "random " if comparison.random_weights else ""
    model = comparison.model + (f" on {comparison.base_model}" if comparison.base_model else "")
    heading(console, f"{model}: {comparison.architecture}, {size}M {origin}weights, {comparison.dtype}")
    console.print(describe(comparison.system))
    console.print(_describe_job(job))
    _show_layers(console, comparison)
    _show_agreement(console, comparison)
    step = "Training step with AdamW" if job.optimizer else "Training step"
    for title, use, phase in (
        (step, "training", comparison.train),
        ("Forward pass", "embedding", comparison.forward),
    ):
        if phase:
            heading(
                console, f"{title}, {job.name} job: {job.batch} x {job.length} tokens, {phase.rounds} rounds"
            )
            _show_phase(console, phase)
            speedups.append(f"{phase.speedup:.2f}x in {use} on the {job.name} job")
    if decode := comparison.decode:
        heading(
            console, f"Decoding: one token after a prompt of {decode.prompt_length}, {decode.rounds} rounds"
        )
        _show_phase(console, decode)
        speedups.append(f"{decode.speedup:.2f}x in decoding")
    console.print()
    if comparison.agrees:
        console.print(f"Agrees with eager. Speed-up: {', '.join(speedups)}.", style="bold green")
    else:
        console.print("DISAGREES with eager: do not use these kernels with this model.", style="bold red")


def _describe_job(job: Job) -> str:
    sizes = [size for row in job.lengths for size in row]
    span = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else str(sizes[0])
    noun = ("document" if job.name == PACKED else "sequence") + "s" * (len(sizes) > 1)
    options = ", unpad=True" * job.unpad
    contents = f"{len(sizes)} {noun} of {span} tokens, {job.real_share:.0%} of the positions real"
    return f"Job: {job.name} ({job.task}{options}), {contents}"


def _show_layers(console: Console, comparison: Comparison) -> None:
    groups = {"replaced": comparison.replaced, "skipped": comparison.skipped}
    counts = (f"{sum(len(group.paths) for group in found)} {status}" for status, found in groups.items())
    heading(console, f"Layers: {', '.join(counts)}")
    table = new_table(["status", "kind", "count", "backend", "note"])
    for status, found in groups.items():
        for group in found:
            example = f" (as in {group.paths[0] or 'the model itself'})" if status == "skipped" else ""
            table.add_row(status, group.kind, str(len(group.paths)), group.backend, group.reason + example)
    if table.row_count:
        console.print(table)


def _show_agreement(console: Console, comparison: Comparison) -> None:
    heading(console, "Relative distance from the untouched model in fp32")
    found = {"loss": comparison.loss, "gradients": comparison.gradients, "embeddings": comparison.embeddings}
    checks = {name: check for name, check in found.items() if check}
    half = any(check.eager_distance is not None for check in checks.values())
    table = new_table([""], [OURS, *[EAGER] * half, "limit", ""])
    for name, check in checks.items():
        numbers = (check.distance, check.eager_distance, check.limit)
        cells = (f"{number:.1e}" for number in numbers if number is not None)
        table.add_row(name, *cells, "ok" if check.agrees else "TOO FAR")
    console.print(table)
    if not (decode := comparison.decode):
        return
    if decode.same_tokens:
        console.print(f"Greedy decoding gave the same {decode.tokens} tokens.")
    else:
        parted = f"Greedy decoding parted from eager after {decode.matching_tokens} of {decode.tokens} tokens"
        ending = ", as near ties do in half precision." if half and comparison.agrees else "."
        console.print(parted + ending)


def _show_phase(console: Console, phase: Phase) -> None:
    table = new_table([""], ["ms", "tokens/s", "speed-up", "95% interval", "peak MiB"])
    for name, result in phase.results.items():
        low, high = result.speedup_interval
        speedup = ("", "") if name == EAGER else (f"{result.speedup:.2f}x", f"{low:.2f} to {high:.2f}")
        times = figure(result.seconds * 1e3), figure(result.tokens_per_second)
        table.add_row(name, *times, *speedup, mebibytes(result.peak_bytes))
    console.print(table)
    for name, reason in phase.failures.items():
        console.print(f"{name} failed: {reason}", style="yellow")
