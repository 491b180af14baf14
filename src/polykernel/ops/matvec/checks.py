"""What `matvec` asks of its arguments."""

from typing import Any

import torch

from .._checks import check_option, check_shape, check_tensor
from ..nf4 import unpack
from .reference import GATES, MOST_WEIGHTS, Arguments


def check(*args: Any, **_: Any) -> None:
    call = Arguments(*args)
    x, weights, gate = call.x, call.weights, call.gate
    check_tensor("x", x, min_dims=2)
    check_shape("x", x, (len(x), width := x.shape[-1]), "a matrix")
    check_option("casting", call.norm.casting, ("llama", "gemma"))
    check_option("gate", gate, ("", *GATES))
    counts = {len(call.biases), len(call.downs), 0, len(weights)}
    if not 1 <= len(weights) <= MOST_WEIGHTS or len(counts) > 2:
        raise ValueError(f"weights must have 1 to {MOST_WEIGHTS} matrices, and other lists as many or none")
    if (gate and len(weights) != 2) or (call.residual is not None and len(weights) != (2 if gate else 1)):
        raise ValueError("weights must have two matrices for a gate, and give one result for a residual")
    is_packed = call.table is not None
    if is_packed and (len(call.scales) not in (len(weights), 4 * len(weights)) or width % max(call.block, 2)):
        raise ValueError("scales must have one or four tensors for each weight, and block must divide a row")
    for index, weight in enumerate(weights):
        check_tensor("weights", weight, like=x, min_dims=2, dtypes=[torch.uint8] * is_packed)
        shape = len(weights[0] if gate else weight), width // 2 if is_packed else width
        check_shape("weights", weight, shape, "as wide as x")
        if is_packed:
            layout = len(weight), width, call.block, call.dtype
            unpack.validate(weight, call.table, *call.scales_of(index), *layout)
    wanted: list[tuple[str, Any, tuple[int, ...]]] = [
        ("biases", bias, (len(weight),)) for bias, weight in zip(call.biases, weights, strict=False)
    ]
    for weight, (down, up, _scaling) in zip(
        weights, zip(call.downs, call.ups, call.scalings, strict=True), strict=False
    ):
        if (down is None) != (up is None):
            raise ValueError("downs and ups must have their matrices for the same weights")
        if down is not None:
            wanted += [("downs", down, (len(down), width)), ("ups", up, (len(weight), len(down)))]
    wanted += [("residual", call.residual, (len(x), len(weights[0]))), ("weight", call.norm.weight, (width,))]
    dtypes = {"residual": [call.result_dtype], "weight": [x.dtype]}
    for name, tensor, sizes in wanted:
        if tensor is not None:
            check_tensor(name, tensor, like=x, dtypes=dtypes.get(name, []))
            check_shape(name, tensor, sizes, "to fit x and the weights")
