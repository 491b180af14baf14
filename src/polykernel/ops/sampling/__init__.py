"""From a step's logits to the next step's inputs, for `generate`."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import backends
from ...runtime.plan import Buffer, Plan, Scalar
from .._checks import check_shape, check_tensor
from .._op import operator
from .._plans import RuntimeFloat, RuntimeInt, mapped, planned
from . import reference
from .reference import State

__all__ = ["State", "sample_tokens"]


@operator(reference=reference.sample_tokens, mutates=State._fields, runs_anywhere=True)
def sample_tokens(
    logits: Tensor,
    noise: Tensor | None,
    state: State,
    ends: Tensor | None,
    pad: Tensor | None,
    filters: bool,
    step: RuntimeInt,
    bans_ends: RuntimeInt,
    top_k: RuntimeInt,
    penalty: RuntimeFloat,
    temperature: RuntimeFloat,
    top_p: RuntimeFloat,
    min_p: RuntimeFloat,
) -> None:
    """Each row's next token, by transformers' processors in its order. Without `noise` it is greedy.

    With exponential `noise`, it is the one that `torch.multinomial` would draw from those numbers. Unless it
    `filters`, it reads no `top_k` (where 0 keeps all), `top_p` or `min_p`. A row that has made one of `ends`
    gets `pad` from then on.
    """
    _launch(
        logits, noise, state, ends, pad, filters, step, bans_ends, top_k, penalty, temperature, top_p, min_p
    )


@sample_tokens.check
def _(*args: Any, **_: Any) -> None:
    logits, noise, state, ends, pad, filters = args[:6]
    check_tensor("logits", logits, min_dims=2)
    check_shape("logits", logits, logits.shape[:2], "a matrix")
    if (ends is None) != (pad is None) or (filters and noise is None):
        raise ValueError("ends and pad must come together, and filters need noise")
    for name, tensor, dtypes, shape in (
        ("noise", noise, [], logits.shape),
        ("seen", state.seen, [torch.uint8], logits.shape),
        ("tokens", state.tokens, [torch.int64], logits.shape[:1]),
        ("unfinished", state.unfinished, [torch.int64], logits.shape[:1]),
        ("log", state.log, [torch.int64], (len(state.log), 2, len(logits))),
        ("pad", pad, [torch.int64], ()),
    ):
        if tensor is not None:
            check_tensor(name, tensor, like=logits, dtypes=dtypes)
            check_shape(name, tensor, shape, "to fit the logits")


@sample_tokens.accepts
def _(*args: Any, **_: Any) -> bool:
    """There is none in C++."""
    return not args[0].is_cpu or backends.forced == "triton"


@planned
def _launch(
    plan: Plan,
    logits: Buffer,
    noise: Buffer | None,
    state: State,
    ends: Buffer | None,
    pad: Buffer | None,
    filters: bool,
    step: Scalar,
    bans_ends: Scalar,
    top_k: Scalar,
    penalty: Scalar,
    temperature: Scalar,
    top_p: Scalar,
    min_p: Scalar,
) -> None:
    buffers = mapped(plan.contiguous, Buffer, (logits, noise, state, ends, pad))
    plan.kernels(__package__).run(
        plan, *buffers, filters, (step, bans_ends, top_k, penalty, temperature, top_p, min_p)
    )
