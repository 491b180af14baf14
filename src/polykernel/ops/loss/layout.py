"""The losses' arguments and results, in groups. The fields' names are those of the operators' schemas."""

from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor
from typing_extensions import NamedTuple

T = TypeVar("T")


class Head(NamedTuple):
    """The arguments of `functional.linear`."""

    input: Tensor
    linear_weight: Tensor
    bias: Tensor | None


class HeadNeeds(NamedTuple):
    """Which of the head's tensors need a gradient."""

    needs_input: bool = False
    needs_weight: bool = False
    needs_bias: bool = False


class Formula(NamedTuple):
    """The softmax is of `z = softcap * tanh(scale * logit / softcap)`, or of `scale * logit` with no cap."""

    ignore_index: int
    smoothing: float
    scale: float
    softcap: float
    """Zero for none."""


class Upstream(NamedTuple):
    """Incoming gradients, each with an element for every token, or no dimensions if all share one."""

    d_losses: Tensor | None = None
    d_squares: Tensor | None = None
    d_entropies: Tensor | None = None


class Outputs(NamedTuple):
    """An element for each token. A field that was not asked for is empty."""

    losses: Tensor
    squares: Tensor
    """Of log(sum(exp(z))), for the z-loss."""
    entropies: Tensor
    predictions: Tensor


class Tokens(NamedTuple, Generic[T]):
    """What a row loss reads and writes for each token: tensors, or in a plan their buffers.

    `target` and `predictions` are int64, the others fp32. An ignored token gets zeros and the prediction -1.
    """

    target: T
    d_losses: T | None = None
    d_squares: T | None = None
    d_entropies: T | None = None
    """Only together with `entropies`."""
    losses: T | None = None
    squares: T | None = None
    entropies: T | None = None
    predictions: T | None = None
    statistics: T | None = None
    """`[rows, 3]`: max(z), sum(exp(z - max(z))) and sum(weight). Written with `losses`, and else read."""
    means: T | None = None
    """Of z. Only together with `entropies`, and with no class weights."""
    collisions: T | None = None
    """The sum of the squared probabilities. Only together with `entropies`."""


# `(logits, gradient, padding, tokens)` fills in the tokens' outputs and any `gradient`, which may be
# `logits`. It may read and write `padding` elements after each row of those two.
RowLoss = Callable[[Tensor, Tensor | None, int, Tokens[Tensor]], None]
