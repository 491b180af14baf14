from torch import Tensor, nn

from .function import softcap


class Softcap(nn.Module):
    """Replaces a module that has the attribute `cap`."""

    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return softcap(x, self.cap)
