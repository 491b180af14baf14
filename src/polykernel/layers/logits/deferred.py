"""A tensor that stands for the head's output.

It has an ordinary place in the autograd graph. Scales, a cap, casts and reshapes give another such tensor,
and `cross_entropy` of one runs the fused loss on the head's input. Anything else computes the logits first,
so whatever a model or its caller does with them is right.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._compile import _disable_dynamo
from torch.nn import functional
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from ...ops._shards import is_distributed
from .family import Family
from .loss import fused_loss
from .projection import Projection
from .steps import Step, aten, has_plain_history

# These read a tensor's memory without an operator.
_RAW_READS = {
    *("tolist", "numpy", "data_ptr", "untyped_storage", "storage", "_typed_storage", "share_memory_"),
    *("__array__", "__dlpack__", "__cuda_array_interface__", "__repr__", "__format__"),
    *("__reduce_ex__", "__deepcopy__"),
}
_BETWEEN_CALLER_AND_US = ("torch._compile", "torch._dynamo.eval_frame")
# Only torch's builds for CUDA and ROCm have it.
_forbid_reads = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_NO_MEMORY = (
    "these logits were never computed, because kernelize fused the head with the loss, so they have no "
    "memory to share. Use logits.clone() in their place"
)


def defer(projection: Projection, lapses: dict[str, str]) -> Tensor:
    logits: Tensor = _Defer.apply(Family(projection, lapses), *projection.tensors)
    return logits


class DeferredLogits(Tensor):
    """Logits that are computed when they are first read."""

    family: Family
    step: Step
    computed: Tensor

    def __new__(cls, family: Family, step: Step, device: torch.device) -> "DeferredLogits":
        like = step.like
        self: DeferredLogits = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        # Native code that goes round the dispatcher gets an error, not a null address.
        torch._C._set_throw_on_mutable_data_ptr(self)
        if _forbid_reads is not None:
            with DisableTorchFunctionSubclass():
                _forbid_reads(self.untyped_storage()._cdata, _NO_MEMORY)
        self.family, self.step = family, step
        family.members.append(weakref.ref(self))
        return self

    def __init__(self, family: Family, step: Step, device: torch.device) -> None:
        super().__init__()

    def value(self, cause: object) -> Tensor:
        self.family.compute(cause)
        return self.computed

    # Compiled code that is handed these logits breaks its graph at them.
    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            return _function(func, args, kwargs or {})

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, DeferredLogits) and first.family.projection is not None:
            # Without autograd, operators such as `to` and `reshape` arrive whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            # Accelerate widens every output of a model, read or not.
            if not first.family.consumed or func is aten._to_copy.default:
                options = {name: value for name, value in kwargs.items() if value != first.device}
                if step := first.step.then(func, tuple(args[1:]), options):
                    return DeferredLogits(first.family, step, first.device)
        values, options = tree_map_only(DeferredLogits, lambda logits: logits.value(func), (args, kwargs))
        result = func(*values, **options)
        if not (isinstance(first, DeferredLogits) and func._schema.is_mutable and result is values[0]):
            return result
        reshapes = torch.Tag.inplace_view in func.tags
        return return_and_correct_aliasing(func, args, kwargs, first) if reshapes else first


def _function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call of torch's Python interface, for what never becomes an operator."""
    name, first = _name(func), args[0] if args else kwargs.get("input")
    if func in (torch.autograd.grad, torch.autograd.backward):
        for input in tree_leaves(kwargs.get("inputs", args[1:2] if func is torch.autograd.grad else ())):
            if isinstance(input, DeferredLogits):
                input.family.observe_gradient(name)
    if not isinstance(first, DeferredLogits):
        return func(*args, **kwargs)
    if func is functional.cross_entropy and (projection := first.family.projection):
        plain = not first.requires_grad or has_plain_history(first, _Defer._backward_cls)
        if plain and (loss := fused_loss(projection, first.step, *args, **kwargs)) is not None:
            first.family.consumed = True
            return loss
    elif name in ("register_hook", "retain_grad", "grad_fn"):
        # DDP and FSDP look at every output, but only to learn when backward begins.
        hook = next(iter((*args[1:], *kwargs.values())), None)
        owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        first.family.observe_gradient(name, warns=name != "grad_fn" and not owner.startswith("torch."))
    elif name == "clone" and first.family.projection and first.is_contiguous() and _is_called_by_ddp():
        return DeferredLogits(first.family, first.step.cloned(), first.device)
    elif name == "data" and len(args) == 2:
        if (args[1].shape, args[1].dtype, args[1].device) != (first.shape, first.dtype, first.device):
            raise RuntimeError(
                "the data of deferred logits must keep its shape, dtype and device; clone them first"
            )
        first.value("a change of their data").copy_(args[1].detach())
        return None
    elif name in _RAW_READS:
        args = (first.value(name).detach().requires_grad_(first.requires_grad), *args[1:])
    return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    """The head's place in the graph, for whatever is made of the logits other than the fused loss."""

    @staticmethod
    def forward(ctx: Any, family: Family, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        assert family.projection
        ctx.save_for_backward(input, weight)
        ctx.set_materialize_grads(False)
        ctx.dtype = family.projection.dtype
        like = torch.empty((*input.shape[:-1], weight.shape[0]), dtype=ctx.dtype, device="meta")
        return DeferredLogits(family, Step(like), input.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # DDP leads backward through every output, used or not.
            return None, None, None, None
        (input, weight), (_, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        if is_distributed(weight):
            grad = _split_by_class(grad, weight.device_mesh)
        rows = grad.flatten(0, -2)
        return (
            None,
            grad @ weight.to(ctx.dtype) if needs[0] else None,
            rows.T @ input.flatten(0, -2).to(ctx.dtype) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def _split_by_class(grad: Tensor, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    return DTensor.from_local(grad, mesh, [Replicate()]).redistribute(mesh, [Shard(grad.dim() - 1)])


def _is_called_by_ddp() -> bool:
    """To find unused parameters, which Trainer asks for by default, DDP clones every output."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") in (__name__, *_BETWEEN_CALLER_AND_US):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__") == "torch.nn.parallel.distributed")


def _name(func: Callable[..., Any]) -> str:
    """Of a method, or of the property behind a getter or setter."""
    name = getattr(func, "__name__", "")
    return (
        getattr(getattr(func, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else name
    )
