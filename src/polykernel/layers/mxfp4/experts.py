"""GPT-OSS's experts with MXFP4 weights, whose parameters have the names and shapes of the checkpoint's."""

from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ... import ops
from ...ops.mx.formats import BLOCK
from ..stored import Stored

# For the report. A forward that changed an attribute could not be captured.
_CALLS = WeakKeyDictionary[nn.Module, int]()


class PackedExperts(Stored, nn.Module):
    """It runs the kernels with or without `kernelize`, and so has no record."""

    @property
    def calls(self) -> int:
        return _CALLS.get(self, 0)

    def __init__(self, experts: int, hidden: int, intermediate: int, alpha: float, limit: float) -> None:
        super().__init__()
        if hidden % BLOCK or intermediate % BLOCK:
            raise ValueError(
                f"MXFP4 checkpoints need hidden and intermediate sizes that are multiples of {BLOCK}; "
                f"got {hidden} and {intermediate}"
            )
        self.num_experts, self.hidden_size, self.intermediate_size = experts, hidden, intermediate
        self.alpha, self.limit = alpha, limit
        self.gate_up_proj_blocks = _bytes(experts, 2 * intermediate, hidden // BLOCK, BLOCK // 2)
        self.gate_up_proj_scales = _bytes(experts, 2 * intermediate, hidden // BLOCK)
        self.gate_up_proj_bias = nn.Parameter(torch.zeros(experts, 2 * intermediate))
        self.down_proj_blocks = _bytes(experts, hidden, intermediate // BLOCK, BLOCK // 2)
        self.down_proj_scales = _bytes(experts, hidden, intermediate // BLOCK)
        self.down_proj_bias = nn.Parameter(torch.zeros(experts, hidden))

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            _CALLS[self] = self.calls + 1
        output = ops.moe(
            hidden_states,
            router_indices,
            routing_weights,
            self.gate_up_proj_blocks.flatten(2),
            self.down_proj_blocks.flatten(2),
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            gate_up_scales=self.gate_up_proj_scales,
            down_scales=self.down_proj_scales,
            activation=partial(ops.clamped_swiglu, alpha=self.alpha, limit=self.limit),
        )
        return output if output.dtype == hidden_states.dtype else output.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_experts} of {self.hidden_size} x {self.intermediate_size}, MXFP4"


def _bytes(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.uint8), requires_grad=False)
