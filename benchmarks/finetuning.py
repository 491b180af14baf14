"""TRL's SFT and DPO trainers with LoRA: untouched, with `kernelize(trainer)`, and with Unsloth.

    python benchmarks/finetuning.py results.json   # Llama 3 8B on an NVIDIA GPU; needs trl, peft and unsloth
    python benchmarks/finetuning.py results.json --memory HuggingFaceTB/SmolLM2-135M-Instruct

The trainers have TRL's defaults, and LoRA has rank 16 on all seven projections. Lengths are log-normal, as in
a chat data set, and every contender gets the same batches. The rate is that after 12 steps, which
compile kernels and capture the first CUDA graphs; `train_seconds` has all steps. `--memory` gives the peak of
one SFT step of 512 tokens, beyond the model and its optimizer.
"""

import argparse
import json
import math
import random
import string
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import trl
import with_unsloth
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from steps import DEVICE, GIB, LLAMA_8B, Record, Result, attempt, build
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

import polykernel
from polykernel.measure.compare.jobs import LORA
from polykernel.measure.compare.lengths import CHAT_MEAN, CHAT_SIGMA
from polykernel.measure.compare.lora import ALPHA, RANK
from polykernel.measure.compare.models import copy_sharing_weights
from polykernel.measure.devices import release_memory
from polykernel.measure.memory import peak_bytes
from polykernel.measure.system import describe_system
from polykernel.measure.timing import OURS

STOCK, SFT, DPO = "trl", "sft", "dpo"
STEPS = {SFT: 52, DPO: 10}
WARM_UP_STEPS, BATCH, LONGEST = 12, 8, 1024  # The last two are TRL's.
QUIET = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": DEVICE.type == "cpu"}


def rows_for(job: str, steps: int) -> Dataset:
    """The tokenizer has a token for each letter."""
    draw = random.Random(0)

    def text(mean: float) -> str:
        length = round(draw.lognormvariate(math.log(mean) - CHAT_SIGMA**2 / 2, CHAT_SIGMA))
        return "".join(
            draw.choices(string.ascii_letters, k=min(max(length, 2), round(LONGEST * mean / CHAT_MEAN) - 1))
        )

    means = (
        {"text": CHAT_MEAN} if job == SFT else dict.fromkeys(("prompt", "chosen", "rejected"), CHAT_MEAN / 2)
    )
    return Dataset.from_list(
        [{name: text(mean) for name, mean in means.items()} for _ in range(BATCH * steps)]
    )


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())


def trainer_of(job: str, model: Any, tokenizer: Any, rows: Dataset, folder: str, **options: Any) -> Any:
    cls, config = (trl.SFTTrainer, trl.SFTConfig) if job == SFT else (trl.DPOTrainer, trl.DPOConfig)
    adapters = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    given = {} if hasattr(model, "peft_config") else {"peft_config": adapters}
    trainer = cls(
        model,
        args=config(folder, **QUIET, **options),
        train_dataset=rows,
        processing_class=tokenizer,
        **given,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def measure(job: str, model: Any, tokenizer: Any, contender: str, steps: int) -> Result:
    rows = rows_for(job, WARM_UP_STEPS + steps)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(
            job,
            model,
            tokenizer,
            rows,
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=1,  # Unsloth changes TRL's defaults.
            logging_first_step=True,
            train_sampling_strategy="sequential",
        )
        trainer.add_callback(clock := Clock())
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        begin = time.perf_counter()
        loss = (polykernel.kernelize(trainer) if contender == OURS else trainer).train().training_loss
    if len(clock.marks) != WARM_UP_STEPS + steps:
        raise RuntimeError(f"it took {len(clock.marks)} steps, and so had other batches than the rest")
    timed = rows.select(range(BATCH * WARM_UP_STEPS, len(rows)))
    # A pair's prompt is read twice, and each text ends with one more token.
    tokens = sum(
        sum(map(len, row.values())) + len(row.get("prompt", "")) + (1 if job == SFT else 2) for row in timed
    )
    seconds = clock.marks[-1] - clock.marks[WARM_UP_STEPS - 1]
    return {
        "tokens_per_second": tokens / seconds,
        "ms": 1e3 * seconds / steps,
        "train_seconds": clock.marks[-1] - begin,
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        "first_loss": trainer.state.log_history[0]["loss"],
        "loss": loss,
        "trl": trl.__version__,
        "steps_ms": [1e3 * (end - begin) for begin, end in zip(clock.marks, clock.marks[1:], strict=False)],
    }


def serve_unsloth() -> None:
    """In Unsloth's process, which has the release of TRL that Unsloth allows."""
    folder, steps = json.loads(sys.stdin.readline())
    model, tokenizer = (
        with_unsloth.load_with_unsloth(folder, LORA, 2 * LONGEST, draws=False),
        AutoTokenizer.from_pretrained(folder),
    )
    result = attempt(partial(measure, SFT, model, tokenizer, with_unsloth.UNSLOTH, steps[SFT]))
    print(f"\n{with_unsloth.RESULT_MARK}{json.dumps([SFT, result])}", flush=True)


def step_memory(path: str, contender: str) -> Result:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16),
        AutoTokenizer.from_pretrained(path),
    )
    rows = Dataset.from_dict({"input_ids": torch.randint(len(tokenizer), (3, 512)).tolist()})
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(
            SFT, model, tokenizer, rows, folder, num_train_epochs=1, per_device_train_batch_size=1
        )
        step, peaks = trainer.training_step, []

        def measured(*args: Any) -> Any:
            peaks.append(peak_bytes(lambda: losses.append(step(*args)), DEVICE))
            return losses[-1]

        losses, trainer.training_step = [], measured
        (polykernel.kernelize(trainer) if contender == OURS else trainer).train()
    logged = {
        name: trainer.state.log_history[-1][name] for name in ("entropy", "mean_token_accuracy", "num_tokens")
    }
    return {"peak_mib": peaks[-1] / 2**20, **logged}


def run_jobs(options: argparse.Namespace, record: Record) -> None:
    steps = {job: options.steps or STEPS[job] for job in options.jobs}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(with_unsloth.scratch_folder()), "random")
        if has_unsloth := with_unsloth.UNSLOTH in options.contenders and SFT in steps:
            process = stack.enter_context(
                with_unsloth.unsloth_process(options.unsloth_path, Path(__file__).stem)
            )
        base, tokenizer = build(LLAMA_8B, options.tiny), with_unsloth.byte_tokenizer()
        if has_unsloth:
            with_unsloth.save_checkpoint(base, folder)
        for job, contender in product(
            steps, (each for each in options.contenders if each != with_unsloth.UNSLOTH)
        ):
            record(
                job,
                contender,
                attempt(partial(measure, job, copy_sharing_weights(base), tokenizer, contender, steps[job])),
            )
        del base
        release_memory(DEVICE)
        if has_unsloth:
            with_unsloth.run_unsloth(process, folder, {SFT: steps[SFT]}, record)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, contenders = parser.add_argument, (OURS, STOCK, with_unsloth.UNSLOTH)
    add("output", type=Path, help="the JSON file to write")
    add("--jobs", nargs="+", choices=STEPS, default=[*STEPS])
    add("--contenders", nargs="+", choices=contenders, default=contenders)
    add("--steps", type=int, help="timed steps, in place of each job's own number")
    add("--memory", metavar="MODEL", help="measure one step's memory with this model instead")
    add("--unsloth-path", type=Path, help="a folder of packages that only Unsloth's process sees")
    add("--tiny", action="store_true", help="try the script on a tiny model, with or without a GPU")
    options, found = parser.parse_args(), {"system": asdict(describe_system(DEVICE))}
    disable_progress_bars()

    def record(job: str, contender: str, result: Result) -> None:
        found.setdefault(job, {})[contender] = result
        shown = (
            f"{name} {x:.5g}" if type(x) is float else f"{name} {x}"
            for name, x in result.items()
            if name != "steps_ms"
        )
        print(f"{job:<8}{contender:<12}{', '.join(shown)}", flush=True)
        options.output.write_text(json.dumps(found, indent=1), encoding="utf-8")

    if options.memory is None:
        run_jobs(options, record)
        return
    for contender in (OURS, STOCK):
        torch.manual_seed(0)
        record("memory", contender, step_memory(options.memory, contender))


if __name__ == "__main__":
    main()
