"""The losses as modules. Their options are those of the functions in `ops`."""

from typing import Any

from torch import Tensor, nn

from . import ops

__all__ = ["CrossEntropyLoss", "LinearCrossEntropyLoss"]


class _Loss(nn.Module):
    """Class weights are a buffer, as in `torch.nn.CrossEntropyLoss`. Every other option is an attribute."""

    weight: Tensor | None

    def __init__(self, weight: Tensor | None, **options: object) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self._option_names = tuple(options)
        vars(self).update(options)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class CrossEntropyLoss(_Loss):
    """`ops.cross_entropy`.

    >>> import torch
    >>> CrossEntropyLoss(reduction="sum")(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor(1.3863)
    """

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
            z_loss=z_loss,
            return_stats=return_stats,
            overwrite_input=overwrite_input,
            dim=dim,
        )

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return ops.cross_entropy(input, target, self.weight, **self._options())


class LinearCrossEntropyLoss(_Loss):
    """`ops.linear_cross_entropy`. The head's parameters stay the model's, and are passed to each call."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        return_stats: bool = False,
        workspace_bytes: int | None = None,
    ) -> None:
        super().__init__(
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            return_stats=return_stats,
            workspace_bytes=workspace_bytes,
        )

    def forward(
        self, input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None = None
    ) -> Any:
        return ops.linear_cross_entropy(
            input, linear_weight, target, linear_bias=linear_bias, weight=self.weight, **self._options()
        )
