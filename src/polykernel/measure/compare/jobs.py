"""From the options to a job that the model can run, or to the reason why it cannot."""

import inspect
import random
import sys
from typing import Any

import torch
from torch import nn

from ..errors import MeasureError, require
from .configs import text_config
from .lengths import SHORTEST, Span, packed_lengths, padded_lengths
from .results import Job
from .tasks import Task

FULL, PADDED, PACKED = LAYOUTS = "full", "padded", "packed"
LORA, QLORA = LORA_JOBS = "lora", "qlora"  # Their rows are full.
JOBS = LAYOUTS + LORA_JOBS
CPU_BATCHES = {FULL: (1, 256), PADDED: (4, 128), PACKED: (1, 1024)}
ACCELERATOR_BATCHES = {FULL: (2, 1024), PADDED: (8, 1024), PACKED: (1, 4096)}
PROMPT_LENGTH, DECODED_TOKENS = 32, 128


def plan_job(
    name: str,
    task: Task,
    skeleton: nn.Module,
    device: torch.device,
    *,
    batch: int | None,
    length: int | None,
    span: Span | None,
    unpad: bool,
    optimizer: bool,
) -> Job:
    """`skeleton` is the model on the meta device."""
    _check_sense(name, task, skeleton, span, optimizer)
    defaults = CPU_BATCHES if device.type == "cpu" else ACCELERATOR_BATCHES
    default_batch, default_length = defaults[FULL if name in LORA_JOBS else name]
    batch, positions = batch or default_batch, _max_positions(skeleton)
    if span:
        for end in span:
            _check_range("lengths", end, positions)
        default_length = span[1] if name == PADDED else max(default_length, span[1])
    # A packed row's positions restart, so that only its documents must fit the model.
    longest_row = sys.maxsize if name == PACKED else positions
    length = length or min(default_length, longest_row)
    _check_range("length", length, longest_row)
    if span and span[1] > length:
        raise MeasureError(f"--lengths goes up to {span[1]}, which does not fit a --length of {length}")

    shuffle = random.Random(0).sample
    if name == PACKED:
        documents = packed_lengths(length, span, positions)
        rows = [shuffle(documents, len(documents)) for _ in range(batch)]
    else:
        sizes = padded_lengths(batch, length, span) if name == PADDED else [length] * batch
        rows = [[size] for size in shuffle(sizes, batch)]
    real_share = sum(map(sum, rows)) / (batch * length)
    if name == PADDED and real_share == 1:
        remedy = "give a --batch of at least 2" if batch == 1 else "raise --length or widen --lengths"
        raise MeasureError(f"--job padded would have no padding, as every sequence fills its row; {remedy}")
    return Job(name, task.value, batch, length, rows, real_share, unpad, optimizer)


def plan_decoding(task: Task, skeleton: nn.Module, tokens: int | None) -> tuple[int, int] | None:
    """The prompt's length, and the steps that follow the prompt's own token."""
    if not task.decodes:
        if tokens:
            raise MeasureError(f"--tokens is for decoding, and this model's task is {task.value}")
        return None
    positions = _max_positions(skeleton)
    prompt_length = min(PROMPT_LENGTH, positions // 2)
    tokens = tokens or min(DECODED_TOKENS, positions - prompt_length)
    _check_range("tokens", tokens, positions - prompt_length)
    return prompt_length, tokens - 1


def _check_sense(name: str, task: Task, skeleton: Any, span: Span | None, optimizer: bool) -> None:
    if name not in JOBS:
        raise MeasureError(f"--job must be one of {', '.join(JOBS)}; got {name!r}")
    if span and name not in (PADDED, PACKED):
        raise MeasureError(
            f"--lengths needs --job padded or packed; in the {name} job every row has --length"
        )
    if name in LORA_JOBS:
        _check_lora(name, task, skeleton)
    if optimizer and task is Task.EMBEDDING:
        raise MeasureError("--optimizer is for training, and embedding is a forward pass")
    if name == PACKED and task is not Task.CAUSAL_LM:
        raise MeasureError(
            f"--job packed needs a causal LM, whose position_ids keep documents apart, and this model's task "
            f"is {task.value}; use --job padded"
        )
    needed = {PADDED: "attention_mask", PACKED: "position_ids"}.get(name)
    if needed and needed not in inspect.signature(skeleton.forward).parameters:
        raise MeasureError(f"--job {name} needs {needed}, which {type(skeleton).__name__} does not take")


def _check_lora(name: str, task: Task, skeleton: Any) -> None:
    if task is Task.EMBEDDING:
        raise MeasureError(f"--job {name} is for training, and embedding is a forward pass")
    if not skeleton.supports_gradient_checkpointing:
        raise MeasureError(
            f"--job {name} needs gradient checkpointing, which {type(skeleton).__name__} lacks"
        )
    if name == QLORA and getattr(skeleton.config, "quantization_config", None):
        raise MeasureError("--job qlora quantises the model, and this one is quantised; give the original")
    require("peft", "peft", f"--job {name}")
    if name == QLORA:
        require("bitsandbytes", "bitsandbytes", "--job qlora")


def _check_range(option: str, value: int, most: int) -> None:
    if value < SHORTEST:
        raise MeasureError(f"--{option} must be at least {SHORTEST}; got {value}")
    if value > most:
        raise MeasureError(f"--{option} can be at most {most} for this model; got {value}")


def _max_positions(skeleton: Any) -> int:
    limit = getattr(text_config(skeleton.config), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit <= 0:
        return sys.maxsize
    for path, module in skeleton.named_modules():
        # RoBERTa's positions begin after the padding's index.
        if path.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return min(limit, len(module.weight) - int(module.padding_idx) - 1)
    return limit
