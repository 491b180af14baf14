"""Repairs to Triton's interpreter."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch


@cache
def repair_interpreter() -> None:
    _round_bfloat16()
    _patch_once_a_launch()
    _skip_unread_overflow_checks()


def _round_bfloat16() -> None:
    """The interpreter truncates when it converts to bf16; make it round as hardware does."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    original = interpreter._convert_float

    def convert(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        values = np.ascontiguousarray(values)
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values.view(np.float32)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.view(np.uint16).astype(np.uint32) << 16
        return original(values, source, target, rounding)

    interpreter._convert_float = convert


def _patch_once_a_launch() -> None:
    """The interpreter patches all of the language for each call of a helper, which is most of its time."""
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def patch_if_new(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh


def _skip_unread_overflow_checks() -> None:
    """The interpreter redoes each integer sum and product in 64 bits, for an assertion that it drops."""
    from triton.runtime.interpreter import interpreter_builder as builder

    if not builder.options.debug:
        builder.options = replace(builder.options, sanitize_overflow=False)
