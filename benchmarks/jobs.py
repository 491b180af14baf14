"""The jobs that people run, on an NVIDIA GPU, beside eager PyTorch, torch.compile, Liger-Kernel and Unsloth.

    python benchmarks/jobs.py results.json          # needs peft, bitsandbytes, liger-kernel and unsloth
    python benchmarks/jobs.py results.json --jobs full mixed --contenders polykernel compile
    python benchmarks/jobs.py results.json --jobs longest --contenders polykernel
    python benchmarks/plot_jobs.py results.json speed.svg

The models have published shapes, random weights and SDPA attention, in bf16. A step is forward with labels,
backward, clipping and AdamW: ours for polykernel, as in a kernelized trainer, and torch's fused one for the
peers. LoRA has rank 16 on all seven projections, fp32 adapters, gradient checkpointing and autocast. All
contenders get the same weights, adapters and tokens, so their losses and gradient norms should agree.
"decoding" is the first job of decoding.py, in ms a token.
"""

import argparse
import json
import sys
import traceback
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import decoding
import torch
from models import MODELS
from steps import (
    DEVICE,
    GIB,
    GRADIENTS,
    LLAMA_1B,
    LLAMA_8B,
    MIXED,
    POSITIONS,
    QWEN,
    TINY_LENGTH,
    Job,
    Record,
    Result,
    attempt,
    build,
    measure,
)
from torch import nn
from transformers.utils.logging import disable_progress_bar
from with_unsloth import (
    RESULT_MARK,
    UNSLOTH,
    load_with_unsloth,
    run_unsloth,
    save_checkpoint,
    scratch_folder,
    unsloth_process,
)

import polykernel
from polykernel.measure.compare.contenders import Contender, with_compile, with_liger
from polykernel.measure.compare.jobs import FULL, LORA, LORA_JOBS, PACKED, PADDED, QLORA
from polykernel.measure.compare.lora import quantized, with_lora
from polykernel.measure.compare.models import copy_sharing_weights, weight_bytes
from polykernel.measure.devices import release_memory
from polykernel.measure.errors import reason_of
from polykernel.measure.system import describe_system, version_of
from polykernel.measure.timing import COMPILE, EAGER, LIGER, OURS

OFFLOADED = "offload"  # polykernel with offload=True, since Unsloth always offloads its checkpoints.
CONTENDERS = (EAGER, COMPILE, LIGER, OURS, OFFLOADED, UNSLOTH)
IN_FULL = (EAGER, COMPILE, LIGER, OURS)
DECODING = "decoding"

# A model's jobs run in this order: the long after the short, whose peak its buffers would raise, and those
# that convert the weights last.
JOBS = {
    "full-8b": Job(LLAMA_8B, GRADIENTS, 2, 2048, 11, IN_FULL),
    "lora": Job(LLAMA_8B, LORA, 2, 2048, 15, CONTENDERS),
    "lora-short": Job(LLAMA_8B, LORA, 2, 256, 9, CONTENDERS),
    # Eager and torch.compile would hold all the logits.
    "long": Job(LLAMA_8B, LORA, 1, 65536, 2, (OURS, UNSLOTH)),
    "qlora": Job(LLAMA_8B, QLORA, 2, 2048, 15, CONTENDERS),
    "lora-1b": Job(LLAMA_1B, LORA, 2, 2048, 15, CONTENDERS),
    "small": Job(LLAMA_1B, FULL, 1, 2048, 21, IN_FULL),
    "full": Job(LLAMA_1B, FULL, 4, 2048, 21, IN_FULL),
    "padded": Job(LLAMA_1B, FULL, 8, 1024, 21, IN_FULL, PADDED, (128, 1024)),
    "packed": Job(LLAMA_1B, FULL, 1, 16384, 7, IN_FULL, PACKED, (256, 1024)),
    DECODING: Job(LLAMA_1B, DECODING, 1, 32, decoding.REPEATS, (EAGER, COMPILE, OURS)),
    "mixed": Job(LLAMA_1B, MIXED, 4, 2048, 21, IN_FULL),
    "small-qwen": Job(QWEN, FULL, 1, 2048, 21, IN_FULL),
    "full-qwen": Job(QWEN, FULL, 4, 2048, 21, IN_FULL),
    "longest": Job(LLAMA_8B, QLORA, 1, POSITIONS, 1, (OURS,)),
}
LONGEST = "longest"  # It takes minutes, so it runs last and only on request.


def prepare(base: nn.Module, job: Job, contender: str) -> Contender:
    """A model that shares the weights of `base`. Its steps belong inside the result's `active()`."""
    model = copy_sharing_weights(base)
    model = with_lora(model) if job.method in LORA_JOBS else model.requires_grad_()
    if contender in (COMPILE, LIGER):
        return (with_compile if contender == COMPILE else with_liger)(model)
    if contender == OFFLOADED:
        return Contender(polykernel.kernelize(model, offload=True))
    return Contender(polykernel.kernelize(model) if contender == OURS else model)


def run_contender(base: nn.Module, job: Job, name: str) -> Result:
    if job.method == DECODING:
        its_job = decoding.Job(job.model, job.batch, job.length)
        found = decoding.measure(copy_sharing_weights(base), its_job, name, decoding.copy_rate())
        return {**found, "ms": 1e3 / found["rate"]}
    # What earlier runs left on the device is part of the peak, so it is reported.
    leftover = max(0, torch.cuda.memory_allocated() - weight_bytes(base))
    contender = prepare(base, job, name)
    with contender.active():
        return {**measure(contender.model, job, name in (OURS, OFFLOADED)), "leftover_gib": leftover / GIB}


def run_model(model: str, jobs: dict[str, Job], record: Record, folder: Path | None, tiny: bool) -> None:
    """All contenders but Unsloth, for which the model is saved in `folder`."""
    waiting = [(name, each) for name, job in jobs.items() for each in job.contenders if each != UNSLOTH]
    try:
        base = build(model, tiny)
        if folder and (failure := attempt(partial(save_checkpoint, base, folder)).get("failure")):
            print(f"cannot save {model} for Unsloth: {failure}", flush=True)
        while waiting:
            name, contender = waiting[0]
            if jobs[name].method == QLORA and not getattr(base, "is_quantized", False):
                base = quantized(base)
            elif jobs[name].method == MIXED:
                base.float()
            record(name, contender, attempt(partial(run_contender, base, jobs[name], contender)))
            del waiting[0]
    except Exception as error:
        traceback.print_exc()
        for name, contender in waiting:
            record(name, contender, {"failure": reason_of(error)})


def serve_unsloth() -> None:
    """In Unsloth's process: waits for one request, whose jobs share their weights."""
    disable_progress_bar()
    folder, fields = json.loads(sys.stdin.readline())
    jobs = {name: Job(**each) for name, each in fields.items()}
    longest = max(jobs.values(), key=lambda job: job.length)
    # Under its default length, Unsloth would choose another kind of checkpointing.
    model = load_with_unsloth(folder, longest.method, max(longest.length, 2048))
    for name, job in jobs.items():
        result = {**attempt(partial(measure, model, job)), "version": version_of(UNSLOTH)}
        print(f"\n{RESULT_MARK}{json.dumps([name, result])}", flush=True)


def run_jobs(jobs: dict[str, Job], record: Record, options: argparse.Namespace) -> None:
    by_model: dict[str, dict[str, Job]] = {}
    for_unsloth: dict[tuple[str, str], dict[str, Job]] = {}
    for name, job in jobs.items():
        by_model.setdefault(job.model, {})[name] = job
        if UNSLOTH in job.contenders:
            for_unsloth.setdefault((job.model, job.method), {})[name] = job
    with ExitStack() as stack:
        processes = {
            key: stack.enter_context(unsloth_process(options.unsloth_path, "jobs")) for key in for_unsloth
        }
        root = options.checkpoints or Path(stack.enter_context(scratch_folder()))
        # Unsloth reads meaning into a checkpoint's name, such as the version of a known model.
        folders = {
            model: root.resolve() / f"{'tiny' if options.tiny else 'random'}-{list(MODELS).index(model)}"
            for model, _ in for_unsloth
        }
        for model, its_jobs in by_model.items():
            run_model(model, its_jobs, record, folders.get(model), options.tiny)
            with suppress(RuntimeError):  # A failed kernel spoils this process, but not Unsloth's.
                release_memory(DEVICE)
            for key in (key for key in for_unsloth if key[0] == model):
                run_unsloth(processes[key], folders[model], for_unsloth[key], record)


def describe(result: Result) -> str:
    if "failure" in result:
        return f"failed: {result['failure']}"
    text = f"{result['ms']:9.2f} ms"
    if "peak_gib" in result:
        leftover = result.get("leftover_gib", 0)
        note = f", {leftover:.1f} left by earlier runs" if leftover > 0.1 else ""
        text += f" {result['peak_gib']:6.2f} GiB ({result['reserved_gib']:.1f} reserved{note})"
    text += "".join(f"  {key} {result[key]:.4f}" for key in ("loss", "gradient_norm") if key in result)
    return f"{text}  in {result['wall_seconds']:.0f} s"


def speedups(results: dict[str, Result]) -> str:
    times = {name: result["ms"] for name, result in results.items() if "ms" in result}
    ours = times.pop(OURS, None)
    return ", ".join(f"{taken / ours:.2f}x over {name}" for name, taken in times.items()) if ours else ""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("output", type=Path, help="the JSON file to write")
    add("--jobs", nargs="+", choices=JOBS, default=[name for name in JOBS if name != LONGEST])
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--steps", type=int, help="timed steps, in place of each job's own number")
    add("--checkpoints", type=Path, help="a folder that keeps Unsloth's checkpoints (18 GiB) between runs")
    add("--unsloth-path", type=Path, help="a folder of packages that only Unsloth's processes see")
    add("--tiny", action="store_true", help="try the script on tiny models, with or without a GPU")
    options = parser.parse_args()
    if DEVICE.type != "cuda" and not options.tiny:
        parser.error("this needs an NVIDIA GPU; polykernel compare --job lora runs anywhere")
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    if not chosen_jobs(options):
        parser.error("none of these contenders takes part in these jobs")
    return options


def chosen_jobs(options: argparse.Namespace) -> dict[str, Job]:
    jobs = {}
    for name, job in JOBS.items():
        contenders = tuple(each for each in job.contenders if each in options.contenders)
        if name in options.jobs and contenders:
            job = replace(job, length=TINY_LENGTH, span=job.span and (4, 20)) if options.tiny else job
            jobs[name] = replace(job, contenders=contenders, steps=options.steps or job.steps)
    return jobs


def main() -> None:
    options = parse_arguments()
    disable_progress_bar()
    jobs = chosen_jobs(options)
    found = {name: {**asdict(job), "results": {}} for name, job in jobs.items()}
    system = asdict(describe_system(DEVICE))
    system["versions"] |= {package: version_of(package) for package in ("peft", "bitsandbytes")}

    def record(job: str, contender: str, result: Result) -> None:
        found[job]["results"][contender] = result
        print(f"{job:<11}{contender:<11}{describe(result)}", flush=True)
        options.output.write_text(json.dumps({"system": system, "jobs": found}, indent=1), encoding="utf-8")

    print(system["device_name"], flush=True)
    for last in (False, True):
        run_jobs({name: job for name, job in jobs.items() if (name == LONGEST) == last}, record, options)
    for name, each in found.items():
        if ratios := speedups(each["results"]):
            print(f"{name:<11}{ratios}")


if __name__ == "__main__":
    main()
