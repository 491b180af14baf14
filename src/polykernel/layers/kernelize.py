"""Putting kernels into a model, and taking them out."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import TypeVar

import torch
from torch import nn

from .binding import install, uninstall
from .device import Device, target_of
from .linear.fp8_planning import require_fp8
from .mapping import Request, users_names
from .mode import EVERY_USE, LOOKUP_ORDER, KernelizeFallback, Mode
from .outer import without_wrappers
from .partitioned import with_whole_shapes
from .placement import placements
from .planner import plan_model
from .record import Record
from .trainers import is_trainer, join, leave, models_of, with_our_head

Model = TypeVar("Model")


def kernelize(
    model: Model,
    *,
    mode: Mode | None = None,
    device: Device | torch.device | str | None = None,
    use_fallback: bool | KernelizeFallback = True,
    unpad: bool | None = None,
    offload: bool | None = None,
    fp8: bool = False,
) -> Model:
    """Replace the model's layers with kernels, in place, and return it. `report` says what was done.

    It may also be a Trainer of transformers or TRL. Its policy, reference and teachers are then all
    kernelized, and its loss runs on ours. Of a pipeline of diffusers or transformers, each module is.

    `mode=None` serves training and inference, compiled or not. `device` chooses among the mapping's entries
    and moves nothing; by default it is where each layer is. With `use_fallback=False`, a named layer for
    which the mapping has no kernel is an error. A second call starts afresh.

    The layers skip a batch's padding where no program could tell. With `unpad=True` they do in every call,
    and the outputs are zero at the masked positions. With `unpad=False` they never do.

    Where a step would crowd the device, checkpoints move to the host and MLPs run in tiles. `offload=True`
    and `offload=False` decide that for every step.

    With `fp8=True` large linear layers multiply in FP8, which is faster and less exact. It needs an NVIDIA
    GPU of capability 8.9 or more.

    >>> model = kernelize(nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8)))
    >>> from polykernel import report
    >>> [(entry.path, entry.kind) for entry in report(model).replaced]
    [('1', 'rms_norm')]
    """
    models = models_of(model)
    mode, fallback = _checked_mode(mode), _checked_fallback(use_fallback)
    for name, option in (("unpad", unpad), ("offload", offload)):
        if option is not None and not isinstance(option, bool):
            raise TypeError(f"{name} must be True, False or None; got {option!r}")
    if not isinstance(fp8, bool):
        raise TypeError(f"fp8 must be True or False; got {fp8!r}")
    for where in {found for each in models.values() for found, _ in placements(each).values()} if fp8 else ():
        require_fp8(target_of(where if device is None else device))
    names = users_names()
    request = cache(
        lambda where: Request(target_of(where), mode, fallback, names, unpad=unpad, offload=offload, fp8=fp8)
    )
    if is_trainer(model):
        leave(model)
    records: dict[nn.Module, Record] = {}
    for each in models.values():
        requests = {
            module: request(found if device is None else device)
            for module, (found, _) in placements(each).items()
        }
        records |= apply_requests(requests, requests)
    if is_trainer(model):
        join(model)
    if not any(record.function for record in records.values()):
        reasons = [outcome.reason for record in records.values() for outcome in record.outcomes]
        why = (
            f"{reasons[0]}; polykernel.report(model) has all the reasons"
            if reasons
            else "no layer is a candidate"
        )
        warnings.warn(f"kernelize replaced nothing in {type(model).__name__}: {why}", stacklevel=2)
    if names and not any(outcome.kind in names for record in records.values() for outcome in record.outcomes):
        warnings.warn(
            f"the mapping is unused: no layer of {type(model).__name__} has one of its names, such as "
            f"{names[0]!r}. transformers names its layers only where `kernels` is installed; the kinds in "
            "polykernel.report(model) can always be mapped",
            stacklevel=2,
        )
    return model


def apply_requests(
    requests: Mapping[nn.Module, Request], wanted: Collection[nn.Module]
) -> dict[nn.Module, Record]:
    """Plan for a whole model, whose root comes first, and replace the layers that are `wanted`."""
    with without_wrappers(requests, with_our_head):
        with with_whole_shapes(requests):
            records = plan_model(requests)
        for module, request in requests.items():
            uninstall(module)
            # Any parent may be pickled, and must then be kernelized as a whole.
            if module in wanted and any(each in records for each in module.modules()):
                install(module, replace(records.get(module) or Record([], []), request=request))
    return records


def restore(model: Model) -> Model:
    """Undo `kernelize`, in place, and return the model."""
    if is_trainer(model):
        leave(model)
    modules = [module for each in models_of(model).values() for module in each.modules()]
    with without_wrappers(modules):
        for module in modules:
            uninstall(module)
    return model


def _checked_mode(mode: Mode | None) -> Mode:
    if mode is None:
        return EVERY_USE
    if not isinstance(mode, Mode):
        raise TypeError(f"mode must be a Mode or None; got {mode!r}")
    if mode == Mode.FALLBACK:
        raise ValueError("Mode.FALLBACK can only be used to register kernel mappings")
    if mode not in LOOKUP_ORDER:
        raise ValueError("mode must contain Mode.INFERENCE or Mode.TRAINING")
    return mode


def _checked_fallback(use_fallback: bool | KernelizeFallback) -> KernelizeFallback:
    if isinstance(use_fallback, bool):
        return KernelizeFallback.DEFAULT if use_fallback else KernelizeFallback.NONE
    if not isinstance(use_fallback, KernelizeFallback):
        raise TypeError(f"use_fallback must be a bool or a KernelizeFallback; got {use_fallback!r}")
    return use_fallback
