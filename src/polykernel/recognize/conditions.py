"""The circumstances under which code is examined, none of which outlast the examination."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .formulas import Refusal

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Equal dtypes first, since calls look these up in order.
DTYPE_PAIRS = tuple(sorted(product(DTYPES, DTYPES), key=lambda pair: pair[0] != pair[1]))


class SampleError(Refusal):
    """The examined code does not accept a sample."""

    @classmethod
    def of(cls, error: Exception) -> "SampleError":
        message = str(error).partition("\n")[0]
        return cls(f"on a sample input it raises {type(error).__name__}: {message}")


@contextmanager
def errors_as_refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SampleError.of(error) from error


@contextmanager
def isolated() -> Iterator[None]:
    """Undo whatever of the caller's context would distort an examination."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch._C._len_torch_function_stack():  # It may hold a default device. Ours would slow every call.
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(errors_as_refusals())
        yield
