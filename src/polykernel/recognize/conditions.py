"""The circumstances under which code is examined, none of which outlast the examination."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .formulas import Refusal, Unrecognized

Result = TypeVar("Result")

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FP32 = (torch.float32, torch.float32)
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


def attempt(match: Callable[[], Result]) -> Result | Unrecognized:
    """The result of an examination, or the reason why it refused."""

    def run() -> Result | Unrecognized:
        try:
            with errors_as_refusals():
                return match()
        except Refusal as refusal:
            return Unrecognized(str(refusal))

    return in_new_thread(run)


def in_new_thread(function: Callable[[], Result]) -> Result:
    """A new thread has none of the caller's modes, autocast, hooks or compiler, and no Ctrl-C reaches it.

    So nothing has to be switched off for `function`, and nothing can stay so.
    """
    results: list[Result] = []
    errors: list[BaseException] = []
    running = threading.Lock()

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    running.acquire()
    thread = threading.Thread(target=run, name="polykernel")
    thread.start()
    running.acquire()  # After an interrupted `join`, Python would exit without waiting for the thread.
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


class QuietNorms(TorchFunctionMode):
    """torch's rms_norm warns of mixed dtypes, and the filters of warnings are the whole process's."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return call_quietly(func, args, kwargs or {})


def call_quietly(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if func.__name__ != "rms_norm" or not args:
        return func(*args, **kwargs)
    weight = args[2] if len(args) > 2 else kwargs.get("weight")
    if weight is None or weight.dtype == args[0].dtype:
        return func(*args, **kwargs)

    def widen(value: Any) -> Any:  # As it does itself.
        return value.float() if isinstance(value, Tensor) else value

    return func(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()}).to(args[0].dtype)
