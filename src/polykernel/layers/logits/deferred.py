"""A tensor that stands for the head's output.

It has an ordinary place in the autograd graph. Scales, a cap, casts and reshapes give another such tensor,
and `cross_entropy` of one runs the fused loss on the head's input. Anything else computes the logits first,
so whatever a model or its caller does with them is right.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..._compat import subclasses
from ..._compat.autograd import fast_apply, saved_tensors_hooks
from ..._compat.parallel import DATA_PARALLEL_MODULES, DDP_MODULE, DEEPSPEED
from ..._compat.subclasses import calling_module, disable_dynamo, isolated
from ..._compat.tensors import assert_on_device
from ..._compat.versions import storage_address
from ...ops.loss.term import Term
from ..calls import count_call, count_fallback, latest_fallbacks
from ..overwritten import saving_in_place
from ..recomputation import PASS
from .loss import fused_loss
from .memory import Valueless, share_memory
from .operands import LOCK, Operands, Watch, can_watch, is_shared, name_of
from .steps import Step, first_other_node

KIND = "loss"
_NO_MEMORY = (
    "kernelize computes logits and attention masks only when they are read, so this tensor has no memory "
    "to share. Use tensor.detach() in its place"
)
_OVERWRITTEN = (
    "kernelize deferred the head's logits to fuse them with the loss, and the head's weight has since been "
    "written past its parameter, as by an alias, TorchScript or the replay of a CUDA graph. "
    "Take logits.detach() before that"
)
# These read a tensor's memory without an operator.
_RAW_READS = {
    *("tolist", "numpy", "data_ptr", "untyped_storage", "storage", "_typed_storage", "share_memory_"),
    *("__array__", "__dlpack__", "__cuda_array_interface__", "__repr__", "__format__"),
    *("__reduce_ex__", "__deepcopy__", "const_data_ptr", "is_shared", "apply_", "map_", "map2_"),
}
_LATEST: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[DeferredCall]]" = weakref.WeakKeyDictionary()


def forbid_access(wrapper: Tensor) -> None:
    """Native code that takes its memory without an operator gets an error, not a null address."""
    subclasses.before_sharing_data(_announce)
    subclasses.forbid_writes(wrapper)
    if subclasses.forbid_reads is not None:
        subclasses.forbid_reads(storage_address(wrapper), _NO_MEMORY)


def _announce(data: Tensor) -> None:
    if isinstance(data, Valueless):
        data.before_sharing()


def defer(operands: Operands, model: nn.Module) -> Tensor:
    is_watched = operands.shares_weight and can_watch(operands.weight)
    is_exposed = operands.shares_weight and (not is_watched or is_shared(operands.weight))
    call = DeferredCall(operands, model, releases_at_loss=is_exposed)
    logits: DeferredLogits = _apply_defer(call, *operands.originals or (), *operands.term or ())
    if is_watched:
        logits.watch = Watch(operands.weight, call.release_weight)
        call.watch = weakref.ref(logits.watch)
        logits.watch.start()
    return logits


def count_own_loss(model: Any, reason: str) -> None:
    """A call with labels that was not fused. The report lists the loss as skipped until the next one."""
    if model is not None:
        count_fallback(model, KIND, reason)
        latest_fallbacks(model)[KIND] = f"in the latest call, {reason}"


class DeferredCall:
    """One call of the head, and the tensors that stem from it. `operands` is None once those have values.

    It `releases_at_loss` a weight that could change unseen once the model's forward is over.
    """

    def __init__(self, operands: Operands, model: nn.Module, *, releases_at_loss: bool) -> None:
        self.operands: Operands | None = operands
        self.tensors: list[weakref.ref[DeferredLogits]] = []
        self.watch: Callable[[], Watch | None] = lambda: None
        """It ends with the last tensor that a program could read."""
        self.observers: list[str] = []
        """What has asked for the logits' gradient. The loss's node keeps this, and no memory."""
        self.has_loss = False
        """Once it has, whoever takes a slice or a copy wants values, and may keep them."""
        self.release_if_alive = partial(_release_if_alive, weakref.ref(self))
        # Or unread logits would keep the head's weight after the model is gone.
        self._model = weakref.ref(model, self.release_if_alive)
        self._releases_at_loss = releases_at_loss
        self._is_intact: bool | Tensor = True
        # Of the outputs that a loop keeps, only the latest may hold a copy that is larger than its logits.
        if (earlier := _LATEST.get(model, lambda: None)()) is not None and earlier.has_loss:
            earlier.release_weight()
        _LATEST[model] = weakref.ref(self)

    def living(self) -> "list[DeferredLogits]":
        return [tensor for reference in self.tensors if (tensor := reference()) is not None]

    def require_values(self, cause: object) -> None:
        self.compute(cause)
        if self._is_intact is not True:
            with isolated():
                self._is_intact = bool(self._is_intact)
            if not self._is_intact:
                raise RuntimeError(_OVERWRITTEN)

    def compute(self, cause: object) -> None:
        """Fill in all tensors at once, since any of them may now be changed in place."""
        with LOCK:
            if self.operands is None or not (living := self.living()):
                return
            self.stop_watch()
            with isolated(), torch.no_grad():
                known = {living[0].step.first(): self.operands.compute()}
                for tensor in living:
                    tensor.fill(tensor.step.evaluate(known))
            self._is_intact, self.operands = self.operands.is_intact, None
        if not self.has_loss:
            count_own_loss(self._model(), f"the logits were computed before the loss, for {cause}")

    def release_weight(self) -> None:
        """Stop depending on the head's weight: keep the smaller of the logits and the operands."""
        with LOCK:
            if (operands := self.operands) is None or all(tensor.is_saved for tensor in self.living()):
                return
            self.stop_watch()
            if operands.is_capturing():  # The work would be recorded, not done. That leaves the checksums.
                return
            # Gathering sharded logits takes every rank, and the others may have dropped theirs.
            if operands.are_larger_than_logits() and operands.mesh is None:
                self.compute("a use of the head's weight")
            else:
                operands.copy_weight()

    def note_loss(self) -> None:
        if (model := self._model()) is not None:
            count_call(model, KIND)
        operands, self.has_loss = self.operands, True
        if self._releases_at_loss and operands is not None:
            self.release_weight()
            assert_on_device(torch.as_tensor(operands.is_intact), _OVERWRITTEN)

    def observe_gradient(self, cause: str) -> None:
        """Somebody asks for the logits' gradient, which backward must then make."""
        self.observers.append(cause)
        if not self.has_loss:
            self.compute(cause)

    def stop_watch(self) -> Watch | None:
        """The watch, if it was active."""
        return watch if (watch := self.watch()) is not None and watch.stop() else None


class DeferredLogits(Valueless):
    """Logits that are computed when they are first read."""

    call: DeferredCall
    step: Step
    watch: Watch | None = None
    is_saved = False
    """Whether only the autograd graph has it."""
    _computed: Tensor

    @classmethod
    def of(cls, call: DeferredCall, step: Step, device: torch.device) -> "DeferredLogits":
        like = step.like
        logits: DeferredLogits = subclasses.make_wrapper(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        forbid_access(logits)
        logits.call, logits.step = call, step
        call.tensors.append(weakref.ref(logits))
        return logits

    def derived(self, step: Step) -> "DeferredLogits":
        logits = self.of(self.call, step, self.device)
        logits.watch, logits.is_saved = self.watch, self.is_saved
        return logits

    def fill(self, values: Tensor) -> None:
        self._computed, self.watch = values, None
        share_memory(self, values)

    def value(self, cause: object) -> Tensor:
        self.call.require_values(cause)
        return self._computed

    def before_sharing(self) -> None:
        self.value("another tensor's data")

    def as_subclass(self, cls: Any) -> Any:
        """torch 2.9's own cannot take an alias that Python has made."""
        self.value("as_subclass")
        return self.view_as(self).as_subclass(cls)

    @property
    def computed(self) -> Tensor:
        return self.value("torch.compile")

    @classmethod
    @subclasses.inline_only
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with subclasses.without_subclass_hooks():
            return (
                func(*args, **kwargs or {}) if is_dynamo_compiling() else _function(func, args, kwargs or {})
            )

    @classmethod
    @disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        with LOCK:  # Another thread may be filling in the call's tensors, and would miss a new one.
            if isinstance(first, DeferredLogits) and first.call.operands is not None:
                # Without autograd, operators such as `to` and `reshape` arrive whole.
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
                # Accelerate widens every output of a model, read or not. Autograd detaches what it has saved.
                if not first.call.has_loss or func is subclasses.TO_COPY or first.is_saved:
                    options = {name: value for name, value in kwargs.items() if value != first.device}
                    if step := first.step.then(func, tuple(args[1:]), options):
                        return first.derived(step)
        values, options = subclasses.tree_map_only(cls, lambda logits: logits.value(func), (args, kwargs))
        result = func(*values, **options)
        if not (isinstance(first, DeferredLogits) and subclasses.is_mutable(func) and result is values[0]):
            return result
        if torch.Tag.inplace_view in func.tags:
            first.fill(result)
        return first


@disable_dynamo
def _function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call of torch's Python interface, for what never becomes an operator."""
    name, first = name_of(func), args[0] if args else kwargs.get("input")
    if func in (torch.autograd.grad, torch.autograd.backward):
        inputs = kwargs.get("inputs", args[1:2] if func is torch.autograd.grad else ())
        for input in subclasses.tree_leaves(inputs):
            if isinstance(input, DeferredLogits):
                input.call.observe_gradient(name)
    if not isinstance(first, DeferredLogits):
        return func(*args, **kwargs)
    call = first.call
    if func is functional.cross_entropy and call.operands:
        only_steps = not first.requires_grad or hasattr(first_other_node(first), "is_deferred_head")
        if only_steps and (loss := fused_loss(*args, **kwargs)) is not None:
            call.note_loss()
            return loss
    elif name in ("register_hook", "retain_grad", "grad_fn"):
        if not calling_module().startswith(DATA_PARALLEL_MODULES):
            call.observe_gradient(name)
    elif name == "tanh":
        # The graph saves an alias of the result. No program can read that, so it must not keep the watch.
        known, hooks = len(call.tensors), saved_tensors_hooks(False)
        # A hook that offloads it would read it. A checkpoint's does not.
        with saving_in_place() if hooks and call.operands and not hasattr(hooks[0], PASS) else nullcontext():
            result = func(*args, **kwargs)
        for reference in call.tensors[known:]:
            if (alias := reference()) is not None and alias is not result:
                alias.watch, alias.is_saved = None, True
        return result
    elif name == "clone" and call.operands and first.is_contiguous() and calling_module() == DDP_MODULE:
        # To find unused parameters, which Trainer asks for by default, DDP clones every output.
        return first.derived(first.step.cloned())
    elif name == "detach" and call.operands and calling_module().startswith(DEEPSPEED):
        return first.derived(first.step)  # ZeRO-3 passes every output through an autograd function.
    elif name == "detach" and calling_module() == nn.parameter.__name__:
        # `nn.Parameter(logits)` demands that it keep the type.
        values, parameter = first.value(name), first.derived(first.step)
        parameter.fill(values.detach())
        return parameter
    elif name == "data" and len(args) == 2:
        first.value("a change of their data")
        values = args[1].value(name) if isinstance(args[1], DeferredLogits) else args[1]
        func(first, values)
        first.fill(values.detach())
        return None
    elif name in _RAW_READS:
        with isolated():
            args = (first.value(name).detach().requires_grad_(first.requires_grad), *args[1:])
    return func(*args, **kwargs)


def _release_if_alive(
    reference: "weakref.ref[DeferredCall]", *_: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    if not is_finalizing() and (call := reference()) is not None:
        call.release_weight()


class _Defer(torch.autograd.Function):
    """The head's place in the graph, for whatever is made of the logits other than the fused loss."""

    @staticmethod
    def forward(
        ctx: Any, call: DeferredCall, input: Tensor, weight: Tensor, bias: Tensor | None, *term: Tensor
    ) -> Tensor:
        _, needs_input, needs_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(input if needs_weight else None, weight if needs_input else None, *term)
        ctx.set_materialize_grads(False)
        ctx.is_deferred_head, ctx.mesh = True, call.operands and call.operands.mesh
        like = torch.empty((*input.shape[:-1], weight.shape[0]), dtype=input.dtype, device="meta")
        return DeferredLogits.of(call, Step(like), input.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # The fused loss has gone round them.
            return (None,) * len(ctx.needs_input_grad)
        (input, weight, *adapter), (_, *needs), grad = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
            grad.to_dense(),
        )
        d_term: tuple[Tensor | None, ...] = ()
        if adapter:
            d_term = (term := Term(*adapter)).gradients(grad, *needs[3:])
            grad = grad.index_fill(-1, term.columns, 0) if term.replaces else grad
        if (mesh := ctx.mesh) is not None:
            from torch.distributed.tensor import DTensor, Replicate, Shard

            grad = DTensor.from_local(grad, mesh, [Replicate()]).redistribute(mesh, [Shard(grad.dim() - 1)])
        rows = grad.flatten(0, -2)
        return (
            None,
            grad @ weight if needs[0] else None,
            rows.T @ input.flatten(0, -2) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
            *d_term,
        )


_apply_defer = fast_apply(_Defer)
