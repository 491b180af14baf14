"""The whole comparison, from a model's name to the results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ...layers.entries import Entry
from ...layers.kernelize import kernelize
from ...layers.report import report
from ..devices import DTYPES, default_dtype, release_memory, select_device
from ..errors import MeasureError, is_out_of_memory
from ..system import describe_system
from ..timing import COMPILE, EAGER, LIGER, OURS, Progress, RoundRobin, silent
from .agreement import check_embeddings, check_training
from .batches import random_batch, random_prompt
from .configs import quiet_transformers
from .contenders import Contender, with_compile, with_liger
from .jobs import FULL, LORA_JOBS, QLORA, plan_decoding, plan_job
from .lengths import Span
from .lora import quantized, with_lora
from .models import copy_sharing_weights, unwrapped, weight_count
from .phases import Timer
from .results import FORMAT, Comparison, Group
from .sources import find_source
from .tasks import Task

RIVALS = {COMPILE: with_compile, LIGER: with_liger}


def compare(
    name: str | None = None,
    *,
    random_weights: bool = False,
    job: str = FULL,
    embeddings: bool = False,
    unpad: bool = False,
    optimizer: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    batch: int | None = None,
    length: int | None = None,
    lengths: Span | None = None,
    tokens: int | None = None,
    seconds: float | None = None,
    rivals: Sequence[str] = (),
    progress: Progress = silent,
) -> Comparison:
    """Check and time a model or adapter from the Hub or a folder, or with no name the built-in Llama shape.

    The job takes `batch` x `length` positions and decoding gives `tokens`. Each is timed for `seconds` at
    most, unless that is too short for a few rounds.
    """
    target = select_device(device)
    system = describe_system(target)
    dtype = dtype or default_dtype(target)
    loss = gradients = hidden = train = forward = decode = None
    with quiet_transformers(), _memory_errors_explained():
        source = find_source(name, random_weights, embeddings)
        if source.adapter and job in LORA_JOBS:
            raise MeasureError(
                f"--job {job} adds adapters, and {name!r} is one; give its base model, "
                f"{source.adapter.base!r}, or another --job"
            )
        task, skeleton = source.task, source.skeleton()
        planned = plan_job(
            job,
            task,
            skeleton,
            target,
            batch=batch,
            length=length,
            span=lengths,
            unpad=unpad,
            optimizer=optimizer,
        )
        decoding = plan_decoding(task, skeleton, tokens)
        inputs = random_batch(planned, source.config, target)
        model = source.load(target, DTYPES[dtype], progress)
        if job == QLORA:
            progress("quantising to NF4")
            model = quantized(model)
        if job in LORA_JOBS:
            model = with_lora(model)
            inputs = replace(inputs, autocast=None if dtype == "fp32" else DTYPES[dtype])

        progress("kernelizing")
        ours = kernelize(copy_sharing_weights(model), unpad=unpad or None)
        contenders = {EAGER: Contender(model), OURS: Contender(ours)}
        if task is Task.EMBEDDING:
            progress("checking the embeddings")
            hidden = check_embeddings(model, ours, inputs, DTYPES[dtype])
        else:
            progress("checking the loss and gradients")
            loss, gradients = check_training(model, ours, inputs, DTYPES[dtype])

        setup = RoundRobin()
        for rival in dict.fromkeys(rivals):
            with setup.attempt(rival):
                contenders[rival] = RIVALS[rival](copy_sharing_weights(model))
        release_memory(target)
        timer = Timer(contenders, setup.failures, seconds or (30 if target.type == "cpu" else 8), progress)
        if task is Task.EMBEDDING:
            forward = timer.forward(inputs)
        else:
            train = timer.training(inputs, optimizer)
        layers = report(ours)  # After the job, so that it says what fell back there.
        if decoding:
            release_memory(target)
            prompt_length, steps = decoding
            decode = timer.decoding(random_prompt(prompt_length, source.config, target), steps)
    return Comparison(
        format=FORMAT,
        agrees=all(check.agrees for check in (loss, gradients, hidden) if check),
        system=system,
        model=source.name,
        base_model=source.adapter.base if source.adapter else None,
        architecture=type(unwrapped(model)).__name__,
        parameters=weight_count(model),
        random_weights=source.random_weights,
        dtype=dtype,
        backends=sorted({entry.backend for entry in layers.replaced}),
        replaced=_grouped(layers.replaced),
        skipped=_grouped(layers.skipped),
        job=planned,
        loss=loss,
        gradients=gradients,
        embeddings=hidden,
        train=train,
        forward=forward,
        decode=decode,
    )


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
