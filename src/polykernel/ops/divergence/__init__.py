"""The divergence between a student's and a teacher's distributions, fused with both heads."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ..._compat.modes import intercepted, is_exporting
from .._checks import as_python, check_number, check_option, check_shape, check_tensor
from ..loss import autocast_head, checks, runs_in_chunks
from ..loss.chunks import default_workspace
from ..loss.layout import Head, HeadNeeds
from ..loss.linear import lacks_kernels
from . import operators
from .layout import Mixture, Teacher

# Until backward, eager code holds at least this many times the student's half-precision logits.
_EAGER_COPIES = 4
_TEACHER = "teacher_input", "teacher_weight", "teacher_bias"


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    return_entropy: bool = False,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    workspace_bytes: int | None = None,
) -> Any:
    """The mean or sum over tokens of a divergence between two heads' softmaxes, in fp32 and bounded memory.

    `beta=0` is KL(teacher || student), and 1 the reverse. Between them it is the generalised Jensen-Shannon
    divergence, to the mixture that has `beta` of the teacher. Both models' logits are divided by
    `temperature` after their scale and cap, and the result is not multiplied by its square. Only tokens where
    the boolean `mask` is true count. With `return_entropy` the result is `(loss, entropy)`: the student's,
    reduced in the same way and with no gradient.

    >>> linear_divergence(torch.ones(3, 8), torch.zeros(2, 8), torch.ones(3, 4), torch.zeros(2, 4))
    tensor(0.)
    """
    head = autocast_head(input, linear_weight, linear_bias)
    teacher = autocast_head(teacher_input, teacher_weight, teacher_bias, _TEACHER)
    _check_tensors(head, teacher, mask)
    given = beta, temperature, logit_scale, teacher_logit_scale, softcap, teacher_softcap, workspace_bytes
    beta, temperature, scale, teacher_scale, softcap, teacher_softcap, workspace = map(as_python, given)
    check_option("reduction", reduction, ("mean", "sum"))
    check_number("beta", beta, minimum=0.0)
    if beta > 1:
        raise ValueError(f"beta must be between 0 and 1; got {beta}")
    checks.check_positive(temperature=temperature, logit_scale=scale, teacher_logit_scale=teacher_scale)
    checks.check_positive(
        softcap=softcap, teacher_softcap=teacher_softcap, workspace_bytes=workspace, optional=True
    )
    mixture = Mixture.of(beta, temperature, (scale, softcap), (teacher_scale, teacher_softcap))
    head, teacher = (
        each._replace(input=each.input.reshape(-1, each.input.shape[-1])) for each in (head, teacher)
    )
    x, mask = head.input, mask if mask is None else mask.reshape(-1)
    one = torch.ones((), dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
    count = 1 if reduction == "sum" else x.shape[0] if mask is None else mask.sum()
    if runs_in_chunks(*head, *teacher, mask) and runs_in_chunks(teacher.input):
        workspace = int(workspace or 2 * default_workspace(head, lacks_kernels(x)))
        factor = one if reduction == "sum" else one / count
        args = head, Teacher(*teacher), mask, factor, mixture, workspace, _made_ahead(head)
        loss, entropy, *_ = operators.linear_divergence(*args)
    else:
        loss, entropy = (each / count for each in operators.sums_of(head, teacher, mask, one, mixture))
    return (loss, entropy) if return_entropy else loss


def _check_tensors(head: Head, teacher: Head, mask: Tensor | None) -> None:
    for each, names in ((head, checks.HEAD_NAMES), (teacher, _TEACHER)):
        checks.check_head(*each, names)
        checks.check_dtypes(each, names)
    check_tensor("teacher_input", teacher.input, like=head.input)
    tokens, classes = head.input.shape[:-1], head.linear_weight.shape[0]
    check_shape("teacher_input", teacher.input, (*tokens, teacher.input.shape[-1]), "with input's tokens")
    check_shape(
        "teacher_weight", teacher.linear_weight, (classes, teacher.input.shape[-1]), "with the same classes"
    )
    if not classes:
        raise ValueError("there must be at least one class, but linear_weight gives none")
    if mask is not None:
        check_tensor("mask", mask, like=head.input, dtypes=[torch.bool])
        check_shape("mask", mask, tokens, "like input without its last dimension")


def _made_ahead(head: Head) -> HeadNeeds:
    """fp16 gradients must wait for the loss scale. An export may never be differentiated."""
    needs = HeadNeeds(*[t is not None and t.requires_grad and is_grad_enabled() for t in head])
    if head.input.dtype == torch.float16 or (is_exporting() if is_compiling() else intercepted()):
        return HeadNeeds()
    is_large = needs.needs_weight and head.input.shape[1] > _EAGER_COPIES * head.input.shape[0]
    return HeadNeeds() if is_large else needs
