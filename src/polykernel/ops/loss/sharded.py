"""The head and its loss when each rank holds the weights of some classes, as under tensor parallelism.

Each rank takes the softmax of its own logits, and the ranks exchange three numbers for each token.
Backward makes those logits again, and takes their gradient under the softmax of all classes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable

from ..._compat.tensors import assert_on_device
from .._context import runs_directly
from .._shards import is_distributed
from .chunks import FALLBACK_SHARE, ROW_ALIGNMENT_BYTES, SAFE_ROUNDINGS, Chunks
from .layout import Formula, Head, HeadNeeds, RowLoss, Tokens
from .linear import lacks_kernels, row_loss
from .loop import ChunkLoop, check_targets, kept_tokens, widened

_IGNORED = -1  # No place in a shard, whatever the caller's ignore_index is.


class _Shard(NamedTuple):
    group: Any
    first_class: int
    workspace_bytes: int
    row_loss: RowLoss


def splits_classes(weight: Any, bias: Any) -> bool:
    """Whether the head's parameters are DTensors, sharded by class over a mesh of one dimension."""
    parameters = [weight] if bias is None else [weight, bias]
    if not all(is_distributed(parameter) for parameter in parameters):
        return False
    from torch.distributed.tensor import Shard

    return all(p.placements == (Shard(0),) and p.device_mesh == weight.device_mesh for p in parameters)


def serves(head: Any, formula: Formula, has_stats: bool) -> bool:
    input, weight, _ = head
    fills_every_rank = _classes_per_rank(weight) * (weight.device_mesh.size() - 1) < len(weight)
    has_options = formula.smoothing or has_stats
    return runs_directly(()) and fills_every_rank and input.numel() > 0 and not has_options


def replicated(result: Any, weight: Any) -> Any:
    """A tensor or a tuple of them, which is the same on every rank, as DTensors on the weight's mesh."""
    from torch.distributed.tensor import DTensor, Replicate

    if isinstance(result, Tensor):
        return DTensor.from_local(result, weight.device_mesh, [Replicate()])
    return getattr(result, "_make", tuple)([replicated(part, weight) for part in result])


def token_losses(
    head: Any, target: Tensor, class_weight: Tensor | None, formula: Formula, workspace_bytes: int
) -> tuple[Tensor, Tensor]:
    """Each token's loss and squared logsumexp, flat and alike on every rank."""
    from torch.distributed.tensor import Partial, Replicate

    input, weight, bias = head
    mesh, target = weight.device_mesh, target.reshape(-1)
    # A rank's kernel cannot tell a target that is out of range from another rank's.
    check_targets(target, len(weight), formula.ignore_index)
    if not target.is_cpu:
        is_valid = (target == target.clamp(0, len(weight) - 1)) | (target == formula.ignore_index)
        assert_on_device(is_valid.all(), "target is out of bounds")
    rows = input.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    rows = rows.reshape(-1, rows.shape[-1])
    kept = kept_tokens(target, formula.ignore_index)
    classes = target.masked_fill(target == formula.ignore_index, _IGNORED)
    first_class, falls_back = mesh.get_local_rank() * _classes_per_rank(weight), lacks_kernels(rows)
    loss = row_loss(None, formula._replace(ignore_index=_IGNORED), workspace_bytes, falls_back)
    losses, squares = _ShardedLosses.apply(
        rows if kept is None else rows.index_select(0, kept),
        weight.to_local(),
        None if bias is None else bias.to_local(),
        classes if kept is None else classes[kept],
        _Shard(mesh.get_group(), first_class, int(workspace_bytes * (1 - FALLBACK_SHARE * falls_back)), loss),
    )
    if kept is not None:
        losses, squares = (t.new_zeros(target.shape).index_copy(0, kept, t) for t in (losses, squares))
    return losses if class_weight is None else losses * class_weight.float()[classes.clamp(min=0)], squares


class _ShardedLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, shard: _Shard
    ) -> tuple[Tensor, Tensor]:
        head, count = Head(input, weight, bias), len(target)
        places, owned = _places(target, shard, len(weight), elsewhere=0)
        losses, statistics = (input.new_empty(shape, dtype=torch.float32) for shape in (count, (count, 3)))
        tokens = Tokens(places, losses=losses, statistics=statistics)
        ChunkLoop(head, tokens, None, HeadNeeds(), _chunks(head, shard, False), shard.row_loss).run()
        peak, total = widened(statistics[:, :2]).unbind(1)
        chosen = (peak + total.log() - losses).where(owned, 0.0)
        peaks, totals, chosens = _from_every_rank(torch.stack([peak, total, chosen]), shard.group).unbind(1)
        peak = peaks.amax(0)
        total = (totals * (peaks - peak).exp()).sum(0)
        statistics[:, 0], statistics[:, 1] = peak, total
        ctx.save_for_backward(*head, target, statistics)
        ctx.shard = shard
        ctx.set_materialize_grads(False)
        log_sum = (peak + total.log()).where(target != _IGNORED, 0.0)
        return (log_sum - chosens.sum(0)).float(), log_sum.square().float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_losses: Tensor | None, d_squares: Tensor | None) -> tuple[Tensor | None, ...]:
        input, weight, bias, target, statistics = ctx.saved_tensors
        head, shard, (*needs, _, _) = Head(input, weight, bias), ctx.shard, ctx.needs_input_grad

        # The kernel subtracts one at each row's target. Another rank's target is given a spare column.
        def with_spare(logits: Tensor, gradient: Tensor | None, padding: int, tokens: Tokens[Tensor]) -> None:
            wider = logits.as_strided((len(logits), len(weight) + 1), logits.stride())
            shard.row_loss(wider, wider, padding - 1, tokens)

        places, _ = _places(target, shard, len(weight), elsewhere=len(weight))
        tokens = Tokens(places, d_losses, d_squares, statistics=statistics)
        chunks = _chunks(head, shard, needs[1])
        gradients = ChunkLoop(head, tokens, None, HeadNeeds(*needs), chunks, with_spare).run()
        return *(grad if need else None for grad, need in zip(gradients, needs, strict=True)), None, None


def _classes_per_rank(weight: Any) -> int:
    return int(-(-len(weight) // weight.device_mesh.size()))


def _places(target: Tensor, shard: _Shard, classes: int, *, elsewhere: int) -> tuple[Tensor, Tensor]:
    """Each target's column among this rank's logits, and whether it is among them."""
    places = target - shard.first_class
    owned = (places >= 0) & (places < classes)
    return places.where(owned, elsewhere).where(target != _IGNORED, _IGNORED), owned


def _chunks(head: Head, shard: _Shard, sums_weight: bool) -> Chunks:
    """Their columns are the classes, at least one spare, and enough more to align each row."""
    itemsize, count = head.input.element_size(), len(head.input)
    row_bytes = (len(head.linear_weight) * itemsize // ROW_ALIGNMENT_BYTES + 1) * ROW_ALIGNMENT_BYTES
    size = max(1, min(count, shard.workspace_bytes // row_bytes))
    rounds_often = sums_weight and itemsize < 4 and count > SAFE_ROUNDINGS * size
    return Chunks(size, row_bytes // itemsize, 1 if rounds_often else None, bounded=not rounds_often)


def _from_every_rank(values: Tensor, group: Any) -> Tensor:
    parts = [torch.empty_like(values) for _ in range(group.size())]
    distributed.all_gather(parts, values, group)
    return torch.stack(parts)
