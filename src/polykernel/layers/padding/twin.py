"""A copy of a model that runs its code on the CPU in moments, whatever its size and wherever its weights are.

Every matrix is a view of one short random vector, and a GEMM with such a matrix has a low rank.
"""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._compat.many_modules import modules_in
from ..._compat.modules import (
    ACCELERATE_FORWARD,
    forward_of,
    own_buffers,
    own_parameters,
)
from ...recognize import Experts
from ...recognize.formulas import Refusal
from ...recognize.probe import own_tensors
from ..binding import is_ours
from ..calls import is_ordinary
from ..linear.bitsandbytes import is_4bit
from ..mxfp4 import PackedExperts
from ..record import record_of
from ..rewrite import Fusion, Wrapper, rewritten_forward
from ..rewrite.attention import AttentionCall, MaskFunction
from ..rewrite.recurrence import RecurrenceCall
from .copies import adapter_dropouts, has_users_code, is_library, plain_copies

_RANK = 16
_OFFSETS = 4096  # The places in the vector at which matrices start.
_aten = torch.ops.aten


class Twin:
    """`modules` follow `model.modules()`. Of our changes, they have only those for masks and documents."""

    def __init__(self, model: nn.Module) -> None:
        originals = modules_in(model)
        shapes = (shape for module in originals for shape in _shapes_in(module))
        self._numbers = self.noise([max(map(sum, shapes), default=0) + _OFFSETS], 0)
        self._offset = 0
        self.layers: set[nn.Module] = set()
        """Those that can drop pads."""
        self.mixers: set[nn.Module] = set()
        """Those that call a recurrence of ours."""
        self._twins = plain_copies(originals)
        for module, twin in self._twins.items():
            self._fill(module, twin)
        self.model, self.modules = self._twins[model], [*self._twins.values()]
        dropouts = adapter_dropouts(self.modules)
        self.adapters_draw = any(each.training and each.p for each in dropouts)
        for dropout in dropouts:
            dropout.p = 0.0  # It treats each element alone, and need not draw as on the padded batch.
        self._twins = {}  # A twin has cycles, and must not hold on to the model.

    def gemm(self, operator: Any, args: tuple[Any, ...]) -> Tensor | None:
        """The result of an operator, if it multiplies by one of the matrices."""
        if operator not in (_aten.mm.default, _aten.bmm.default, _aten.addmm.default):
            return None
        *bias, x, weight = args
        if weight.untyped_storage().data_ptr() != self._numbers.data_ptr():
            return None
        rank = min(_RANK, *weight.shape[-2:])
        down, up = weight[..., :rank].contiguous(), weight[..., :rank, :].contiguous()
        result: Tensor = (x @ down / (rank * x.shape[-1]) ** 0.5) @ up
        return result + bias[0] if bias else result

    def _fill(self, module: nn.Module, twin: Any) -> None:
        attributes, record = vars(twin), record_of(module)
        if attributes.get("gradient_checkpointing") is True:
            attributes["gradient_checkpointing"] = False
        for name, value in vars(module).items():
            if name in attributes and attributes[name] is value:
                attributes[name] = self._stand_in(module, name, value)
        if isinstance(module, PackedExperts) or (record is not None and isinstance(record.formula, Experts)):
            twin.forward = _routed_experts
            return
        if is_4bit(
            module
        ):  # Only its weight is quantised. LLM.int8 also looks for outliers among the tokens.
            weight, *bias = map(self._floats, _shapes_in(module))
            own_parameters(twin).update(weight=weight, bias=next(iter(bias), None))  # type: ignore[attr-defined]
            twin.forward = MethodType(nn.Linear.forward, twin)
            return
        for table in (own_parameters, own_buffers):
            made = {
                name: value if value is None else self._like(module, name, value)
                for name, value in table(module).items()
            }
            table(twin).update(made)  # type: ignore[attr-defined]
        if fusions := _fusions_for_masks(module):
            twin.forward = MethodType(_forward(forward_of(type(module)), fusions), twin)
        if any(isinstance(each, RecurrenceCall) for each in fusions):
            self.mixers.add(twin)
        if any(isinstance(each, Wrapper) for each in fusions):
            self.layers.add(twin)

    def _stand_in(self, module: nn.Module, name: str, value: Any) -> Any:
        """Nothing that the twin does may reach an object of the user's."""
        if isinstance(value, (Tensor, nn.Module)):
            return (
                self._like(module, name, value)
                if isinstance(value, Tensor)
                else self._twins.get(value, value)
            )
        if isinstance(value, dict):
            own = copy.copy(value)
            own.update({key: self._stand_in(module, name, each) for key, each in value.items()})
            return own
        if type(value) in (list, tuple, set):
            return type(value)(self._stand_in(module, name, each) for each in value)
        code = value.func if type(value) is partial else value
        owners = (code,) if isinstance(code, (FunctionType, MethodType)) else type(code).__mro__[:-1]
        is_known = any(is_library(getattr(each, "__module__", None) or "") for each in owners)
        return value if is_known else _Unknown(f"{name} is a function or an object from outside the model")

    def _like(self, module: nn.Module, name: str, tensor: Tensor) -> Any:
        is_weight = isinstance(tensor, nn.Parameter) and tensor.dim() > 1
        if not is_ordinary(tensor) or (is_weight and tensor.dtype.itemsize == 1):
            raise Refusal(
                f"the {name} of {type(module).__name__} is quantized, or a tensor of an unknown kind"
            )
        shape = tensor.shape
        if not tensor.is_floating_point() and has_users_code(module) and tensor.numel() == 1:
            return _Unknown(f"{type(module).__name__} may branch on its {name}")
        if not tensor.is_floating_point():
            return torch.full((), tensor.dtype == torch.bool, dtype=tensor.dtype, device="cpu").expand(shape)
        return self._floats(shape)

    def _floats(self, shape: Sequence[int]) -> Tensor:
        self._offset = (self._offset + 37) % _OFFSETS
        if len(shape) < 2:
            return self.noise(shape, self._offset).mul_(0.2).add_(1)
        return self._numbers.as_strided(shape, [1] * len(shape), self._offset)

    @staticmethod
    def noise(shape: Sequence[int], seed: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


class _Unknown:
    """Any use of it ends the proof."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise Refusal(self._reason)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise Refusal("it computes with a value that the proof cannot follow")

    __call__ = __getattr__ = __bool__ = __eq__ = __ne__ = __getitem__ = __iter__ = _refuse


def _shapes_in(module: Any) -> list[Sequence[int]]:
    """Of its tensors, as they are once unpacked."""
    if not is_4bit(module):
        return [each.shape for each in own_tensors(module).values()]
    matrix = module.out_features, module.in_features
    return [matrix] if module.bias is None else [matrix, matrix[:1]]


def _fusions_for_masks(module: nn.Module) -> tuple[Fusion | Wrapper, ...]:
    if (record := record_of(module)) is None or not isinstance(record.recipe, tuple):
        return ()
    is_current = getattr(record.function, "__wrapped__", None) is forward_of(type(module))
    if not (is_current and (is_ours(module, "forward") or is_ours(module, ACCELERATE_FORWARD))):
        return ()
    rules = AttentionCall, MaskFunction, RecurrenceCall
    return tuple(
        each for each in record.recipe if isinstance(each, rules) or getattr(each, "is_inside", False)
    )


_forward: Callable[..., Any] = lru_cache(maxsize=64)(rewritten_forward)


def _routed_experts(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Recognised experts treat each token alone. So does this, and it shows a change in the routing."""
    return hidden_states.roll(1, -1) * (top_k_weights * top_k_index.cos()).sum(-1, keepdim=True)
