"""`torch_compile=True`. A graph must return real logits, so only what lies below the head is compiled."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import nn

from ..._compat.many_modules import COMPILED_CALL, EAGER_CALL
from ..stack.planning import layers_of
from .models import language_model_in
from .stand_ins import StandIns


def compile_below_the_head(trainer: Any, model: Any, stand_ins: StandIns) -> None:
    accelerator, decoder = trainer.accelerator, model.base_model
    plugin, undo = accelerator.state.dynamo_plugin, stand_ins.undo
    none = type(plugin.backend).NO
    if (
        plugin.backend == none
        or decoder is model
        or trainer.is_deepspeed_enabled
        or not (COMPILED_CALL and EAGER_CALL)
    ):
        return
    is_regional = getattr(plugin, "use_regional_compilation", False)
    for part in (is_regional and layers_of(decoder)) or [decoder]:
        _compile(part, plugin.to_kwargs(), undo)
    for name in ("ref_model", "teacher_model"):  # These were compiled whole while the trainer was built.
        if sys.modules["accelerate.utils"].is_compiled_module(other := vars(trainer).get(name)):
            stand_ins.set(trainer, name, inner := next(other.children()))  # type: ignore[union-attr]
            _compile(getattr(language_model_in(inner), "base_model", inner), plugin.to_kwargs(), undo)

    def uncompiled(name: str, own: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = own or partial(getattr(type(accelerator), name), accelerator)
        backend, plugin.backend = plugin.backend, none  # All of a process's accelerators share it.
        try:
            return method(*args, **kwargs)
        finally:
            plugin.backend = backend

    for name in ("prepare", "prepare_model"):
        stand_ins.set_method(accelerator, name, partial(uncompiled, name, vars(accelerator).get(name)))


def _compile(module: nn.Module, options: dict[str, Any], undo: ExitStack) -> None:
    if (attributes := vars(module)).get(COMPILED_CALL) is not None:
        return
    # As `module.compile`, whose bound method would keep the weights until the next GC.
    compiled, reference = torch.compile(EAGER_CALL, **options), ref(module)
    cache = sys.modules["transformers.cache_utils"].Cache

    def call(*args: Any, **kwargs: Any) -> Any:
        """As under the trainer alone, generation is eager: its steps would use up the recompilations."""
        if torch.is_grad_enabled() or not any(isinstance(each, cache) for each in kwargs.values()):
            return compiled(reference(), *args, **kwargs)
        return EAGER_CALL(reference(), *args, **kwargs)

    attributes[COMPILED_CALL] = call
    undo.callback(attributes.pop, COMPILED_CALL, None)
