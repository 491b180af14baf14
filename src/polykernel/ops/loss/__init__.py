"""Cross entropy, alone and fused with the linear layer before it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import functional
from torch.utils.weak import TensorWeakRef

from ..._compat.modes import intercepted, is_exporting, may_autocast
from ...runtime import backends
from ...runtime.program import signature
from .._checks import as_python, check_tensor
from .._context import (
    autocast_dtype,
    may_wait,
    needs_pytorch_operators,
    needs_reference,
    own_operator,
    runs_directly,
)
from .._plans import new_cache, remember
from .._shards import whole
from . import checks, linear, reference, sharded, unchunked, unfused
from .chunks import default_workspace
from .layout import Formula, Head, HeadNeeds
from .linear import Factors, Labels, Results, Settings, lacks_kernels, total_weight
from .loop import kept_tokens, widened
from .reduction import LossStats, reduce_kept, with_stats

MOST_CASTS = 64
_CASTS: dict[int, TensorWeakRef] = {}  # By the weight's id.
_CALLS = new_cache()


class _Options(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    return_stats: bool
    workspace_bytes: Any


class _Call(NamedTuple):
    """What the checks find for one layout of a linear function's arguments."""

    options: _Options
    formula: Formula
    own: Callable[..., Any] | None
    """The vendor's implementation."""
    is_sharded: bool
    in_chunks: bool


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_stats: bool = False,
    overwrite_input: bool = False,
    dim: int | None = None,
) -> Any:
    """PyTorch's cross entropy of logits `[..., classes]` and class indices `[...]`, in fp32.

    Logits `[batch, classes, ...]`, as PyTorch has them, are told by the shapes. If those allow both readings,
    `dim` must name the classes' dimension.

    `softcap` first turns each logit into `softcap * tanh(logit / softcap)`. `z_loss` adds that much of each
    token's `logsumexp(logits) ** 2`. With `return_stats` the result is a `LossStats`. `overwrite_input` lets
    backward put the gradient in the logits' memory, and it can then run only once.

    >>> cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
    tensor(0.6931)
    """
    check_tensor("input", input, min_dims=1)
    ignore_index, label_smoothing, softcap, z_loss, dim = map(
        as_python, (ignore_index, label_smoothing, softcap, z_loss, dim)
    )
    if (dim := checks.class_dim(input, target, dim)) != -1:
        input = input.movedim(dim, -1)
    classes = input.shape[-1]
    checks.check_target(target, input, classes, ignore_index)
    checks.check_class_weight(weight, input, classes)
    checks.check_loss_options(reduction, label_smoothing, z_loss)
    checks.check_positive(softcap=softcap, optional=True)
    if own := own_operator("cross_entropy", (input, target, weight)):
        options = ignore_index, reduction, label_smoothing, softcap, z_loss, return_stats, overwrite_input
        return own(input, target, weight, *options)
    target, formula = target.long(), Formula(ignore_index, float(label_smoothing), 1.0, float(softcap or 0))
    if needs_reference(input, target, weight):
        return reference.loss_of(input, target, weight, formula, reduction, z_loss, return_stats)
    weight = None if weight is None else weight.detach().float()
    logits = input if input.dim() == 2 else input.reshape(-1, classes)
    settings = unfused.Settings(z_loss != 0, bool(return_stats), bool(overwrite_input))
    losses, squares, predictions, _ = unfused.cross_entropy(
        logits, target.reshape(-1), weight, formula, settings
    )
    how = _Options(reduction, ignore_index, label_smoothing, 1.0, softcap, z_loss, return_stats, None)
    return _reduce(losses, squares, predictions, target, weight, how)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_stats: bool = False,
    workspace_bytes: int | None = None,
    options: Any = None,
) -> Any:
    """`cross_entropy(logit_scale * linear(input, linear_weight, linear_bias), target)`, in bounded memory.

    Only `workspace_bytes` of logits exist at a time, and none for ignored tokens. `options` may be torch's
    `LinearCrossEntropyOptions`, of which `batch_chunk_size` stands in for `workspace_bytes`.

    >>> linear_cross_entropy(torch.ones(3, 8), torch.zeros(2, 8), torch.tensor([0, 1, -100]))
    tensor(0.6931)
    """
    if options is not None and not hasattr(options, "batch_chunk_size"):
        raise TypeError(f"options must be torch's LinearCrossEntropyOptions; got {type(options).__name__}")
    head, size = autocast_head(input, linear_weight, linear_bias), options and options.batch_chunk_size
    if workspace_bytes is None and size:
        checks.check_head(*head)
        workspace_bytes = size * linear_weight.shape[0] * head.input.element_size()
    ignored = -100 if ignore_index is None else ignore_index
    rest = label_smoothing, logit_scale, softcap, z_loss, return_stats, workspace_bytes
    call = _checked("linear_cross_entropy", head, target, weight, _Options(reduction, ignored, *rest), 1.0)
    if call.own:
        return call.own(head.input, head.linear_weight, target, head.bias, weight, *call.options)
    return (_sharded_loss if call.is_sharded else _linear_loss)(call, head, target.long(), weight)


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    return_entropy: bool = False,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    workspace_bytes: int | None = None,
) -> Any:
    """Each target's log-probability under `softmax(logits / temperature)`, in fp32 and in bounded memory.

    The logits are those of `linear_cross_entropy`, after their cap. With `return_entropy` the result is
    `(log_probs, entropy)`. Both have `target`'s shape, are differentiable, and are zero for ignored tokens.

    >>> linear_log_probs(torch.ones(2, 8), torch.zeros(2, 8), torch.tensor([1, -100]), return_entropy=True)
    (tensor([-0.6931,  0.0000]), tensor([0.6931, 0.0000]))
    """
    head, temperature = autocast_head(input, linear_weight, linear_bias), as_python(temperature)
    given = _Options("none", ignore_index, 0.0, logit_scale, softcap, 0.0, False, workspace_bytes)
    call = _checked("linear_log_probs", head, target, None, given, temperature)
    _, ignore_index, _, logit_scale, softcap, _, _, workspace = call.options
    if call.own:
        rest = temperature, return_entropy, head.bias, ignore_index, logit_scale, softcap, workspace
        return call.own(head.input, head.linear_weight, target, *rest)
    if not return_entropy:
        return 0.0 - (_sharded_loss if call.is_sharded else _linear_loss)(call, head, target.long(), None)
    if call.is_sharded:
        head, target = Head(*map(whole, head)), whole(target)
    if runs_in_chunks(*head, target):
        settings = Settings(False, True, False, workspace, False)
        losses, _, entropies, _ = _token_losses(head, target.long(), None, call.formula, settings)
        results: Any = 0.0 - losses.reshape(target.shape), entropies.reshape(target.shape)
    else:
        results = reference.log_probs_of(functional.linear(*head), target.long(), call.formula, True)
    return sharded.replicated(results, linear_weight) if call.is_sharded else results


def runs_in_chunks(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the linear losses loop over these tensors, with kernels or without.

    If not, the reference runs, with all logits in memory. The first one's dtype decides.
    """
    tensors = [first, *(tensor for tensor in others if tensor is not None)]
    if needs_pytorch_operators(tensors) or any(tensor.numel() == 0 for tensor in tensors):
        return False
    if not lacks_kernels(first):
        return True
    # What only builds a graph is better served by PyTorch's operators.
    builds_graph = first.device.type in ("meta", "xla", "lazy") or is_exporting()
    return first.dtype in backends.KERNEL_DTYPES and not builds_graph


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`. As in autocast's cache, losses that await backward together share one copy."""
    copy: Any = weight.to(dtype)
    if copy is weight or not copy.requires_grad or not may_wait(copy):
        return copy  # type: ignore[no-any-return]
    earlier: Any = _CASTS.get(id(weight), lambda: None)()
    is_alike = earlier is not None and earlier.dtype == dtype
    is_alike = is_alike and earlier.grad_fn.next_functions == copy.grad_fn.next_functions
    # A version would miss a write through `.data`.
    if is_alike and torch.equal(earlier, copy):
        copy = earlier
    if len(_CASTS) >= MOST_CASTS:
        _CASTS.clear()
    _CASTS[id(weight)] = TensorWeakRef(copy)
    return copy  # type: ignore[no-any-return]


def autocast_head(
    input: Tensor, weight: Tensor, bias: Tensor | None, names: Sequence[str] = checks.HEAD_NAMES
) -> Head:
    """The arguments of `linear`, cast as autocast would cast them."""
    if may_autocast() and isinstance(input, Tensor) and (dtype := autocast_dtype(input)):
        checks.check_head(input, weight, bias, names)
        input = input if input.dtype == torch.float64 else input.to(dtype)
        weight = weight if weight.dtype == torch.float64 else cast_weight(weight, dtype)
        bias = bias if bias is None or bias.dtype == torch.float64 else bias.to(dtype)
    return Head(input, weight, bias)


def _checked(
    name: str, head: Head, target: Tensor, weight: Any, given: _Options, temperature: float
) -> _Call:
    """In eager calls, the checks and the choice of a backend run once for each layout."""
    tensors, key = (*head, target, weight), None
    if not (is_compiling() or intercepted()):
        try:
            key = signature((*tensors, *given, name, temperature), backends.forced, is_grad_enabled())
            if (known := _CALLS.get(key)) is not None:
                return known  # type: ignore[no-any-return]
        except (TypeError, RuntimeError, BufferError):  # Unhashable, or a tensor without strided memory.
            key = None
    is_reusable = key is not None and runs_directly(tensors) and all(as_python(x) is x for x in given)
    reduction, ignore_index, smoothing, scale, softcap, z_loss, stats, workspace = map(as_python, given)
    checks.check_linear(head, target, ignore_index)
    checks.check_class_weight(weight, head.input, head.linear_weight.shape[0])
    checks.check_loss_options(reduction, smoothing, z_loss)
    checks.check_positive(logit_scale=scale, temperature=temperature)
    checks.check_positive(softcap=softcap, workspace_bytes=workspace, optional=True)
    workspace = int(workspace or default_workspace(head, lacks_kernels(head.input)))
    call = _Call(
        _Options(reduction, ignore_index, smoothing, scale, softcap, z_loss, stats, workspace),
        Formula(ignore_index, float(smoothing), scale / temperature, (softcap or 0) / temperature),
        own_operator(name, tensors),
        sharded.splits_classes(head.linear_weight, head.bias),
        runs_in_chunks(*tensors),
    )
    return remember(_CALLS, key, call) if is_reusable else call


def _linear_loss(call: _Call, head: Head, target: Tensor, weight: Tensor | None) -> Any:
    (reduction, ignore_index, *_, z_loss, return_stats, workspace), formula = call.options, call.formula
    if not call.in_chunks:
        logits = functional.linear(*head)
        return reference.loss_of(logits, target, weight, formula, reduction, z_loss, return_stats)
    weight, predicts = None if weight is None else weight.detach().float(), bool(return_stats)
    needs = HeadNeeds(*[t is not None and t.requires_grad and is_grad_enabled() for t in head])
    # fp16 gradients must wait for the loss scale, or the small ones would be flushed to zero before it.
    if reduction == "none" or not any(needs) or head.input.dtype == torch.float16:
        settings = Settings(z_loss != 0, False, predicts, workspace, False)
        losses, squares, _, predictions = _token_losses(head, target, weight, formula, settings)
        return _reduce(losses, squares, predictions, target, weight, call.options)
    kept = target != ignore_index
    if reduction == "mean":
        loss_factor = total_weight(target, kept, weight).reciprocal().float()
        factors = Factors(loss_factor, z_loss / kept.sum().float() if z_loss else None)
    else:
        loss_factor = target.new_ones((), dtype=torch.float32)
        factors = Factors(loss_factor, z_loss * loss_factor if z_loss else None)
    head, flat = _flat(head), target.reshape(-1)
    if is_compiling() and unchunked.serves(head, needs, workspace):
        results: Any = unchunked.loss(head, flat, weight, formula, predicts, workspace, factors)
    else:
        # An export may never be differentiated, and a mode that counts FLOPs expects gradients in backward.
        needs = HeadNeeds() if (is_exporting() if is_compiling() else intercepted()) else needs
        settings = Settings(z_loss != 0, False, predicts, workspace, may_wait(target))
        labels = Labels(flat, weight, None)
        results = linear.linear_cross_entropy(head, labels, formula, settings, factors, needs)
    loss, squares, predictions, *_ = results
    if not return_stats:
        return loss
    z_term = None if factors.square_factor is None else squares.sum() * factors.square_factor
    return with_stats(loss, z_term, predictions, target, kept, reduction)


def _sharded_loss(call: _Call, head: Any, target: Tensor, weight: Tensor | None) -> Any:
    """Every rank must go the same way."""
    target, weight, (_, formula, *_) = whole(target), whole(weight), call
    is_served = sharded.serves(head, formula, call.options.return_stats)
    if is_served and runs_in_chunks(head.linear_weight.to_local()):
        losses, squares = sharded.token_losses(head, target, weight, formula, call.options.workspace_bytes)
        result = _reduce(losses, squares, target, target, weight, call.options)
    else:
        gathered = Head(*map(whole, head))
        call = _Call(call.options, formula, None, False, runs_in_chunks(*gathered, target, weight))
        result = _linear_loss(call, gathered, target, weight)
    return sharded.replicated(result, head.linear_weight)


def _flat(head: Head) -> Head:
    return Head(head.input.reshape(-1, head.input.shape[-1]), head.linear_weight, head.bias)


def _token_losses(head: Head, target: Tensor, weight: Any, formula: Formula, settings: Settings) -> Results:
    """Backward runs the loop again, so the kept tokens are found here, once for both."""
    target = target.reshape(-1)
    labels = Labels(target, weight, kept_tokens(target, formula.ignore_index))
    return linear.linear_token_losses(_flat(head), labels, formula, settings)


def _reduce(
    losses: Tensor, squares: Tensor, predictions: Tensor, target: Tensor, weight: Any, how: _Options
) -> Any:
    reduction, ignore_index, *_, z_loss, return_stats, _ = how
    if reduction == "none" and not (z_loss or return_stats):
        return losses.reshape(target.shape)
    kept = target != ignore_index
    divisor = total_weight(target, kept, weight) if reduction == "mean" else None
    loss = losses.reshape(kept.shape) if reduction == "none" else widened(losses).sum()
    loss = loss if divisor is None else loss / divisor
    z_term = z_loss * reduce_kept(widened(squares), kept, reduction) if z_loss else None
    loss = (loss if z_term is None else loss + z_term).float()
    return with_stats(loss, z_term, predictions, target, kept, reduction) if return_stats else loss
