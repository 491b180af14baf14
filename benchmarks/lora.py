"""LoRA, QLoRA and small full steps on an NVIDIA GPU, beside eager PyTorch, torch.compile and Unsloth.

    python benchmarks/lora.py results.json          # needs peft, bitsandbytes and unsloth
    python benchmarks/lora.py results.json --jobs lora qlora --contenders polykernel compile
    python benchmarks/lora.py results.json --jobs longest --contenders polykernel

The models have published shapes, random weights and SDPA attention, in bf16. A step is forward with labels,
backward, clipping and fused AdamW. LoRA has rank 16 on all seven projections, fp32 adapters, gradient
checkpointing and autocast. All contenders get the same weights, adapters and tokens, so their losses and
gradient norms should agree. Unsloth patches transformers, and so runs in processes of its own.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from models import FIELDS, MODELS
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

import polykernel
from polykernel.measure.compare.contenders import Contender, with_compile
from polykernel.measure.compare.lora import ALPHA, RANK, draw_adapters, quantized, with_lora
from polykernel.measure.compare.models import copy_sharing_weights, random_model, trainable, weight_bytes
from polykernel.measure.devices import release_memory
from polykernel.measure.errors import is_out_of_memory, reason_of
from polykernel.measure.system import describe_system, version_of
from polykernel.measure.timing import COMPILE, EAGER, OURS, wall_seconds
from polykernel.runtime.collector import gc_disabled

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
UNSLOTH = "unsloth"
OFFLOADED = "offload"  # polykernel with offload=True, since Unsloth always offloads its checkpoints.
CONTENDERS = (EAGER, COMPILE, OURS, OFFLOADED, UNSLOTH)
LLAMA_8B, LLAMA_1B, QWEN = "Llama 3 8B", "Llama 3.2 1B", "Qwen3 0.6B"
FULL, LORA, QLORA = "full", "lora", "qlora"
WARM_UP_STEPS, WARM_UP_LENGTH = 3, 4096
POSITIONS = 262144  # With fewer than a job needs, Unsloth would rescale the rotary embedding.
TINY_SHAPE = (512, 64, 128, 2, 4, 2, 16)  # FIELDS, without the first and the last.
TINY_LENGTH = 32
RESULT_MARK = "result: "
GIB = 2**30

Result = dict[str, Any]
Record = Callable[[str, str, Result], None]


@dataclass(frozen=True)
class Job:
    model: str
    method: str
    batch: int
    length: int
    steps: int
    contenders: tuple[str, ...] = CONTENDERS


# A model's jobs run in this order: the long after the short, whose peak its buffers would raise.
JOBS = {
    "lora": Job(LLAMA_8B, LORA, 2, 2048, 15),
    "lora-short": Job(LLAMA_8B, LORA, 2, 256, 9),
    # Eager and torch.compile would hold all the logits.
    "long": Job(LLAMA_8B, LORA, 1, 65536, 2, (OURS, UNSLOTH)),
    "qlora": Job(LLAMA_8B, QLORA, 2, 2048, 15),
    "lora-1b": Job(LLAMA_1B, LORA, 2, 2048, 15),
    "small": Job(LLAMA_1B, FULL, 1, 2048, 21, (EAGER, COMPILE, OURS)),
    "small-qwen": Job(QWEN, FULL, 1, 2048, 21, (EAGER, COMPILE, OURS)),
    "longest": Job(LLAMA_8B, QLORA, 1, POSITIONS, 1, (OURS,)),
}
LONGEST = "longest"  # It takes minutes, so it runs last and only on request.


def build(name: str, tiny: bool = False) -> nn.Module:
    """The bf16 model, from which `quantized` makes the one for QLoRA."""
    model_type, *shape, tied = MODELS[name][1]
    values = dict(zip(FIELDS, (model_type, *(TINY_SHAPE if tiny else shape), tied), strict=True))
    config = AutoConfig.for_model(**values, max_position_embeddings=POSITIONS)
    return random_model(config, DEVICE, torch.bfloat16)


def prepare(base: nn.Module, job: Job, contender: str) -> Contender:
    """A model that shares the weights of `base`. Its steps belong inside the result's `active()`."""
    model = copy_sharing_weights(base)
    model = model.requires_grad_() if job.method == FULL else with_lora(model)
    if contender == COMPILE:
        return with_compile(model)
    if contender == OFFLOADED:
        return Contender(polykernel.kernelize(model, offload=True))
    return Contender(polykernel.kernelize(model) if contender == OURS else model)


def random_tokens(model: nn.Module, job: Job) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (job.batch, job.length), generator=generator).to(DEVICE)


def make_step(model: nn.Module, job: Job) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """The step takes tokens, and gives the loss and the gradients' norm."""
    parameters = trainable(model.train())
    # A rate of zero takes the same work, and leaves the shared weights as they are.
    optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=True)

    def step(tokens: Tensor) -> tuple[Tensor, Tensor]:
        try:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=job.method != FULL):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            norm = nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        finally:
            optimizer.zero_grad()
        return loss.detach(), norm

    return step


def measure(model: nn.Module, job: Job) -> Result:
    step, tokens, outcomes = make_step(model, job), random_tokens(model, job), []
    for _ in range(WARM_UP_STEPS):
        step(tokens[:, :WARM_UP_LENGTH])
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with gc_disabled():
        times = [wall_seconds(lambda: outcomes.append(step(tokens)), 1, DEVICE) for _ in range(job.steps)]
    loss, norm = outcomes[-1]
    return {
        # Of a long job's two steps, the first pins memory and may compile.
        "ms": statistics.median_low(times) * 1e3,
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        # Only this counts what a CUDA graph uses.
        "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        "loss": loss.item(),
        "gradient_norm": norm.item(),
        "steps_ms": [taken * 1e3 for taken in times],
    }


def attempt(run: Callable[[], Result]) -> Result:
    start = time.perf_counter()
    try:
        release_memory(DEVICE)
        result = run()
    except Exception as error:
        if not is_out_of_memory(error):
            traceback.print_exc()
        result = {"failure": reason_of(error)}
    return {**result, "wall_seconds": time.perf_counter() - start}


def run_contender(base: nn.Module, job: Job, name: str) -> Result:
    # What earlier runs left on the device is part of the peak, so it is reported.
    leftover = max(0, torch.cuda.memory_allocated() - weight_bytes(base))
    contender = prepare(base, job, name)
    with contender.active():
        return {**measure(contender.model, job), "leftover_gib": leftover / GIB}


def run_model(model: str, jobs: dict[str, Job], record: Record, folder: Path | None, tiny: bool) -> None:
    """All contenders but Unsloth, for which the model is saved in `folder`. The QLoRA jobs come last."""
    waiting = [(name, each) for name, job in jobs.items() for each in job.contenders if each != UNSLOTH]
    try:
        base = build(model, tiny)
        if folder and (failure := attempt(partial(save_checkpoint, base, folder)).get("failure")):
            print(f"cannot save {model} for Unsloth: {failure}", flush=True)
        while waiting:
            name, contender = waiting[0]
            if jobs[name].method == QLORA and not getattr(base, "is_quantized", False):
                base = quantized(base)
            record(name, contender, attempt(partial(run_contender, base, jobs[name], contender)))
            del waiting[0]
    except Exception as error:
        traceback.print_exc()
        for name, contender in waiting:
            record(name, contender, {"failure": reason_of(error)})


def save_checkpoint(model: Any, folder: Path) -> Result:
    """With a tokenizer of bytes, since Unsloth loads no model without one."""
    if not (folder / "tokenizer.json").exists():
        model.save_pretrained(folder, max_shard_size="4GB")
        byte_tokenizer().save_pretrained(folder)
    return {}


def byte_tokenizer() -> PreTrainedTokenizerFast:
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def load_with_unsloth(folder: str, method: str, length: int, *, draws: bool = True) -> nn.Module:
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        folder, max_seq_length=length, dtype=torch.bfloat16, load_in_4bit=method == QLORA
    )
    if method == QLORA and not getattr(model, "is_loaded_in_4bit", False):
        raise SystemExit("Unsloth found no working bitsandbytes, and loaded the model in 16 bits")
    model = FastLanguageModel.get_peft_model(model, r=RANK, lora_alpha=ALPHA)
    if draws:
        draw_adapters(model)
    return model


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


@contextmanager
def unsloth_process(extra_path: Path | None, script: str = "lora") -> Iterator[subprocess.Popen[str]]:
    """Started early, since its imports are slow. It writes caches to its working folder."""
    paths = [extra_path, Path(__file__).parent, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in paths if path),
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-c", f"import unsloth, {script}; {script}.serve_unsloth()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8", "errors": "replace"}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def run_unsloth(process: subprocess.Popen[str], folder: Path, jobs: dict[str, Any], record: Record) -> None:
    with suppress(BrokenPipeError), process.stdin:
        print(json.dumps([str(folder), jobs], default=asdict), file=process.stdin)
    waiting = list(jobs)
    while waiting and (line := process.stdout.readline()):
        if line.startswith(RESULT_MARK):
            name, result = json.loads(line.removeprefix(RESULT_MARK))
            record(name, UNSLOTH, result)
            waiting.remove(name)
        elif line.strip():
            print(line, end="", file=sys.stderr)
    status = process.wait()
    for name in waiting:
        record(name, UNSLOTH, {"failure": f"its process ended with status {status}"})


def run_jobs(jobs: dict[str, Job], record: Record, options: argparse.Namespace) -> None:
    by_model: dict[str, dict[str, Job]] = {}
    for_unsloth: dict[tuple[str, str], dict[str, Job]] = {}
    for name, job in jobs.items():
        by_model.setdefault(job.model, {})[name] = job
        if UNSLOTH in job.contenders:
            for_unsloth.setdefault((job.model, job.method), {})[name] = job
    with ExitStack() as stack:
        processes = {key: stack.enter_context(unsloth_process(options.unsloth_path)) for key in for_unsloth}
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


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 20 * GIB
    return tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None)


def describe(result: Result) -> str:
    if "failure" in result:
        return f"failed: {result['failure']}"
    leftover = result.get("leftover_gib", 0)
    note = f", {leftover:.1f} left by earlier runs" if leftover > 0.1 else ""
    return (
        f"{result['ms']:9.1f} ms {result['peak_gib']:6.2f} GiB ({result['reserved_gib']:.1f} reserved{note})"
        f"  loss {result['loss']:.4f}  norm {result['gradient_norm']:.4f}  in {result['wall_seconds']:.0f} s"
    )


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
            length = TINY_LENGTH if options.tiny else job.length
            jobs[name] = replace(job, contenders=contenders, length=length, steps=options.steps or job.steps)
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
