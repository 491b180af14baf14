"""A whole training step on a model of a published shape, with random weights and SDPA attention."""

import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from models import FIELDS, MODELS
from torch import Tensor, nn
from transformers import AutoConfig

import polykernel
from polykernel.measure.compare.batches import Batch, causal_batch, random_batch
from polykernel.measure.compare.jobs import FULL, LORA_JOBS, plan_job
from polykernel.measure.compare.models import random_model, trainable
from polykernel.measure.compare.tasks import Task
from polykernel.measure.devices import release_memory
from polykernel.measure.errors import is_out_of_memory, reason_of
from polykernel.measure.timing import wall_seconds
from polykernel.runtime.collector import gc_disabled

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
LLAMA_8B, LLAMA_1B, QWEN = "Llama 3 8B", "Llama 3.2 1B", "Qwen3 0.6B"
MIXED, GRADIENTS = "mixed", "gradients"  # fp32 weights under autocast; forward and backward alone.
WARM_UP_STEPS, WARM_UP_LENGTH = 4, 4096  # The last step may capture CUDA graphs.
POSITIONS = 262144  # With fewer than a job needs, Unsloth would rescale the rotary embedding.
TINY_SHAPE = (512, 64, 128, 2, 4, 2, 16)  # FIELDS, without the first and the last.
TINY_LENGTH = 32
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
    contenders: tuple[str, ...] = ()
    layout: str = FULL
    span: tuple[int, int] | None = None  # Of the sequences' lengths, if they are padded or packed.


def build(name: str, tiny: bool = False) -> nn.Module:
    """The bf16 model, from which `quantized` makes the one for QLoRA."""
    model_type, *shape, tied = MODELS[name][1]
    values = dict(zip(FIELDS, (model_type, *(TINY_SHAPE if tiny else shape), tied), strict=True))
    config = AutoConfig.for_model(**values, max_position_embeddings=POSITIONS)
    return random_model(config, DEVICE, torch.bfloat16)


def batch_of(model: Any, job: Job) -> Batch:
    if job.layout == FULL:
        shape, generator = (job.batch, job.length), torch.Generator().manual_seed(0)
        batch = causal_batch(torch.randint(model.config.vocab_size, shape, generator=generator).to(DEVICE))
    else:
        sizes = {"batch": job.batch, "length": job.length, "span": job.span}
        planned = plan_job(job.layout, Task.CAUSAL_LM, model, DEVICE, **sizes, unpad=False, optimizer=True)
        batch = random_batch(planned, model.config, DEVICE)
    return replace(batch, autocast=torch.bfloat16 if job.method in (MIXED, *LORA_JOBS) else None)


def make_step(model: nn.Module, job: Job, our_optimizer: bool = False) -> Callable[[Batch], list[Tensor]]:
    """The step gives the loss, and the gradients' norm if it clips."""
    parameters = trainable(model.train())
    # A rate of zero takes the same work, and leaves the shared weights as they are.
    if our_optimizer:
        optimizer: Any = polykernel.optim.AdamW(parameters, lr=0.0, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=True)

    def step(batch: Batch) -> list[Tensor]:
        try:
            (loss := batch.loss(model)).backward()
            if job.method == GRADIENTS:
                return [loss.detach()]
            norm = None if our_optimizer else nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            return [loss.detach(), optimizer.grad_norm if norm is None else norm]
        finally:
            optimizer.zero_grad()

    return step


def measure(model: nn.Module, job: Job, our_optimizer: bool = False) -> Result:
    step, batch, outcomes = make_step(model, job, our_optimizer), batch_of(model, job), []
    is_long = job.layout == FULL and job.length > WARM_UP_LENGTH
    for _ in range(WARM_UP_STEPS):
        step(batch_of(model, replace(job, length=WARM_UP_LENGTH)) if is_long else batch)
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with gc_disabled():
        times = [wall_seconds(lambda: outcomes.append(step(batch)), 1, DEVICE) for _ in range(job.steps)]
    return {
        # Of a long job's two steps, the first pins memory and may compile.
        "ms": statistics.median_low(times) * 1e3,
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        # Only this counts what a CUDA graph uses.
        "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        **dict(zip(("loss", "gradient_norm"), map(float, outcomes[-1]), strict=False)),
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
