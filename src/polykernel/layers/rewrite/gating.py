"""What a rewritten gated product calls when it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ...ops._operator import widens_under_autocast
from ...ops.projection import PACKED, SPLIT, Gating, may_fuse, project_gated
from ...recognize import Activation
from ..built_in import fusable_formula, is_dense, is_row_major, is_unchanged
from .linears import linear_parameters

GATED_OPERATORS = tuple(SPLIT)


def gating_helpers(
    detail: Any, gate_first: bool, gate_is_first_half: bool, defers: bool
) -> tuple[Any, Callable[..., Any]]:
    """`ready(callee)`, which gives the activation's formula if it need not be called, and `fuse`.

    `detail` is None if the activation is a submodule, and otherwise (function, options, formula).
    If it `defers`, the result of `fuse` must go to `finish_projection`.
    """
    function, options, formula = detail or (None, (), None)
    keywords = dict(options)

    def function_ready(callee: Any) -> Activation | None:
        return formula if callee is function else None

    def fuse(activation: Activation, callee: Any, left: Any, right: Any, packed: Any) -> Any:
        gate, up = (left, right) if gate_first else (right, left)
        if is_dense(gate) and is_dense(up) and gate.shape == up.shape:
            dtype = gate.dtype
            fits = dtype == up.dtype and dtype in activation.dtypes
            fits = fits and (activation.follows_strides or is_row_major(gate))
            if fits and not (activation.widens and widens_under_autocast(gate)):
                # On the packed tensor, backward writes one gradient and does not have to join two.
                gating = PACKED.get((activation.operator, gate_is_first_half)) if is_dense(packed) else None
                tensors = (gate, up) if gating is None else (packed,)
                gating = gating or SPLIT[activation.operator]
                return _Pending(gating, tensors) if defers and may_fuse() else gating(*tensors)
        return callee(left, **keywords) * right if gate_first else left * callee(right, **keywords)

    return _module_ready if detail is None else function_ready, fuse


def _module_ready(module: Any) -> Activation | None:
    activation: Activation | None = fusable_formula(module, "activation")
    if activation is None or activation.operator not in GATED_OPERATORS:
        return None
    return activation if not activation.facts or is_unchanged(module, activation) else None


class _Pending(NamedTuple):
    """A gated product that is left for the layer that takes it."""

    gating: Gating
    tensors: tuple[Tensor, ...]


def finish_projection(layer: Any, value: Any) -> Any:
    """`layer(value)`, for a value that `fuse` may have left pending."""
    if type(value) is not _Pending:
        return layer(value)
    gating, tensors = value
    parameters = linear_parameters((layer,), tensors[0])
    output = None if parameters is None else project_gated(gating, tensors, *parameters)
    return layer(gating(*tensors)) if output is None else output
