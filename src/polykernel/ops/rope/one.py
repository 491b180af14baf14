"""The rotation of one tensor, which keeps its dtype whatever the tables' is."""

from torch import Tensor

from .._checks import check_tensor
from .._gradients import pull_back, spread
from .._op import Derivative, Gradients, Needs, operator
from .._shards import Shards
from . import reference
from .layout import Turn
from .operators import check_tables, check_tables_fit, empty_heads, is_swapped, launch_rotation


def _head_axes(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, *_: bool) -> list[int]:
    return [unsqueeze_dim % x.dim()] if x.dim() == cos.dim() + 1 else []


@operator(reference=reference.rope_one, shards=Shards(1, _head_axes))
def rope_one(
    x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool, alternating: bool
) -> Tensor:
    result = empty_heads(x, is_swapped(x) and cos.shape[-1] == x.shape[-1], x.dtype)
    launch_rotation([x, cos, sin], [result], Turn(unsqueeze_dim, interleaved, False, alternating))
    return result


@rope_one.check
def _(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool, alternating: bool) -> None:
    check_tensor("x", x, min_dims=2)
    check_tables(x, cos, sin, unsqueeze_dim, interleaved)
    check_tables_fit("x", x.shape, cos, unsqueeze_dim)
    check_alternating(interleaved, alternating)


def check_alternating(interleaved: bool, alternating: bool) -> None:
    if alternating and not interleaved:
        raise ValueError("alternating tables need interleaved pairs")


rope_one.accepts(lambda x, cos, sin, unsqueeze_dim, interleaved, alternating: x.dim() <= 4)


@rope_one.derivative
def _(
    needs: Needs,
    result: Tensor,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int,
    interleaved: bool,
    alternating: bool,
) -> Derivative:
    needs_x, tables, options = needs[0], needs[1:3], (unsqueeze_dim, interleaved, alternating)
    swapped = is_swapped(x)

    def backward(grad: Tensor, cos: Tensor, sin: Tensor, *saved: Tensor) -> Gradients:
        d_x = _rope_one_backward(grad, cos, sin, *options, swapped)[0] if needs_x else None
        if not saved:
            return (d_x,)

        def rotated(cos: Tensor, sin: Tensor) -> Tensor:
            return reference.rope_one(saved[0], cos, sin, *options)

        return d_x, *spread(pull_back(rotated, (cos, sin), tables, grad), tables)

    return Derivative(backward, (cos, sin, x) if any(tables) else (cos, sin))


@operator(reference=lambda *args: [reference.rope_one(*args[:-1], transposed=True)])
def _rope_one_backward(
    grad: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int,
    interleaved: bool,
    alternating: bool,
    swapped: bool,
) -> list[Tensor]:
    gradients = [empty_heads(grad, swapped, grad.dtype)]
    launch_rotation([grad, cos, sin], gradients, Turn(unsqueeze_dim, interleaved, True, alternating))
    return gradients
