"""Stand-ins for the trainers' own functions of logits or of hidden states. Each is given that function."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ..._compat.parallel import is_partitioned
from ...ops._context import runs_directly
from ...ops._shards import local, whole
from ...ops.loss.loop import IGNORED
from ..logits.deferred import DeferredLogits
from ..logits.divergence import fused_divergence
from .confirming import CLASSES, LENGTH, ROWS, WIDTH, Numbers

Count = Callable[[str | None], None]
"""It is told of each call: the reason why the trainer's own function ran, or None."""

_COMPUTED = "the logits had been computed, or were not those of a plain head"
_UNCOVERED = "a head was partitioned or not plain, or had an option that ours lacks"
_HEAD = "hidden_states", "lm_head_weight", "lm_head_bias", "logit_scale", "final_logit_softcapping"


def arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    (bound := inspect.signature(function).bind(*args, **kwargs)).apply_defaults()
    return bound.arguments


class Smoother:
    """For transformers' `LabelSmoother`, whose attributes it shows."""

    _theirs: Any
    _count: Count
    _is_trial: bool

    def __init__(self, theirs: Any, count: Count, *, is_trial: bool = False) -> None:
        vars(self).update(_theirs=theirs, _count=count, _is_trial=is_trial)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_theirs"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._theirs, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = arguments(self._theirs, args, kwargs)
        output, labels, ignored = given["model_output"], given["labels"], self.ignore_index
        logits = output["logits"] if isinstance(output, dict) else output[0]
        is_fused = type(logits) is DeferredLogits and logits.call.operands is not None
        if (
            not (is_fused or self._is_trial)
            or labels.shape != logits.shape[:-1]
            or labels.device != logits.device
        ):
            self._count(_COMPUTED)
            return self._theirs(*args, **kwargs)
        self._count(None)
        labels = functional.pad(labels[..., 1:], (0, 1), value=ignored) if given["shift_labels"] else labels
        options = {"ignore_index": ignored, "reduction": "sum", "label_smoothing": self.epsilon}
        total = functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten(), **options)
        return _divided(total, given.get("num_items_in_batch"), (labels != ignored).sum())


def try_smoother(function: Any, numbers: Numbers) -> list[Tensor]:
    output, labels = {"logits": numbers.variable(ROWS, LENGTH, CLASSES)}, numbers.labels()
    labels = labels.where(labels != IGNORED, function.ignore_index)
    counts = "num_items_in_batch" in inspect.signature(getattr(function, "_theirs", function)).parameters
    return [function(output, labels), function(output, labels, True, *[3] * counts)]


def divergence_of_logits(theirs: Any, count: Count, fused: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For GKD's `generalized_jsd_loss`."""
    given = arguments(theirs, args, kwargs)
    labels, items, loss = given["labels"], given.get("num_items_in_batch"), None
    if labels is not None and given["reduction"] == "batchmean" and 0 <= given["beta"] <= 1:
        mask = (labels != IGNORED).to(given["student_logits"].device)
        options = {
            "beta": given["beta"],
            "temperature": given["temperature"],
            "reduction": "sum",
            "mask": mask,
        }
        loss = (fused or fused_divergence)(given["student_logits"], given["teacher_logits"], **options)
    count(_COMPUTED if loss is None else None)
    return theirs(*args, **kwargs) if loss is None else _divided(loss, items, mask.sum().clamp(min=1))


def with_unit_heads(student: Tensor, teacher: Tensor, **options: Any) -> Any:
    """In a trial, in place of `fused_divergence`."""
    return ops.linear_divergence(
        student,
        torch.eye(CLASSES, dtype=student.dtype),
        teacher,
        torch.eye(CLASSES, dtype=student.dtype),
        **options,
    )


def try_divergence_of_logits(function: Any, numbers: Numbers, *, counts: bool) -> list[Tensor]:
    logits = numbers.variable(ROWS, LENGTH, CLASSES), numbers.constant(ROWS, LENGTH, CLASSES)
    others = {"beta": 0.3, "temperature": 1.5} | ({"num_items_in_batch": 3} if counts else {})
    return [function(*logits, numbers.labels(), **each) for each in ({"beta": 0.0}, {"beta": 1.0}, others)]


def divergence_of_heads(theirs: Any, count: Count, /, *args: Any, **kwargs: Any) -> Any:
    """For the distillation trainer's `_chunked_divergence_loss`."""
    given = arguments(theirs, args, kwargs)
    mask, beta, temperature = given.pop("completion_mask") != 0, given.pop("beta"), given.pop("temperature")
    items, heads = given.pop("num_items_in_batch"), list[Any]()
    for role in ("student", "teacher"):
        x, weight, bias, scale, cap = (given.pop(f"{role}_{name}") for name in _HEAD)
        is_usual = scale > 0 and (cap is None or cap > 0) and not is_partitioned(weight)
        if not (is_usual and runs_directly([x, *map(local, (weight, bias))])) or weight.dtype.itemsize < 2:
            break
        heads.append(
            (x, *(each if each is None else whole(each).to(x.dtype) for each in (weight, bias)), scale, cap)
        )
    if len(heads) < 2 or any(value is not None for value in given.values()):
        count(_UNCOVERED)
        return theirs(*args, **kwargs)
    count(None)
    (x, weight, bias, scale, cap), (*taught, teacher_bias, teacher_scale, teacher_cap) = heads
    options = {
        "linear_bias": bias,
        "logit_scale": scale,
        "softcap": cap,
        "teacher_logit_scale": teacher_scale,
    }
    options |= {"teacher_bias": teacher_bias if teacher_bias is None else teacher_bias.detach()}
    options |= {"teacher_softcap": teacher_cap, "beta": beta, "temperature": temperature, "mask": mask}
    loss, entropy = ops.linear_divergence(
        x, weight, *map(Tensor.detach, taught), reduction="sum", return_entropy=True, **options
    )
    return _divided(loss, items, (valid := mask.sum()).clamp(min=1)), entropy, valid


def try_divergence_of_heads(function: Any, numbers: Numbers) -> list[Any]:
    states = numbers.variable(ROWS, LENGTH, WIDTH), numbers.constant(ROWS, LENGTH, WIDTH)
    weights = numbers.variable(CLASSES, WIDTH), numbers.constant(CLASSES, WIDTH)
    options: dict[str, Any] = {"num_items_in_batch": 3, "temperature": 1.5}
    for role, bias in (("student", numbers.variable(CLASSES)), ("teacher", numbers.constant(CLASSES))):
        options |= {
            f"{role}_{name}": value
            for name, value in zip(_HEAD[2:], (bias, len(options) / 4, len(options)), strict=True)
        }
    mask = (numbers.labels() != IGNORED).long()
    return [
        function(*states, *weights, mask, beta, **each)
        for beta, each in ((0.0, {}), (1.0, {}), (0.3, options))
    ]


def _divided(total: Tensor, items: Any, own_count: Tensor) -> Tensor:
    return total / (
        own_count if items is None else items.to(total.device) if torch.is_tensor(items) else items
    )
