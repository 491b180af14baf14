"""The rule that moves the heads' norm and rotation into `decode_attention`."""

from dataclasses import replace

from ....ops.decode_attention import NO_ROTARY, Rotary, decode_attention
from ..program import Node, Operand
from .uses import Uses, is_ours, name_of


def _rotary(node: Node, uses: Uses) -> list[Node] | None:
    if not is_ours(node, "decode_attention"):
        return None
    (q, k, *others), overlaps = node.args[:11], node.args[-1]
    rope, rotary = uses.only_for(q, "rope", "rms_norm_rope"), NO_ROTARY
    if (
        rope
        and rope is uses.only_for(k, name_of(rope))
        and [q.memory, k.memory] == [x and x.memory for x in rope.results]
    ):
        q, k, rotary = _before_rotation(rope, uses, q, k) or (q, k, rotary)
    overlaps = overlaps and all(each.memory.is_fixed for each in rotary[2:4] if each)  # type: ignore[attr-defined]
    return [node._replace(function=decode_attention, args=(q, k, *others, rotary, overlaps))]


def _before_rotation(
    rope: Node, uses: Uses, q: Operand, k: Operand
) -> tuple[Operand, Operand, Rotary] | None:
    if name_of(rope) == "rope":
        (*heads, cos, sin, axis, interleaved), norm = rope.args, NO_ROTARY[2:7]
    else:
        *heads, q_weight, k_weight, cos, sin, eps, offset, casting, axis, interleaved = rope.args
        norm = q_weight, k_weight, eps, offset, casting
    # The tables have an axis of one token, and get one for the heads on either side of it.
    if axis not in (1, 2) or cos.shape != sin.shape or cos.shape[:-1] not in ((1, 1), (q.shape[0], 1)):
        return None
    if not uses.is_steady(cos, sin) or any(
        x.dtype != q.dtype or x.memory in uses.written for x in rope.operands
    ):
        return None
    unrotated = []
    for x, (rows, count, dim) in zip(heads, (q.shape, k.shape), strict=True):
        if x.shape != ((rows, count, 1, dim) if axis == 1 else (rows, 1, count, dim)):
            return None
        unrotated.append(
            replace(x, shape=(rows, count, dim), strides=(x.strides[0], x.strides[axis], x.strides[3]))
        )
    tables = (x.viewed(x.shape[0], x.shape[2]) for x in (cos, sin))
    return unrotated[0], unrotated[1], Rotary._make([*tables, *norm, interleaved])


RULES = (_rotary,)
