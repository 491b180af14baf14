"""What watches or transforms torch's operators now. Where that cannot be asked, it is assumed."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from . import FOUND, private, probe

Function = TypeVar("Function", bound=Callable[..., Any])


class _WithoutSetupContext(torch.autograd.Function):
    """torch.func refuses to run such a function."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _refuses_plain_functions() -> bool:
    try:
        _WithoutSetupContext.apply()
    except RuntimeError:
        return True
    return False


def _refuses_a_dual_level() -> bool:
    try:
        with forward_ad.dual_level():  # Levels do not nest.
            return False
    except RuntimeError:
        return True


def _has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def _has_exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


# How many are active. Dynamo cannot trace the first, so ask `is_compiling()` before it.
dispatch_modes: Callable[[], int] = private("torch._C:_len_torch_dispatch_stack", lambda: 1)
function_modes: Callable[[], int] = private("torch._C:_len_torch_function_stack", lambda: 1)
TorchDispatchMode: Any = private("torch.utils._python_dispatch:TorchDispatchMode", object)
_mode_at: Any = private("torch._C:_get_function_stack_at", None)
_DeviceContext = private("torch.utils._device:DeviceContext", None)

in_func_transform: Callable[[], bool] = private(
    "torch._C:_are_functorch_transforms_active",
    lambda: not torch.compiler.is_compiling() and _refuses_plain_functions(),
)
in_forward_ad: Callable[[], bool] = (
    _has_dual_level
    if probe("torch.autograd.forward_ad:_current_level", _has_dual_level)
    else lambda: not torch.compiler.is_compiling() and _refuses_a_dual_level()
)
in_jit_trace: Callable[[], bool] = private("torch._C:_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
may_autocast: Callable[[], bool] = private("torch._C:_is_any_autocast_enabled", lambda: True)

# Some versions of Dynamo take the public function for true under torch.compile too.
is_exporting: Callable[[], bool] = (
    _has_exporting_flag
    if probe("torch.compiler:_is_exporting_flag", _has_exporting_flag)
    else torch.compiler.is_exporting
)

if FOUND["torch.autograd.forward_ad:_current_level"]:

    def intercepted() -> bool:
        """Whether something watches or transforms torch's operators, and would miss a bare launch."""
        return bool(
            dispatch_modes() or in_func_transform() or forward_ad._current_level >= 0 or in_jit_trace()
        )

else:

    def intercepted() -> bool:
        return bool(dispatch_modes() or in_func_transform() or in_forward_ad() or in_jit_trace())


def has_function_modes() -> bool:
    """Other than that of a default device."""
    modes = function_modes()
    return modes > 0 and (modes > 1 or _mode_at is None or type(_mode_at(0)) is not _DeviceContext)


def in_default_stream(x: torch.Tensor) -> bool:
    """Whether work on `x` goes to the CPU, or to the default stream of the current CUDA device."""
    if not x.is_cuda or (index := x.get_device()) != torch.cuda.current_device():
        return x.is_cpu
    if (raw := getattr(torch._C, "_cuda_getCurrentRawStream", None)) is not None:
        return not raw(index)
    return torch.cuda.current_stream(index) == torch.cuda.default_stream(index)


_MARKS = probe("torch._dynamo:_dynamo_marked_constant", lambda: None)  # Only a test can tell.


def assume_constant_result(function: Function) -> Function:
    """torch.compiler's, without the seconds that importing the compiler takes."""
    if not _MARKS:
        return torch.compiler.assume_constant_result(function)  # type: ignore[no-any-return]
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """In a dispatch mode, the tensors that the operator's schema says it writes to."""
    found: list[Any] = []
    for index, each in enumerate(operator._schema.arguments):
        if each.alias_info is not None and each.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(each.name)
            found += value if isinstance(value, (list, tuple)) else [value]
    return [each for each in found if each is not None]


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """As a dispatch mode gets them, with the defaults filled in."""
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def in_compiled_autograd() -> bool:
    """Whether compiled autograd runs this backward pass. It cannot add a missing gradient to another."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)
