"""The variants of a model that are compared."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import MeasureError, require
from .models import unwrapped
from .patches import isolate

RECOMPILE_LIMIT = 32


@dataclass(frozen=True)
class Contender:
    model: nn.Module
    active: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Process-wide settings, which hold only while this contender runs."""
    compiled: bool = False


def with_compile(model: nn.Module) -> Contender:
    """Compile each encoder or decoder layer and the loss function, in place."""
    from ..._compat.dynamo_config import dynamo_config

    torch.compiler.reset()
    inner = unwrapped(model)
    for stack in (inner.get_encoder(), inner.get_decoder()) if inner.config.is_encoder_decoder else (inner,):
        for layer in decoder_layers(stack):
            layer.compile()
    inner.loss_function = torch.compile(inner.loss_function)
    # Layers that differ only in their index share one graph. Too many graphs is a failure, not eager's time.
    settings = {
        "allow_unspec_int_on_nn_module": True,
        "recompile_limit": RECOMPILE_LIMIT,
        "fail_on_recompile_limit_hit": True,
    }
    return Contender(model, partial(dynamo_config.patch, settings), compiled=True)


def with_liger(model: nn.Module) -> Contender:
    """Apply Liger's default kernels, in place."""
    liger = require("liger_kernel.transformers.monkey_patch", "liger-kernel", "this rival")
    inner = unwrapped(model)
    if not (apply := liger.MODEL_TYPE_TO_APPLY_LIGER_FN.get(inner.config.model_type)):
        raise MeasureError(f"Liger has no kernels for {inner.config.model_type} models")
    return Contender(model, isolate(model, partial(apply, model=inner)))


def decoder_layers(model: nn.Module) -> nn.ModuleList:
    """The list of modules that holds the most weights."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise MeasureError(f"{type(model).__name__} has no list of layers to compile")
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))
