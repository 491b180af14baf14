"""Rules that make a `matvec` of each linear layer: dense or 4-bit, with its casts and its adapter."""

from dataclasses import replace
from typing import Any

import torch

from ....ops.matvec import BLOCKS, MOST_RANK, MOST_ROWS, Arguments, matvec
from ....runtime import KERNEL_DTYPES
from ...linear.bitsandbytes import table_for
from ..program import Memory, Node, Operand, leaves
from .uses import Uses, name_of

# The arguments of bitsandbytes' `gemm_4bit`.
_GEMM_4BIT = {"A", "B", "shapeB", "blocksize", "quant_type", "bias"}
_NESTED = "absmax_8bit", "absmax_code", "absmax", "absmax_offset"


def node_of(call: Arguments, *results: Any) -> Node:
    early = leaves(call._replace(x=None, residual=None))
    overlaps = all(each.memory.is_fixed for each in early if type(each) is Operand)
    rows = call.x.shape[0]
    shaped = [each.viewed(rows, each.numel // rows) for each in results]
    return Node(matvec, call._replace(overlaps=overlaps, result_dtype=shaped[0].dtype), {}, shaped)


def is_bare(node: Node) -> bool:
    call: Any = node.args
    return node.function is matvec and not (call.gate or call.residual or call.norm.weight)


def product_of(x: Any, uses: Uses) -> Arguments | None:
    """The one linear layer that makes `x` for this reader alone."""
    node = uses.only_for(x, "matvec")
    return node.args if node and is_bare(node) and len(node.results) == 1 else None  # type: ignore[return-value]


def _dense(node: Node, uses: Uses) -> list[Node] | None:
    name = name_of(node)
    if name not in ("mm", "addmm") or node.kwargs or len(node.args) != 2 + (name == "addmm"):
        return None
    *biases, x, transposed = node.args
    weight = replace(transposed, shape=transposed.shape[::-1], strides=transposed.strides[::-1])
    # Autocast's copies of the parameters are made in the kernel.
    weight, *biases = (uses.before_cast(each) or each for each in (weight, *biases))
    if weight.memory.weight is None or weight.dtype not in KERNEL_DTYPES:
        return None
    return _linear(node, uses, Arguments(x, [weight], x.dtype, x.dtype, biases))


def _packed(node: Node, uses: Uses) -> list[Node] | None:
    if name_of(node) != "gemm_4bit" or (given := node.named_arguments()).keys() - _NESTED != _GEMM_4BIT:
        return None
    x, codes, (height, width), block = given["A"], given["B"], given["shapeB"], given["blocksize"]
    scales = [given[name] for name in _NESTED] if given["absmax_8bit"] else [given["absmax"]]
    if block not in BLOCKS or width % block or x.shape[-1] != width or not uses.is_steady(x, codes, *scales):
        return None
    is_usual = (
        all(each.dtype == torch.float32 for each in scales[len(scales) > 1 :]) and x.dtype in KERNEL_DTYPES
    )
    if (
        not is_usual
        or codes.memory.weight is None
        or codes.numel * codes.dtype.itemsize != height * width // 2
    ):
        return None
    table = table_for(codes.memory.weight().device, given["quant_type"], block, len(scales) > 1, x.dtype)
    if table is None:
        return None
    weight = replace(codes, dtype=torch.uint8, offset=codes.offset * codes.dtype.itemsize).viewed(
        height, width // 2
    )
    # Each table is one memory, so that layers with the same one can share a launch.
    storage = table.untyped_storage()
    memory = uses.constants.setdefault(id(storage), Memory(constant=storage))
    values = Operand(memory, table.dtype, int(table.storage_offset()), (len(table),), (1,))
    call = Arguments(
        x.viewed(x.numel // width, width), [weight], x.dtype, x.dtype, [*filter(None, [given["bias"]])]
    )
    return _linear(node, uses, call._replace(table=values, scales=scales, block=block))


def _linear(node: Node, uses: Uses, call: Arguments) -> list[Node] | None:
    x, (weight,), result = call.x, call.weights, node.results[0]
    fits = 0 < x.shape[0] <= MOST_ROWS and all(each.shape == weight.shape[:1] for each in call.biases)
    if not (fits and x.dtype in KERNEL_DTYPES and uses.is_steady(x, weight, *call.biases, result)):
        return None
    # The kernel rounds its input to the products' dtype, so no cast on the way there is needed.
    while (
        (source := uses.before_cast(x))
        and source.dtype in KERNEL_DTYPES
        and x.dtype in (call.dtype, torch.float32)
    ):
        x = source
    return [node_of(call._replace(x=x.viewed(*x.shape)), result)]


def _cast(node: Node, uses: Uses) -> list[Node] | None:
    if name_of(node) != "_to_copy" or not (call := product_of(node.args[0], uses)):
        return None
    result: Any = node.results[0]
    is_exact = call.result_dtype in (call.dtype, torch.float32)
    return (
        [node_of(call, result)]
        if is_exact and result.dtype in KERNEL_DTYPES and uses.is_steady(result)
        else None
    )


def _adapter(node: Node, uses: Uses) -> list[Node] | None:
    """`base(x) + up(down(x)) * scaling`, as PEFT's LoRA has it."""
    if (
        node.function is not torch.ops.aten.add.Tensor
        or node.kwargs
        or not uses.is_steady(*node.args, *node.results)
    ):
        return None
    (first, change), scaling = node.args, 1.0
    if not (base := product_of(first, uses)) or base.downs or first.shape != change.shape:
        return None
    if cast := uses.only_for(change, "_to_copy"):
        change = cast.args[0]
    if (scaled := uses.only_for(change, "mul")) and type(scaled.args[1]) in (int, float):
        change, scaling = scaled.args
    if not (up := product_of(change, uses)) or not (down := product_of(up.x, uses)) or down.x != base.x:
        return None
    (narrow,), (wide,) = down.weights, up.weights
    if any(each.biases or each.table or each.downs for each in (down, up)) or narrow.dtype != wide.dtype:
        return None
    if narrow.shape[0] > MOST_RANK or wide.shape != (base.weights[0].shape[0], narrow.shape[0]):
        return None
    return [node_of(base._replace(downs=[narrow], ups=[wide], scalings=[float(scaling)]), *node.results)]


RULES = _dense, _packed, _cast, _adapter, _cast
DENSE_RULES = tuple(rule for rule in RULES if rule is not _packed)
