"""The whole comparison, from a model's name to the results."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...layers.entries import Entry
from ...layers.kernelize import kernelize
from ...layers.report import report
from ..devices import DTYPES, default_dtype, release_memory, select_device
from ..errors import MeasureError, is_out_of_memory
from ..system import describe_system
from ..timing import COMPILE, EAGER, LIGER, OURS, Progress, RoundRobin, silent
from .agreement import check_agreement
from .configs import load_config, max_positions, quiet_transformers
from .contenders import Contender, with_compile, with_liger
from .models import copy_sharing_weights, pretrained_model, random_model
from .phases import Timer
from .results import FORMAT, Comparison, Group

RIVALS = {COMPILE: with_compile, LIGER: with_liger}
CPU_BATCH, ACCELERATOR_BATCH = (1, 256), (2, 1024)
PROMPT_LENGTH, DECODED_TOKENS = 32, 128


def compare(
    name: str | None = None,
    *,
    random_weights: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    batch: int | None = None,
    length: int | None = None,
    tokens: int | None = None,
    seconds: float | None = None,
    rivals: Sequence[str] = (),
    progress: Progress = silent,
) -> Comparison:
    """Check and time a model from the Hub or a folder, or with no name the built-in Llama shape.

    Training takes `batch` x `length` tokens and decoding gives `tokens`. Each is timed for `seconds` at most,
    unless that is too short for a few rounds.
    """
    target = select_device(device)
    system = describe_system(target)
    dtype = dtype or default_dtype(target)
    name = name and os.path.expanduser(name)
    with quiet_transformers(), _memory_errors_explained():
        config = load_config(name)
        sequences, prompt, steps = _inputs(config, target, batch, length, tokens)
        progress(f"loading {name or 'the built-in Llama shape'}")
        if name is None or random_weights:
            model = random_model(config, target, DTYPES[dtype])
        else:
            model = pretrained_model(name, config, target, DTYPES[dtype], progress)

        progress("kernelizing")
        contenders = {EAGER: Contender(model), OURS: Contender(kernelize(copy_sharing_weights(model)))}
        layers = report(contenders[OURS].model)
        progress("checking the loss and gradients")
        loss, gradients = check_agreement(model, contenders[OURS].model, sequences, DTYPES[dtype])

        setup = RoundRobin()
        for rival in dict.fromkeys(rivals):
            with setup.attempt(rival):
                contenders[rival] = RIVALS[rival](copy_sharing_weights(model))
        release_memory(target)
        timer = Timer(contenders, setup.failures, seconds or (30 if target.type == "cpu" else 8), progress)
        train = timer.training(sequences)
        release_memory(target)
        decode = timer.decoding(prompt, steps)
    return Comparison(
        format=FORMAT,
        agrees=loss.agrees and gradients.agrees,
        system=system,
        model=name or "built-in",
        architecture=type(model).__name__,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        random_weights=name is None or random_weights,
        dtype=dtype,
        backends=sorted({entry.backend for entry in layers.replaced}),
        replaced=_grouped(layers.replaced),
        skipped=_grouped(layers.skipped),
        loss=loss,
        gradients=gradients,
        train=train,
        decode=decode,
    )


def _inputs(
    config: Any, device: torch.device, batch: int | None, length: int | None, tokens: int | None
) -> tuple[Tensor, Tensor, int]:
    """Random sequences to train on, a prompt, and the steps that follow the prompt's own token."""
    default_batch, default_length = CPU_BATCH if device.type == "cpu" else ACCELERATOR_BATCH
    positions = max_positions(config) or sys.maxsize
    prompt_length = min(PROMPT_LENGTH, positions // 2)
    length = length or min(default_length, positions)
    tokens = tokens or min(DECODED_TOKENS, positions - prompt_length)
    for option, value, most in (("length", length, positions), ("tokens", tokens, positions - prompt_length)):
        if value < 2:
            raise MeasureError(f"--{option} must be at least 2; got {value}")
        if value > most:
            raise MeasureError(f"--{option} can be at most {most} for this model; got {value}")
    vocabulary, generator = config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    prompt = torch.randint(vocabulary, (1, prompt_length), generator=generator)
    sequences = torch.randint(vocabulary, (batch or default_batch, length), generator=generator)
    return sequences.to(device), prompt.to(device), tokens - 1


def _grouped(entries: Sequence[Entry]) -> list[Group]:
    paths: dict[tuple[str, str, str], list[str]] = {}
    for entry in entries:
        paths.setdefault((entry.kind, entry.backend, entry.reason), []).append(entry.path)
    return [Group(*key, paths[key]) for key in sorted(paths)]


@contextmanager
def _memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise MeasureError("out of memory; lower --batch or --length, or take a smaller model") from None
